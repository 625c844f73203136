"""`torch.compile(backend="fuseline")`. Training has a file of its own."""

import copy
import gc
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.exc import BackendCompilerFailed

import fuseline
from exporting import Function
from support import assert_same, cases, function_of, run_python, sample

pytestmark = pytest.mark.filterwarnings("error:Fuseline")


def layers():
    return nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.GELU(), nn.Linear(8, 3)).eval()


@torch.no_grad()
def test_weights_sizes_and_floats_may_change_across_a_graph_break(dynamo):
    module = nn.Sequential(nn.Linear(5, 8), nn.GELU())

    def body(x, scale):
        y = module(x) * scale + torch.tensor([1.0, 2.0]).repeat(4)
        return y.view(x.shape[0] * 2, -1) if y.sum() > -1e9 else y

    compiled = dynamo(body, options={"strict": True})
    for rows, scale in [(3, 0.5), (4, 1.5), (7, 2.5), (3, 0.5)]:
        x = sample(rows, 5)
        module[0].weight.mul_(1.5)
        assert_same(compiled(x, scale), body(x, scale))


@pytest.mark.parametrize("dynamic, compilations", [(True, 1), (None, 2)])
def test_one_plan_serves_all_sizes(dynamo, dynamic, compilations):
    def body(x, y, n):
        return (x.view(x.shape[0] * 2, -1) / x.shape[1]).softmax(1), x @ y + n, x.shape[0] * n

    compiled = dynamo(body, dynamic=dynamic)
    for rows, depth in (3, 8), (5, 10), (17, 6), (2, 40):
        x, y = sample(rows, depth), sample(depth, 7)
        assert_same(compiled(x, y, rows + 1)[:2], body(x, y, rows + 1)[:2])
        assert compiled(x, y, rows + 1)[2] == rows * (rows + 1)
    assert sum(program.stats.compilations for program in dynamo.programs) == compilations


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_freezing_makes_constants_of_each_modules_weights(dynamo, mode):
    first, second, x = layers(), layers(), sample(4, 5)
    frozen = [dynamo(module, options={"freeze": True}) for module in (first, second)]
    with mode():
        wanted = [first(x), second(x)]
        assert_same([module(x) for module in frozen], wanted)
        first[0].weight.mul_(2)
        assert_same([module(x) for module in frozen], wanted)
    assert [len(program.graph.inputs) for program in dynamo.programs] == [1, 1]


@torch.no_grad()
@cases("""
    m[1].running_mean.add_(1)
    m[1].running_var.data.mul_(2)
    m[1].running_var.numpy().fill(3)
    F.batch_norm(sample(4, 8), m[1].running_mean, m[1].running_var, training=True)
    setattr(m[1].running_mean, "data", sample(8))
    setattr(m[1], "running_mean", sample(8))
""")
def test_frozen_buffers_follow_a_write_outside_the_graphs(dynamo, line):
    module, x = layers(), sample(4, 5)
    frozen = dynamo(module, options={"freeze": True})
    for _ in range(3):
        assert_same(frozen(x), module(x))
        function_of(line, ["m", "sample"])(module, sample)
    assert len(dynamo.programs) == 2


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("columns", [4, 5000])
def test_a_buffer_that_is_written_at_a_graph_break_is_not_frozen(dynamo, mode, columns):
    def body(module, x):
        torch.compiler.disable(lambda: module.total.data.add_(x.sum(0)))()
        return x + module.total

    with mode():
        module = Function(body, total=sample(columns))
        frozen = dynamo(copy.deepcopy(module), options={"freeze": True})
        for x in sample(3, 2, columns):
            assert_same(frozen(x), module(x))


@torch.no_grad()
def test_frozen_weights_do_not_outlive_their_module(dynamo):
    x = sample(4, 5)
    for _ in range(4):
        module = layers()
        assert_same(dynamo(module, options={"freeze": True})(x), module(x))
        del module
        gc.collect()


@torch.no_grad()
def test_a_buffer_that_a_later_graph_writes_is_not_frozen(dynamo):
    class Counter(nn.Linear):
        def forward(self, x):
            y = super().forward(x) + self.total
            torch._dynamo.graph_break()
            self.total.add_(y.mean())
            return y

    module = Counter(5, 3)
    module.register_buffer("total", torch.ones(3))
    compiled = dynamo(copy.deepcopy(module), options={"freeze": True})
    for x in sample(3, 2, 5):
        assert_same(compiled(x), module(x))


def test_weights_that_get_gradients_are_not_frozen(dynamo):
    module = nn.Linear(5, 2)
    with pytest.warns(UserWarning, match="freezes no weights"):
        dynamo(module, options={"freeze": True})(sample(3, 5)).sum().backward()
    assert_same(module.bias.grad, torch.full((2,), 3.0))


@pytest.mark.parametrize(
    "arguments, message",
    [
        (
            {"options": {"freez": True}},
            "no option 'freez'; it has exact, freeze, precision, strict",
        ),
        ({"options": {"freeze": "no"}}, "must be True or False"),
        ({"mode": "fastest"}, "no mode 'fastest'"),
    ],
)
def test_wrong_options_are_refused(dynamo, arguments, message):
    with pytest.raises(BackendCompilerFailed, match=message):
        dynamo(lambda x: x + 1, **arguments)(sample(3))


