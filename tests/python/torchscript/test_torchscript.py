"""Scripted and traced programs, against TorchScript's own executor."""

import copy
import json
import pickle
import signal
import subprocess
import sys

import pytest
import torch
from torch.utils._pytree import tree_leaves

import fuseline
import scripts
from support import command

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*:DeprecationWarning")


def samples():
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(3, 4, generator=generator)
    return [x, -x, x.abs() * 3, -x.abs() * 0.2, torch.randn(5, 6, generator=generator)]


def agree(function, program, *args, **kwargs):
    ours, theirs = copy.deepcopy(args), copy.deepcopy(args)
    with torch.no_grad():
        got, want = program(*ours, **kwargs), function(*theirs, **kwargs)
    # The strides of an empty result mean nothing.
    is_filled = all(x.numel() > 0 for x in tree_leaves(want) if isinstance(x, torch.Tensor))
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5, check_stride=is_filled)
    tensors = [[x for x in each if isinstance(x, torch.Tensor)] for each in (ours, theirs)]
    torch.testing.assert_close(*tensors)
    assert type(got) is type(want)


def compiled(function, **options):
    return fuseline.compile(torch.jit.script(function), strict=True, **options)


def kinds(block):
    return [node.kind for node in block.nodes]


def name_of(function):
    return function.__name__


@pytest.mark.parametrize(
    "function",
    [
        scripts.checks_and_sizes,
        scripts.containers,
        scripts.short_loop,
        scripts.layers_in_a_list,
        scripts.numbers,
        scripts.made_of_numbers,
        scripts.without_gradients,
    ],
    ids=name_of,
)
def test_what_the_arguments_decide_leaves_only_tensor_work(function):
    program = compiled(function)
    agree(function, program, samples()[0])
    assert fuseline.complexity(program.graph) == (0, 0)
    for x in samples():
        agree(function, program, x)


IN_ONE_PLAN = [
    scripts.masks,
    scripts.branch,
    scripts.branch_that_may_return_its_input,
    scripts.branch_that_writes,
    scripts.until_converged,
    scripts.while_large,
    scripts.skips_and_returns,
    scripts.swaps,
    scripts.nested_loops,
    scripts.counted_while,
    scripts.collatz,
    scripts.counts_in_a_tensor,
    scripts.running_sums,
    scripts.checks_its_data,
]
IN_REGIONS = [
    scripts.branch_then_write,
    scripts.branches_of_other_sizes,
    scripts.sized_by_an_item,
    scripts.grows,
    scripts.keeps_some,
    scripts.finds_or_not,
    scripts.tallies,
]


@pytest.mark.parametrize("function", IN_ONE_PLAN + IN_REGIONS, ids=name_of)
def test_what_the_data_decides_stays(function):
    program = compiled(function)
    for x in samples()[:4]:
        agree(function, program, x)
    assert (program.stats.compilations == 1) == (function in IN_ONE_PLAN)
    agree(function, program, samples()[4])

    # The optimised graph is a program too, also as text.
    graph = fuseline.parse(str(program.graph))
    agree(function, lambda x: fuseline.interpret(graph, x), samples()[4])


def test_a_result_is_the_input_only_on_the_path_that_returns_it():
    program = compiled(scripts.branch_that_may_return_its_input)
    x = torch.ones(3)
    assert program(x) is x
    assert program(-x).data_ptr() != x.data_ptr()
    program = compiled(scripts.while_large)
    assert program(x)[0] is x
    assert program(x * 4)[0].tolist() == [1, 1, 1]


def test_growing_sizes_take_few_compilations():
    program = compiled(scripts.grows)
    assert len(program(torch.zeros(1, 2))) == 15
    assert program.stats.compilations < 10


def recurrent_arguments(steps, batch=2):
    return (
        torch.randn(steps, batch, 5),
        torch.randn(batch, 8),
        torch.randn(8, 5),
        torch.randn(8, 8) / 4,
    )


def test_a_recurrent_loop_is_one_plan_whatever_its_length():
    sizes = []
    for steps in (40, 4000):
        program = compiled(scripts.recurrent)
        agree(scripts.recurrent, program, *recurrent_arguments(steps))
        assert program.stats.compilations == 1
        sizes.append((len(str(program.graph).splitlines()), program.stats.kernels))
    assert sizes[0] == sizes[1]

    (loop,) = [node for node in program.graph.nodes if node.kind == "prim::Loop"]
    assert not {"aten::t", "aten::mul"} & set(kinds(loop.blocks[0]))
    for steps, batch in [(50, 3), (7, 4), (90, 2), (33, 9)]:
        agree(scripts.recurrent, program, *recurrent_arguments(steps, batch))
    assert program.stats.compilations <= 3


