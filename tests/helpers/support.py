"""What the tests share: sample tensors, and the comparison with eager PyTorch."""

import copy
import math
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

import fuseline
from built import Library

ROOT = Path(__file__).resolve().parents[2]
COMMAND = os.environ.get("FUSELINE_COMMAND", ROOT / "build/dev/fuseline")

# If it names a target, `check` also builds each case as a library, and runs that.
BUILT_FOR = os.environ.get("FUSELINE_BUILT_FOR")

# Releases of PyTorch differ in the odd calls that they refuse. The operator table follows this one.
IS_REFERENCE_TORCH = torch.__version__.startswith("2.13.")
needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="needs TorchScript")

NAN, INF = float("nan"), float("inf")
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
DTYPES = (torch.bool, *INTEGERS, *FLOATS)

# The relative and absolute tolerances.
TOLERANCES = {
    torch.float16: (2e-3, 2e-3),
    torch.bfloat16: (1.6e-2, 1.6e-2),
    torch.float32: (1e-5, 1e-5),
    torch.float64: (1e-12, 1e-12),
    torch.complex64: (1e-5, 1e-5),
    torch.complex128: (1e-12, 1e-12),
}


def run_python(code, *arguments, timeout=120, **variables):
    environment = {**os.environ, "PYTHONPATH": str(ROOT / "python"), **variables}
    return subprocess.run(
        [sys.executable, "-c", code, *arguments],
        env=environment,
        check=True,
        timeout=timeout,
        capture_output=True,
        text=True,
    ).stdout


def sample(*sizes, dtype=torch.float32):
    if dtype.is_complex:
        return torch.randn(sizes, dtype=torch.complex128).to(dtype)
    if dtype.is_floating_point:
        return torch.randn(sizes, dtype=torch.float64).to(dtype)
    low, high = (0, 2) if dtype == torch.bool else (-9 if dtype.is_signed else 0, 10)
    return torch.randint(low, high, sizes).to(dtype)


def sharing(outputs, inputs):
    """For each output, which inputs and earlier outputs have the same storage."""

    def start(tensor):
        return tensor.untyped_storage().data_ptr()

    pairs = ((out, other) for i, out in enumerate(outputs) for other in [*inputs, *outputs[:i]])
    return [out.numel() > 0 and start(out) == start(other) for out, other in pairs]


def assert_same_values(got, want):
    for ours, theirs in zip(tree_leaves(got), tree_leaves(want), strict=True):
        rtol, atol = TOLERANCES.get(theirs.dtype, (0, 0))
        torch.testing.assert_close(ours, theirs, rtol=rtol, atol=atol, equal_nan=True)


def assert_same(got, want, inputs=()):
    """Values, dtypes, strides and the sharing of memory."""
    got, want = tree_leaves(got), tree_leaves(want)
    assert_same_values(got, want)
    for ours, theirs in zip(got, want, strict=True):
        if theirs.numel() > 0:
            assert ours.squeeze().stride() == theirs.squeeze().stride()
    assert sharing(got, inputs) == sharing(want, inputs)


def check(function, *inputs):
    """Compiled code and the interpreter both give eager's result. Returns the program."""
    want = function(*inputs)
    graph = fuseline.capture(function, inputs)
    program = fuseline.compile(graph)
    assert_same(program(*inputs), want, inputs)
    assert_same(fuseline.interpret(graph, *inputs), want, inputs)
    if BUILT_FOR:
        with tempfile.TemporaryDirectory() as folder:
            program.build(folder, target=BUILT_FOR)
            assert_same_values(Library(folder, target=BUILT_FOR, threads=2)(*inputs), want)
    return program


def check_compiled(graph, *inputs):
    """Compiled code gives the interpreter's result. Returns the program."""
    program = fuseline.compile(graph)
    assert_same(program(*inputs), fuseline.interpret(graph, *inputs), inputs)
    return program


def command(*words, status=0):
    done = subprocess.run([COMMAND, *map(str, words)], capture_output=True, text=True, timeout=120)
    assert done.returncode == status, done.stderr
    return done.stdout if status == 0 else done.stderr


def cases(table):
    """Parametrises a test over the lines of `table`, as the argument `line`."""
    return pytest.mark.parametrize("line", [line.strip() for line in table.strip().splitlines()])


def function_of(line, names):
    """The expression `line` as a function of `names`."""
    scope = {"torch": torch, "F": torch.nn.functional, "math": math, "NAN": NAN, "INF": INF}
    scope.update(aten=torch.ops.aten, np=np, copy=copy)
    return eval(f"lambda {', '.join(names)}: ({line})", scope)


def plan_of(graph, *flags):
    """The text of the graph's plan."""
    with tempfile.TemporaryDirectory() as folder:
        graph.save(f"{folder}/graph.ir")
        command = [COMMAND, "opt", f"{folder}/graph.ir", "--stage", "plan", *flags]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def kernels_of(function, *inputs, exact=False, threads=2, precision=None):
    """The schedule of each kernel that a call launches, or of each part of a group's kernel."""
    flags = ["--exact"] * exact + [f"--precision={precision}"] * bool(precision)
    plan = plan_of(fuseline.capture(function, inputs), f"--threads={threads}", *flags)
    kernels = re.findall(r"^  kernel\d+\(.*# (.*)$", plan, re.MULTILINE)
    return [part for kernel in kernels for part in kernel.split(" + ")]


def once_compiled(model, work):
    """Warms up an accelerated module. Returns the result of a run in which PyTorch made no call."""
    for _ in range(3):
        work()
        fuseline.status(model).wait()
    before, result, after = fuseline.status(model), work(), fuseline.status(model)
    assert after.compiled_calls > before.compiled_calls, after
    assert after.eager_calls == before.eager_calls, after
    return result