def test_an_operator_that_is_lacking_runs_in_pytorch(dynamo):
    def body(x):
        return torch.linalg.pinv(x.sin()).abs() * 2

    x = sample(4, 8)
    with pytest.warns(UserWarning, match="runs these in PyTorch: .*pinv"):
        assert_same(dynamo(body)(x), body(x))
    with pytest.raises(fuseline.Unsupported, match=r"linalg_pinv.*\n  at .*test_backend.py:\d+"):
        dynamo(body, options={"strict": True})(x)


def add_to_first(x, bits):
    return x.add_(1), bits >> 3


def assign_data(x):
    x.data = x.data * 2
    return x + 1


@pytest.mark.parametrize(
    "body, make",
    [
        (add_to_first, lambda: (x := torch.ones(4), x.view(torch.int32))),
        (lambda x, k: x * (k % 7), lambda: (torch.ones(4), 10**30)),
    ],
)
def test_inputs_that_no_plan_takes(dynamo, body, make):
    compiled = dynamo(body, dynamic=True)
    for ours, theirs in (make(), make()), (make(), make()):
        torch.testing.assert_close((compiled(*ours), ours), (body(*theirs), theirs))


@pytest.mark.parametrize(
    "body, make, reason",
    [
        (assign_data, lambda: (torch.ones(4),), "assigns the `.data`"),
        (lambda x, i: x[i] * 2, lambda: (torch.ones(4).requires_grad_(), torch.tensor(2)), "aten"),
    ],
)
def test_a_graph_that_is_refused_runs_in_pytorch(dynamo, body, make, reason):
    compiled = dynamo(body, dynamic=True)
    with pytest.warns(UserWarning, match=f"leaves a graph to PyTorch.*{reason}") as caught:
        for ours, theirs in (make(), make()), (make(), make()):
            torch.testing.assert_close((compiled(*ours), ours), (body(*theirs), theirs))
    assert sum("Fuseline" in str(warning.message) for warning in caught) == 1
    with pytest.raises((BackendCompilerFailed, fuseline.Error), match=reason):
        dynamo(body, dynamic=True, options={"strict": True})(*make())


def test_an_error_in_the_data_is_no_refusal(dynamo):
    compiled, x = dynamo(lambda x, i: x[i] + 1), sample(4)
    with pytest.raises(fuseline.ExecutionError, match="index"):
        compiled(x, torch.tensor([1, 9]))
    assert_same(compiled(x, torch.tensor([1, 2])), x[1:3] + 1)


def test_an_optimisers_step(dynamo):
    def train(module, wrap):
        optimizer = torch.optim.Adam(module.parameters(), 0.1)
        step = wrap(lambda: optimizer.step())
        for _ in range(3):
            optimizer.zero_grad()
            module(x).square().sum().backward()
            step()
        return module.weight

    module, x = nn.Linear(5, 3), sample(4, 5)
    wanted = train(copy.deepcopy(module), lambda step: step)
    assert_same(train(module, dynamo), wanted)
    assert dynamo.programs


@torch.no_grad()
def test_a_view_of_a_whole_input_is_another_object(dynamo):
    x = sample(3).requires_grad_()
    detached, viewed, same = dynamo(lambda x: (x.detach(), x.view(3), x.contiguous()))(x)
    assert not detached.requires_grad and viewed is not x and same is x
    assert detached.data_ptr() == viewed.data_ptr() == x.data_ptr()


def test_modes_within_a_graph(dynamo):
    module = nn.Linear(5, 4)

    def body(x):
        with torch.enable_grad():
            tracked = module(x)
        with torch.autocast("cpu"):
            return tracked, module(x), torch.vmap(F.relu)(x)

    x = sample(3, 5)
    with torch.no_grad():
        got, wanted = dynamo(body)(x), body(x)
    assert_same(got, wanted)
    assert [result.requires_grad for result in got] == [True, False, False]


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_another_device_gets_the_passes_and_one_warning(dynamo, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")

    def body(x):
        y = x.sin() * x.sin()
        torch._dynamo.graph_break()
        return y.sum()

    x = sample(4, 3).to(device).requires_grad_()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = dynamo(body)(x)
    assert [device in str(w.message) for w in caught if "Fuseline" in str(w.message)] == [True]
    assert not dynamo.programs

    # The two sines have become one.
    (first, _), (second, _) = result.grad_fn.next_functions[0][0].next_functions
    assert first is second
    torch.testing.assert_close(*(torch.autograd.grad(y, x) for y in (result, body(x))))


def test_kernels_run_on_pytorchs_threads():
    script = """
import os, pathlib, torch
def threads():
    names = [path.read_text().strip() for path in pathlib.Path("/proc/self/task").glob("*/comm")]
    return len(names), names.count("fuseline")
torch.set_num_threads(1)
compiled, x = torch.compile(lambda x: x.sin().sum(1), backend="fuseline"), torch.ones(512, 4096)
compiled(x)
torch.set_num_threads(3)
before = threads()[0]
want = compiled(x)
print(threads()[0] - before, threads()[1], flush=True)
if os.fork() == 0:
    os._exit(int(compiled(x).tolist() != want.tolist()))
print(os.wait()[1])
"""
    assert run_python(script).split() == ["2", "0", "0"]
