"""The Python interface: sources, arguments, results, weights and threads."""

import collections
import gc
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import fuseline
from support import ROOT, assert_same, assert_same_values, run_python, sample

Pair = collections.namedtuple("Pair", "first second")


def network():
    return nn.Sequential(nn.Linear(6, 20), nn.GELU(), nn.Linear(20, 3)).eval().requires_grad_(False)


def test_graphs_run_without_pytorch():
    assert (
        run_python("""
import sys, fuseline
assert not {"torch", "numpy"} & set(sys.modules)
import numpy
program = fuseline.compile(fuseline.parse("graph(%x): %y = aten::neg(%x) return (%y)"))
print(program(numpy.arange(3)), "torch" in sys.modules)
""")
        == "[ 0 -1 -2] False\n"
    )


@pytest.mark.parametrize(
    "wrap",
    [
        lambda module, x, path: module,
        lambda module, x, path: module.forward,
        lambda module, x, path: lambda y: module(y),
        lambda module, x, path: torch.export.export(module, (x,)),
        lambda module, x, path: torch.fx.symbolic_trace(module),
        lambda module, x, path: fuseline.capture(module, (x,)),
        lambda module, x, path: fuseline.capture(module, (x,)).save(path) or path,
    ],
)
def test_each_kind_of_source(wrap, tmp_path):
    module, x = network(), sample(4, 6)
    program = fuseline.compile(
        wrap(module, x, tmp_path / "a model é.ir"), (x,), strict=True, exact=True
    )
    assert program.stats.compilations == 1
    assert_same(program(x), module(x))
    assert (program.stats.compilations, program.stats.kernels, program.fallbacks) == (1, 2, [])
    assert program.stats.compile_seconds > 0
    assert [node.kind for node in program.graph.nodes].count("aten::linear") == 2


def test_an_exported_program_with_a_dynamic_size():
    module = network()
    exported = torch.export.export(
        module, (sample(4, 6),), dynamic_shapes=({0: torch.export.Dim("n", max=9)},)
    )
    program, x = fuseline.compile(exported), sample(7, 6)
    assert_same(program(x), module(x))
    with pytest.raises(fuseline.InvalidProgram):
        program(sample(10, 6))


def test_nested_arguments_and_results():
    def body(pair, items, *, options):
        total = pair.first + pair.second * options["scale"]
        return {"sum": total, "more": [Pair(items[0].exp(), None), (items[1][0], 3, "text")]}

    args, options = (Pair(sample(3), sample(3)), [sample(2), (sample(4),)]), {"scale": 2.5}
    got, want = fuseline.compile(body)(*args, options=options), body(*args, options=options)
    assert isinstance(got["more"][0], Pair) and got["more"][0].second is None
    assert got["more"][1][0] is args[1][1][0] and got["more"][1][1:] == (3, "text")
    assert_same((got["sum"], got["more"][0].first), (want["sum"], want["more"][0].first))
    assert isinstance(fuseline.compile(lambda x: (x + 1,))(sample(2)), tuple)


def test_what_a_capture_baked_in_is_checked_at_each_call():
    def body(x, factor, mode="plain"):
        return 1 / (x * factor) if mode == "inverse" else x * factor

    program, x = fuseline.compile(body), torch.arange(1, 7)
    calls = [
        (x, 2),
        (x, 3),
        (x, 2.0),
        (x, True),
        (x, 1),
        (x, -1),
        (x, -2),
        (x[:2], 2),
        (x[::2], 2),
        (x.int(), 2),
    ]
    calls += [(x, 0.0, "inverse"), (x, -0.0, "inverse"), (x, np.float64(4))]
    counts = []
    for _ in range(2):
        for args in calls:
            assert_same(program(*args), body(*args))
        counts.append(program.stats.compilations)
    assert counts[0] == counts[1] <= len(calls)


def test_the_default_dtype_is_followed():
    program, x = fuseline.compile(lambda x: x / 2 + torch.ones(3)), torch.arange(3)
    assert program(x).dtype == torch.float32
    torch.set_default_dtype(torch.float64)
    try:
        assert_same(program(x), x / 2 + 1)
    finally:
        torch.set_default_dtype(torch.float32)


