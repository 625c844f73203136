"""The `fuseline` command."""

import subprocess

import numpy as np
import pytest
import safetensors.torch
import torch

import fuseline
from support import COMMAND, ROOT, assert_same, command, sample

EXAMPLE = ROOT / "examples/attention_block.ir"


@pytest.fixture
def model(tmp_path):
    layer = torch.nn.Linear(6, 20).requires_grad_(False)

    def body(x, index):
        return layer(x).tanh(), x[index]

    inputs = sample(4, 6), torch.tensor([3, 1])
    fuseline.capture(body, inputs).save(tmp_path / "model.ir")
    return tmp_path / "model.ir", inputs, body(*inputs)


@pytest.mark.parametrize(
    "stored", [np.asarray, np.asfortranarray, lambda array: array.astype(">f4")]
)
def test_run_reads_inputs_and_writes_outputs(model, stored, tmp_path):
    path, (x, index), want = model
    np.save(tmp_path / "x.npy", stored(x.numpy()))
    safetensors.torch.save_file({"index": index}, tmp_path / "in.safetensors")
    printed = command(
        "run",
        path,
        "--input",
        f"x={tmp_path}/x.npy",
        "--inputs",
        tmp_path / "in.safetensors",
        "--output",
        tmp_path / "out.safetensors",
        "--check",
    )
    assert "output1: Float(2, 6)" in printed and "check against the interpreter passed" in printed
    got = safetensors.torch.load_file(tmp_path / "out.safetensors")
    assert_same((got["output0"], got["output1"]), want)


def test_random_inputs_follow_the_seed_and_the_sizes():
    def outputs(*words):
        return command("run", EXAMPLE, "--check", *words).splitlines()[1]

    assert outputs() == outputs() != outputs("--seed", 1)
    assert "Float(3, " in outputs("--size", "tokens=3")


def test_the_check_covers_writes_state_and_draws(tmp_path):
    total = torch.zeros(20)
    graph = fuseline.capture(lambda x: total.add_(x.mul_(torch.rand_like(x))) * 2, sample(20))
    graph.save(tmp_path / "writes.ir")
    assert "passed" in command("run", tmp_path / "writes.ir", "--check", "--seed", 3)
    assert "aten::mul_" in command("opt", tmp_path / "writes.ir", "--compare")


def test_bench_prints_a_time():
    assert "per call" in command("bench", EXAMPLE, "--seconds", 0.05, "--threads", 1)


@pytest.mark.parametrize(
    "stage, word",
    [
        ("graph", "aten::"),
        ("primitives", "fl::matmul"),
        ("nests", "of softmax"),
        ("kernels", "# attention"),
        ("plan", "parallel"),
        ("llvm", "llvm.fma"),
        ("assembly", "kernel0:"),
    ],
)
def test_opt_prints_each_stage(stage, word):
    assert word in command("opt", EXAMPLE, "--stage", stage)


def test_opt_prints_weights_before_and_after_they_are_packed(tmp_path):
    layer = torch.nn.Conv2d(32, 32, 3).requires_grad_(False)
    fuseline.capture(layer, (torch.ones(1, 32, 30, 30),)).save(path := tmp_path / "layer.ir")
    assert "3 taps, stride 1" in command("opt", path, "--stage", "nests")
    assert "columns, for Winograd's F(4x4)" in command("opt", path, "--stage", "kernels")
    assert f"# {36 * 32 * 32 * 4} bytes" in command("opt", path, "--stage", "weights")


@pytest.mark.parametrize("stage", ["graph", "primitives"])
def test_each_stage_of_the_graph_loads_and_runs(model, stage, tmp_path):
    path, inputs, want = model
    command("opt", path, "--stage", stage, "-o", tmp_path / "stage.ir")
    graph = fuseline.load(tmp_path / "stage.ir")
    assert_same(fuseline.interpret(graph, *inputs), want)
    assert_same(fuseline.compile(graph)(*inputs), want)


def test_opt_lists_every_pass():
    names = [line.split()[0] for line in command("opt", "--list-passes").splitlines()]
    assert sorted(name.removesuffix("=N") for name in names) == sorted(fuseline.passes.__all__)


