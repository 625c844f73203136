"""What `fuseline build` writes: how it links, what it needs, and what a failure leaves."""

import os
import re
import resource
import subprocess

import pytest
import torch

import fuseline
from built import ARM, CPU, DATA, OWN, Failed, Library
from support import COMMAND, ROOT, command, sample

WIDE = """graph(%x : Float(n)):
  %two : int = prim::Constant[value=2]()
  %y : Tensor = aten::mul(%x, %two)
  return (%y)"""
SUM = """graph(%x : Float(2)):
  %one : int = prim::Constant[value=1]()
  %state : Float(2) = prim::Constant[value= 1  2 [ CPUFloatType{2} ]]()
  %y : Tensor = aten::add_(%state, %x, %one)
  return (%y)"""
STRICT = ["-Wall", "-Wextra", "-Wpedantic", "-Werror"]

only_x86 = pytest.mark.skipif(OWN == ARM, reason="needs an x86 machine")


def run(*words, **options):
    return subprocess.check_output(words, text=True, timeout=120, **options)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, text in ("wide", WIDE), ("sum", SUM):
        (folder / f"{name}.ir").write_text(text)
        command("build", folder / f"{name}.ir", "-o", folder, "--name", name, "--max", 1 << 20)
    return folder


def test_two_models_in_one_program_keep_the_interfaces_promises(models, tmp_path):
    wraps = "-Wl,--wrap=aligned_alloc,--wrap=pthread_create"
    libraries = [models / "libsum.a", models / "libwide.a", "-lm", "-pthread", wraps]
    run("cc", ROOT / "tests/aot/two_models.c", "-I", models, *libraries, "-o", tmp_path / "both")
    run(tmp_path / "both")


def test_the_example_runs_and_the_header_suits_c_and_cpp(models, tmp_path):
    source, program = models / "sum_example.c", tmp_path / "example"
    run("cc", "-std=c99", *STRICT, source, "-L", models, "-lsum", "-o", program)
    assert run(program, env={"LD_LIBRARY_PATH": models}) == "output0: [2] starts with 1\n"
    run("clang++-22", "-std=c++11", *STRICT, "-fsyntax-only", "-x", "c++", models / "wide.h")


def test_a_library_is_small_has_only_its_own_names_and_needs_only_libc(models):
    library = models / "libwide.so"
    assert library.stat().st_size < 100_000
    needed = set(re.findall(r"NEEDED.*\[(lib\w+)", run("readelf", "-d", library)))
    assert needed <= {"libc", "libm", "libpthread"}
    assert not re.search("malloc|calloc|mutex|_cond_", run("nm", "-u", library))
    for listing in ("-D", library), ("-g", models / "libwide.a"):
        names = re.findall(r"^\w+ \w (\w+)$", run("nm", "--defined-only", *listing), re.MULTILINE)
        assert "wide_run" in names
        assert all(name.startswith("wide_") for name in names)


@only_x86
def test_a_processor_without_the_instructions_gets_an_error(models, tmp_path):
    def on(cpu, folder):
        return Library(folder, "wide", under=["qemu-x86_64", "-cpu", cpu])

    command(
        *("build", models / "wide.ir", "-o", tmp_path), "--name=wide", "--max=64", "--cpu=avx512"
    )
    for cpu, folder in ("Nehalem", models), ("max,-fma", models), ("max,-avx512f", tmp_path):
        with pytest.raises(Failed) as failure:
            on(cpu, folder)
        assert failure.value.args[0] == CPU
    # QEMU reads the lanes that a load's mask leaves out, so there must be no partial vector.
    x = sample(64)
    assert on("max,-avx512f", models)(x, n=64)[0].equal(2 * x)


def test_users_text_stays_text(tmp_path, monkeypatch):
    odd = "\"*/ ??/ \\ %s @name@ $(false) ' é"
    graph = fuseline.parse("""graph(%int : Long(2), %a.b : Long(2), %A_b : Long(2)):
        %y : Tensor = aten::remainder(%int, %a.b)
        return (%y)""")
    graph.nodes[0].source = graph.inputs[0].name = odd
    folder = tmp_path / "-o a,b" / odd.partition("??/")[2]
    folder.mkdir(parents=True)
    monkeypatch.setenv("TMPDIR", str(folder))
    fuseline.compile(graph).build(folder)
    assert len(list(folder.iterdir())) == 4
    with pytest.raises(Failed) as failure:
        Library(folder)(*torch.zeros(3, 2, dtype=torch.int64))
    status, message = failure.value.args
    assert status == DATA
    assert "integer division by zero" in message
    assert message.endswith(odd)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--name=a-b", "the name must be a letter"),
        ("--name=9lives", "the name must be a letter"),
        ("--name=../up", "the name must be a letter"),
        ("--cpu=sse2", "must be one of"),
        ("--target=riscv64-linux-gnu", "the target must be"),
        ("--max=n=big", "--max needs NAME=N"),
    ],
)
def test_wrong_usage_has_status_2(models, tmp_path, flag, message):
    assert message in command("build", models / "wide.ir", "-o", tmp_path, flag, status=2)


def small_files():
    resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))


@pytest.mark.parametrize(
    ("variables", "flags", "before", "message"),
    [
        ({"CC": "no-such-compiler"}, [], None, "cannot run no-such-compiler.*needs a C compiler"),
        ({"CC": "cc -no-such-flag"}, [], None, "the C compiler cc failed:\n.*no-such-flag"),
        ({}, [], small_files, "cannot write|the C compiler cc failed"),
        pytest.param({"CC": "cc"}, ["--target", ARM], None, "does not build for", marks=only_x86),
    ],
)
def test_a_failure_leaves_what_was_there(models, tmp_path, variables, flags, before, message):
    old = contents(models)
    done = subprocess.run(
        [COMMAND, "build", models / "sum.ir", "-o", models, "--name", "wide", *flags],
        env={**os.environ, "TMPDIR": str(tmp_path), **variables},
        preexec_fn=before,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1
    assert re.search(message, done.stderr)
    assert contents(models) == old
    assert not contents(tmp_path)


def test_no_file_is_written_unless_all_can_be(models, tmp_path):
    (tmp_path / "model.h").mkdir()
    assert "model.h: it is a folder" in command(
        "build", models / "sum.ir", "-o", tmp_path, status=1
    )
    folder = tmp_path / "new" / ("long" * 99)
    assert "cannot make the folder" in command("build", models / "sum.ir", "-o", folder, status=1)
    assert os.listdir(tmp_path) == ["model.h"]


def test_building_again_gives_the_same_bytes(models, tmp_path):
    command("build", models / "sum.ir", "-o", tmp_path / "new/folder", "--name", "sum")
    assert contents(tmp_path / "new/folder").items() <= contents(models).items()