def test_one_tensor_passed_twice_is_two_inputs():
    x, y = sample(3), sample(3)
    assert_same(
        fuseline.interpret(fuseline.capture(lambda a, b: a - 2 * b, (x, x)), x, y), x - 2 * y
    )


def test_code_may_ask_whether_two_arguments_are_one():
    program, x, y = fuseline.compile(lambda a, b: a + 1 if a is b else a - b), sample(3), sample(3)
    assert_same((program(x, x), program(x, y), program(y, y)), (x + 1, x - y, y + 1))


class Smoother(nn.Module):
    def __init__(self, assign):
        super().__init__()
        self.register_buffer("level", torch.zeros(3))
        self.history, self.calls, self.assign = torch.zeros(1, 3), 0, assign

    def forward(self, x):
        before = self.level
        setattr(self, *self.assign(self, x))
        return before, self.level * 1


@pytest.mark.parametrize("is_closed_over", [False, True])
def test_an_assigned_buffer_is_state(is_closed_over):
    ours, theirs = (Smoother(lambda self, x: ("level", self.level * 0.5 + x)) for _ in range(2))
    program = fuseline.compile((lambda x: ours(x)) if is_closed_over else ours, strict=True)
    x = sample(3)
    for _ in range(3):
        assert_same(program(x), theirs(x))
    assert_same(ours.level, theirs.level if is_closed_over else torch.zeros(3))


@pytest.mark.parametrize(
    "assign",
    [
        lambda self, x: ("history", torch.cat([self.history, x[None]])),
        lambda self, x: ("level", x[:2]),
        lambda self, x: ("calls", self.calls + 1),
    ],
)
def test_other_state_changes_in_each_call(assign):
    module, x = Smoother(assign), sample(3)
    program = fuseline.compile(module, x)
    for _ in range(3):
        assert_same_values(program(x), module(x))
    with pytest.raises(fuseline.Unsupported, match="it assigns "):
        fuseline.capture(Smoother(assign), x)


def test_a_container_that_is_passed_in_may_be_changed():
    program, items = fuseline.compile(lambda items: items.append(items[-1] + 1)), [torch.zeros(2)]
    for _ in range(3):
        program(items)
    assert torch.stack(items).tolist() == [[0, 0], [1, 1], [2, 2], [3, 3]]


def test_a_module_is_copied_and_a_closure_is_followed():
    module, x = network(), sample(4, 6)
    module.extra = [sample(3)]
    module.forward = lambda x: nn.Sequential.forward(module, x) + module.extra[0]
    want, programs = module(x), [fuseline.compile(module), fuseline.compile(lambda x: module(x), x)]
    module[0].weight.zero_(), module.extra[0].zero_()
    assert_same(programs[0](x[:2]), want[:2])
    assert_same(programs[1](x), module(x))


def test_float_inputs_of_a_graph_do_not_cause_compilations():
    program = fuseline.compile(
        fuseline.parse("""
        graph(%x : Tensor, %scale : float, %dim : int):
          %square : float = aten::mul(%scale, %scale)
          %y : Tensor = aten::mul(%x, %square)
          %z : Tensor = aten::softmax(%y, %dim)
          return (%z)""")
    )
    x = sample(3, 4)
    for scale in (0.5, -2.0, 3):
        assert_same(program(x, scale, dim=1), (x * scale**2).softmax(1))
    assert program.stats.compilations == 1
    assert_same(program(x, 0.5, 0), (x * 0.25).softmax(0))
    assert program.stats.compilations == 2


def test_a_float_that_steers_a_graph_is_checked():
    program = fuseline.compile(
        fuseline.parse("graph(%end : float): %y = aten::arange(%end) return (%y, %end)")
    )
    for end in (3.0, 4.5, 3.0):
        assert_same(program(end)[0], torch.arange(end))
        assert program(end)[1] == end


def test_weights_are_a_snapshot_that_all_captures_share():
    module, x = network(), sample(4, 6)
    want, program = module(x), fuseline.compile(module)
    module[0].weight.zero_()
    assert_same(program(x), want)
    module[2].bias = nn.Parameter(torch.ones(3))
    assert_same(program(x[:1]), want[:1])