def test_opt_orders_repeats_and_reports_apart_from_the_graph(tmp_path):
    path = tmp_path / "dead.ir"
    path.write_text("graph(%x : Float(2)):\n  %y : Tensor = aten::neg(%x)\n  return (%x)")
    words = [
        "--passes",
        "dce,cse",
        "--order",
        "cse:dce",
        "--steps",
        "9",
        "--time",
        "--diff",
        "--print",
        "--compare",
    ]
    done = subprocess.run([COMMAND, "opt", path, *words], capture_output=True, text=True)
    assert not fuseline.parse(done.stdout).nodes
    timed = [line.split()[1] for line in done.stderr.splitlines() if " took " in line]
    assert timed == ["cse", "dce", "cse", "dce"]
    assert "# dce changed\n-  %y : Tensor = aten::neg(%x)\n" in done.stderr
    assert "# after cse\ngraph(" in done.stderr


def test_opt_leaves_a_reproducer_that_fails_alike(model, tmp_path):
    saved = tmp_path / "failed.ir"
    words = "--passes", "cse,remove_output=0,dce", "--compare", "--reproducer", saved
    message = command("opt", model[0], *words, status=1)
    assert "'remove_output=0' failed after cse: it changed the numbers" in message
    again = command("opt", saved, "--passes", "remove_output=0", "--compare", status=1)
    assert "it changed the numbers" in again


@pytest.mark.parametrize("stage, word", [("graph", "aten::"), ("primitives", "fl::matmul")])
def test_opt_draws_a_graph(stage, word):
    drawing = command("opt", EXAMPLE, "--stage", stage, "--dot")
    assert drawing.startswith("digraph {") and word in drawing and " -> " in drawing


def test_failures_exit_with_1(model, tmp_path):
    path = model[0]
    assert "No such file" in command("run", tmp_path / "missing.ir", status=1)
    np.save(tmp_path / "index.npy", np.array([9, 0]))
    assert "index 9 is out of range" in command(
        "run", path, "--input", f"index={tmp_path}/index.npy", status=1
    )
    assert "must be Float(4, 6" in command(
        "run", path, "--input", f"x={tmp_path}/index.npy", status=1
    )
    (tmp_path / "short.npy").write_bytes((tmp_path / "index.npy").read_bytes()[:-1])
    assert "cut short" in command("run", path, "--input", f"index={tmp_path}/short.npy", status=1)
    path.write_text("graph(%x):\n  %y = aten::neg(%z)\n  return (%y)")
    assert "model.ir, line 2, column 18: %z is not defined" in command("opt", path, status=1)


@pytest.mark.parametrize(
    "words",
    [
        (),
        ("run",),
        ("fly",),
        ("run", EXAMPLE, "--size", "tokns=3"),
        ("run", EXAMPLE, "--threads", 0),
        ("opt", EXAMPLE, "--passes", "magic"),
        ("opt", EXAMPLE, "--passes", "remove_output=first"),
        ("opt", EXAMPLE, "--passes", "cse,dce", "--order", "cse"),
        ("opt", EXAMPLE, "--passes", "cse,dce", "--order", "cse:dce,dce:cse"),
        ("opt", EXAMPLE, "--steps", 0),
        ("opt", EXAMPLE, "--stage", "plan", "--dot"),
        ("run", EXAMPLE, "--input", "nobody=1"),
        ("run", EXAMPLE, "--size", "tokens=few"),
    ],
)
def test_wrong_usage_exits_with_2(words):
    assert command(*words, status=2)


@pytest.mark.filterwarnings("ignore:Reading `.npy`")
@pytest.mark.parametrize(
    "dtype, shape",
    [
        ("u'<f4'", "(2L,)"),
        ("'f8'", "(2,)"),
        ("'<?'", "(2,)"),
        ("'>h'", "(2,)"),
        ("'uint8'", "(2,)"),
    ],
)
def test_npy_headers_that_numpy_reads(tmp_path, dtype, shape):
    header = f"{{'descr': {dtype}, 'fortran_order': False, 'shape': {shape}}}\n".encode()
    elements = np.array([3, 0]).astype(dtype.split("'")[1]).tobytes()
    (tmp_path / "x.npy").write_bytes(b"\x93NUMPY\1\0" + bytes([len(header), 0]) + header + elements)
    (tmp_path / "a.ir").write_text("graph(%x : Tensor):\n  return (%x)\n")
    command("run", tmp_path / "a.ir", f"--input=x={tmp_path}/x.npy", "--output", tmp_path / "out")
    (got,), want = (
        safetensors.torch.load_file(tmp_path / "out").values(),
        np.load(tmp_path / "x.npy"),
    )
    assert got.tolist() == want.tolist() and got.numpy().dtype == want.dtype.newbyteorder("=")
