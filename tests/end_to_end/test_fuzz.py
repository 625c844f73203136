"""A quick run of the program generator, and proof that its checks see what they should."""

import os
import re
import subprocess
import sys

import pytest
import torch

import fuseline
from fuzz.check import Coverage, Fault, check
from fuzz.generator import Case, generate
from support import IS_REFERENCE_TORCH, ROOT, sample


def python(*arguments):
    """In a process of its own, since the fuzzer forks and changes how buffers are allocated."""
    paths = os.pathsep.join([str(ROOT / "python"), str(ROOT / "tools")])
    command = [sys.executable, *arguments]
    environment = os.environ | {"PYTHONPATH": paths}
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=1800)


def test_random_programs_match_eager(tmp_path):
    run = python("-m", "fuzz", "--programs", "520", "--output", tmp_path)
    reports = re.findall(r"(?m)^seed \d+: (?!minified)(.*)", run.stdout)
    is_about_refusals = reports and all(re.search(": (refuses|accepts) ", x) for x in reports)
    assert run.returncode == 0 or (is_about_refusals and not IS_REFERENCE_TORCH), (
        run.stdout + run.stderr
    )
    compared, total = map(int, re.search(r"(\d+) of (\d+) overloads", run.stdout).groups())
    beyond = int(re.search(r"(\d+) are forms that PyTorch lacks", run.stdout)[1])
    assert compared > (total - beyond) * 0.7, run.stdout
    assert "calls that both refuse" in run.stdout


def test_a_seed_gives_one_program_and_some_have_dynamic_sizes():
    texts = [str(generate(seed).graph) for seed in range(36)]
    assert texts == [str(generate(seed).graph) for seed in range(36)]
    assert sum(", n0" in text for text in texts) >= 3


def check_with(monkeypatch, spoil, function, x):
    """Checks `function` as if compiled code gave `spoil` of its result and its input."""
    compile = fuseline.compile

    class Spoilt:
        def __init__(self, graph, threads):
            self.graph, self.program = graph, compile(graph)

        def __call__(self, x):
            return spoil(self.program(x), x)

    case = Case(fuseline.capture(function, x), [[x]], seed=0)
    monkeypatch.setenv("FUSELINE_ISA", "")
    monkeypatch.setattr(fuseline, "compile", Spoilt)
    check(case, Coverage())


@pytest.mark.parametrize(
    "function, spoil, kind",
    [
        (lambda x: x * 3, lambda y, x: y.nextafter(y + 1), "values"),
        (lambda x: x * 0, lambda y, x: y.abs(), "values"),
        (lambda x: x.exp().sum(1), lambda y, x: y * 1.0001, "values"),
        (lambda x: x.sin().argmax(1), lambda y, x: y.roll(1), "values"),
        (lambda x: x + 1, lambda y, x: (x.zero_(), y)[1], "values"),
        (lambda x: x + 1, lambda y, x: y.double(), "types"),
        (lambda x: x.t() + 1, lambda y, x: y.contiguous(), "strides"),
        (lambda x: x[1:], lambda y, x: y.clone(), "sharing"),
    ],
)
def test_a_wrong_result_is_a_fault(monkeypatch, function, spoil, kind):
    with pytest.raises(Fault, match=f"compiled: {kind}"):
        check_with(monkeypatch, spoil, function, sample(7, 9))


def test_rounding_that_the_program_amplifies_is_no_fault(monkeypatch):
    def amplified(x):
        return ((x.exp().log() - x) * 1e9).floor()

    x, results = sample(500), []
    check_with(monkeypatch, lambda y, x: (results.append(y), y)[1], amplified, x)
    assert not torch.equal(results[0], amplified(x))


PLANTED = """
import ctypes, sys, torch, fuseline, fuzz.__main__, fuzz.generator, fuzz.sweep
text = "graph(%x): %a = aten::neg(%x) %b = aten::erf(%a) %c = aten::abs(%b) return (%c)"
case = fuzz.generator.Case(fuseline.parse(text), [[torch.ones(9, 5)]], 0)
fuzz.sweep.generate = lambda seed: case
interpret = fuseline.interpret

def overrunning(graph, *inputs):
    result = interpret(graph, *inputs)
    if "erf" in str(graph) and isinstance(result, torch.Tensor):
        ctypes.memset(result.data_ptr() + result.nbytes, 0, 1)
    return result

fuseline.interpret = overrunning
sys.exit(fuzz.__main__.main())
"""


def test_a_store_past_a_result_is_survived_and_minified(tmp_path):
    run = python("-c", PLANTED, "--programs", "2", "--minify", "1", "--output", tmp_path)
    assert run.returncode == 1 and "2 faults" in run.stdout, run.stdout + run.stderr
    graph = fuseline.load(tmp_path / "0" / "minified.ir")
    assert [node.kind for node in graph.nodes] == ["aten::erf"]