def test_results_cannot_change_the_program():
    weight = sample(3, 4)
    graph = fuseline.capture(lambda x: (weight.t(), torch.ones(3), x), sample(2))
    for run in fuseline.compile(graph), lambda x: fuseline.interpret(graph, x):
        for _ in range(2):
            turned, ones, _ = run(sample(2))
            assert_same((turned, ones), (weight.t(), torch.ones(3)))
            turned.zero_(), ones.zero_()


def test_results_outlive_later_calls_and_the_program():
    program, x = fuseline.compile(lambda x: x + 1), sample(100_000)
    results = [program(x * index) for index in range(5)]
    del program
    gc.collect()
    assert_same(results, [x * index + 1 for index in range(5)])


def test_numpy_in_gives_numpy_out():
    program, x = (
        fuseline.compile(lambda x: (x * 2, x[1])),
        np.arange(12, dtype=np.float32).reshape(3, 4),
    )
    frozen = x.copy()
    frozen.flags.writeable = False
    for array in (x, x.T, x[::-1], x.astype(">f4"), x.astype(np.float16), x > 3, frozen):
        doubled, row = program(array)
        assert isinstance(doubled, np.ndarray)
        np.testing.assert_array_equal(doubled, array * 2)
        np.testing.assert_array_equal(row, array[1])
    assert np.shares_memory(program(x)[1], x) and not program(frozen)[1].flags.writeable


def test_a_lazily_negated_tensor_keeps_its_sign():
    x = torch.randn(5, dtype=torch.complex64).conj().imag
    assert x.is_neg()
    torch.testing.assert_close(fuseline.compile(lambda x: x + 1)(x), x + 1)


def test_code_under_no_grad_is_captured():
    def body(x):
        with torch.enable_grad():
            y = x.sin()
        with torch.autocast("cpu", enabled=False):
            return y * 2

    x = sample(3)
    assert_same(fuseline.compile(body)(x), body(x))


def test_calls_from_many_threads():
    module = network()
    program = fuseline.compile(module, threads=2)
    inputs = [sample(rows, 6) for rows in (1, 50, 9000)] * 30
    with ThreadPoolExecutor(6) as pool:
        got = list(pool.map(program, inputs))
    assert_same(got, [module(x) for x in inputs])
    assert program.stats.compilations <= 3


def test_a_call_releases_the_gil():
    x = sample(1000, 1000)
    program = fuseline.compile(lambda x: x @ x @ x, (x,), threads=1)
    events, started = [], threading.Event()

    def call():
        started.set()
        program(x)
        events.append("returned")

    interval = sys.getswitchinterval()
    sys.setswitchinterval(100)  # So this thread runs again only when the other lets go.
    try:
        thread = threading.Thread(target=call)
        thread.start()
        started.wait()
        events.append("ran meanwhile")
        thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert events == ["ran meanwhile", "returned"]


def test_idle_workers_sleep():
    fuseline.compile(lambda x: x.exp(), threads=2)(sample(1_000_000))
    time.sleep(0.2)
    tasks = [f"/proc/self/task/{task}/stat" for task in os.listdir("/proc/self/task")]
    lines = [Path(task).read_text() for task in tasks]
    assert {line.rpartition(")")[2].split()[0] for line in lines if "(fuseline)" in line} == {"S"}


@pytest.mark.parametrize("spin", ["0", "500"])
def test_calls_and_compiles_after_a_fork(spin):
    assert (
        run_python(
            """
import os, numpy, fuseline
program = fuseline.compile(fuseline.parse("graph(%x): %y = aten::exp(%x) return (%y)"), threads=2)
program(numpy.zeros(1_000_000))
if (child := os.fork()) == 0:
    os._exit(sum(program(numpy.zeros(size)).sum() == size for size in (1_000_000, 999_999)))
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
""",
            FUSELINE_SPIN_US=spin,
        )
        == "2\n"
    )


def test_pretrained_sentence_model():
    lines = run_python((ROOT / "examples/embed_sentences.py").read_text()).splitlines()
    assert float(lines[0].rpartition(" ")[2]) < 1e-4
