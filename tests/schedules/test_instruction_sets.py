"""`FUSELINE_ISA`, with which every processor's schedules run on this one."""

from support import ROOT, command

EXAMPLE = ROOT / "examples/attention_block.ir"


def stage(name):
    return command("opt", EXAMPLE, "--stage", name)


def test_each_set_has_a_plan_of_its_own_and_one_is_the_hosts(monkeypatch):
    monkeypatch.delenv("FUSELINE_ISA", raising=False)
    own, plans = stage("plan"), set()
    for isa in ("avx512", "avx2", "neon"):
        monkeypatch.setenv("FUSELINE_ISA", isa)
        plans.add(stage("plan"))
        assert isa == "avx512" or "zmm" not in stage("assembly")
    assert len(plans) == 3
    assert own in plans


def test_an_unknown_set_is_refused(monkeypatch):
    monkeypatch.setenv("FUSELINE_ISA", "sse2")
    assert "'avx2', 'avx512', 'neon'" in command("run", EXAMPLE, status=1)