def test_each_trip_draws_new_numbers_as_the_interpreter_does():
    graph = fuseline.capture(torch.jit.script(scripts.draws))
    for x in (torch.ones(1), -torch.ones(1)):
        torch.manual_seed(0)
        got = fuseline.compile(graph)(x)
        torch.manual_seed(0)
        torch.testing.assert_close(got, fuseline.interpret(graph, x))
        assert got.unique().numel() == got.numel()


def test_defaults_and_keywords():
    program = compiled(scripts.checks_and_sizes)
    x = samples()[0]
    agree(scripts.checks_and_sizes, program, x, 3)
    agree(scripts.checks_and_sizes, program, x, mode="mean", bias=torch.ones(2))
    for kwargs, message in [({"x": x}, "given twice"), ({"moda": ""}, "not one of")]:
        with pytest.raises(fuseline.InvalidProgram, match=message):
            program(x, **kwargs)
    with pytest.raises(fuseline.InvalidProgram, match=r"lacks the arguments \['x'\]"):
        program(scale=1.0)


def test_raises_keep_their_messages_and_lines():
    program = compiled(scripts.checks_and_sizes)
    with pytest.raises(
        fuseline.ExecutionError, match=r"ValueError: unknown mode max\s+at .*scripts.py:\d+"
    ):
        program(torch.ones(2, 2), mode="max")
    with pytest.raises(fuseline.ExecutionError, match="AssertionError: needs a matrix"):
        program(torch.ones(2))
    program = compiled(scripts.checks_its_data)
    with pytest.raises(fuseline.ExecutionError, match=r"ValueError: too large\s+at .*scripts.py"):
        program(torch.full([2], 200.0))
    assert program(torch.zeros(2)).tolist() == [1, 1]


def test_named_tuples_dicts_enums_unions_and_classes():
    program = compiled(scripts.forms)
    x = samples()[0]
    for way, extra in [(scripts.Way.UP, 3), (scripts.Way.DOWN, x)]:
        arguments = scripts.Pair(x, 2), {"b": x, "a": -x}, way, extra
        got, want = (run(*arguments, dtype=torch.float64) for run in (program, scripts.forms))
        torch.testing.assert_close(got, want)
        assert (got[0].count, list(got[1])) == (want[0].count, ["b", "a"])


@pytest.mark.parametrize("training", [False, True])
def test_attributes_are_state(training):
    module = scripts.Stateful().train(training)
    program = compiled(copy.deepcopy(module))
    for x in samples()[:4]:
        agree(module, program, x)
    agree(module, pickle.loads(pickle.dumps(program)), samples()[0])


def test_a_script_follows_the_default_dtype():
    program = compiled(scripts.made_of_numbers)
    agree(scripts.made_of_numbers, program, torch.ones(2))
    torch.set_default_dtype(torch.float64)
    try:
        agree(scripts.made_of_numbers, program, torch.ones(2, dtype=torch.float32))
    finally:
        torch.set_default_dtype(torch.float32)


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4)
        self.head = torch.nn.Linear(8, 2)

    def forward(self, x):
        x = torch.nn.functional.adaptive_avg_pool2d(self.norm(self.conv(x)).relu(), 2)
        return self.head(x.view(x.size(0) * 2, x.size(1) * 4 // 2))


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("traced", [False, True])
def test_modules_and_their_files(traced, frozen, tmp_path):
    module = Network().eval()
    x = torch.randn(2, 3, 8, 8)
    script = torch.jit.trace(module, x) if traced else torch.jit.script(module)
    script = torch.jit.freeze(script) if frozen else script
    script.save(tmp_path / "model.pt")
    for source in (script, tmp_path / "model.pt"):
        program = fuseline.compile(source, strict=True)
        agree(module, program, x)
        assert fuseline.complexity(program.graph) == (0, 0)
    for batch in (3, 4, 5):
        agree(module, program, torch.randn(batch, 3, 8, 8))
    assert program.stats.compilations == 2


def test_a_saved_script_runs_without_pytorch(tmp_path):
    module = scripts.Stateful().eval()
    x = samples()[0]
    fuseline.capture(torch.jit.script(module), (x,)).save(tmp_path / "model.ir")
    code = (
        "import json, sys, numpy, fuseline; program = fuseline.compile(sys.argv[1]);"
        "x = numpy.array(json.loads(sys.argv[2]), 'float32');"
        "print([program(x).tolist() for _ in range(3)]); assert 'torch' not in sys.modules"
    )
    words = [sys.executable, "-c", code, tmp_path / "model.ir", str(x.tolist())]
    got = json.loads(subprocess.check_output(words))
    torch.testing.assert_close(torch.tensor(got), torch.stack([module(x) for _ in range(3)]))
    assert "passed" in command("run", tmp_path / "model.ir", "--check")


def test_stats_counts_before_and_after(tmp_path):
    graph = fuseline.capture(torch.jit.script(scripts.checks_and_sizes), (samples()[0],))
    graph.save(tmp_path / "f.ir")
    counts = json.loads(command("stats", tmp_path / "f.ir", "--json"))
    assert counts["before"] == fuseline.complexity(graph)._asdict()
    assert counts["before"]["ifs_loops"] == 5
    assert counts["after"] == {"ifs_loops": 0, "non_tensor_ops": 0}
    assert command("stats", tmp_path / "f.ir").splitlines()[1].split()[-2:] == ["5", "0"]


def test_what_fuseline_lacks_runs_in_pytorch_or_is_refused_with_its_line():
    script = torch.jit.script(scripts.factorises)
    program = fuseline.compile(script)
    with pytest.warns(UserWarning, match="aten::linalg_pinv"):
        agree(script, program, samples()[0])
    assert program.fallbacks == ["aten::linalg_pinv"]
    with pytest.raises(fuseline.Unsupported, match=r"aten::linalg_pinv\s+at .*scripts.py:\d+"):
        fuseline.compile(script, strict=True)

    program = fuseline.compile(torch.jit.script(scripts.calls_python))
    assert program(torch.ones(1), False) == 2
    with pytest.raises(fuseline.Unsupported, match=r"prim::PythonOp.*\s+at .*scripts.py:\d+"):
        program(torch.ones(1), True)


@pytest.mark.parametrize("function", [scripts.endless, scripts.endless_and_changing], ids=name_of)
@pytest.mark.parametrize("interpreted", [False, True])
def test_an_endless_loop_ends_on_ctrl_c(function, interpreted):
    graph = fuseline.capture(torch.jit.script(function))
    run = (lambda x: fuseline.interpret(graph, x)) if interpreted else fuseline.compile(graph)
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        with pytest.raises(KeyboardInterrupt):
            run(torch.ones(3, 3))
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


@pytest.mark.parametrize("function", [scripts.until_converged, scripts.masks], ids=name_of)
def test_control_flow_has_a_profile_and_a_report(function):
    program = compiled(function)
    assert program.profile(samples()[0]).seconds > 0
    assert "element-wise" in program.explain(samples()[0])


@pytest.mark.filterwarnings("ignore:Fuseline runs these")
def test_an_operator_that_lacks_complex_numbers_runs_in_pytorch():
    program = fuseline.compile(torch.jit.script(scripts.spectrum))
    for x in samples():
        agree(scripts.spectrum, program, x)
    assert program.fallbacks == ["aten::asinh"]
    program = fuseline.compile(torch.jit.script(scripts.branches_of_other_sizes))
    agree(scripts.branches_of_other_sizes, program, torch.ones(3, 3))
    program = fuseline.compile(torch.jit.script(scripts.containers))
    agree(scripts.containers, program, torch.ones(2, dtype=torch.complex64))


def test_identity_of_tensors():
    program = compiled(scripts.same_or_not)
    x, y = torch.ones(2), -torch.ones(2)
    for pair in [(x, y), (y, x), (x, x), (y, y), (x, x.clone())]:
        assert program(*pair) == scripts.same_or_not(*pair)


def test_isinstance_of_bare_containers():
    assert compiled(scripts.tells_types)(torch.ones(1)) == (False, True, True)


@pytest.mark.filterwarnings("ignore:Fuseline runs these")
def test_an_encoder_that_nests_its_padded_batch():
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    script = torch.jit.script(torch.nn.TransformerEncoder(layer, 2).eval())
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    agree(script, fuseline.compile(script), torch.randn(2, 5, 8), None, padding)


def test_a_node_without_a_place_takes_that_of_its_user():
    graph = fuseline.capture(torch.jit.script(scripts.same_dtype))
    assert all("scripts.py" in node.source for node in graph.nodes if node.kind == "prim::dtype")
    assert "prim::dtype" in kinds(graph)
