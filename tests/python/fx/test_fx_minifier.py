"""`fuseline.fx.minifier`, and the tests of `torch.compile` backends."""

import os

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import fuseline
from fuseline.fx import (
    differs_from_eager,
    get_outputs,
    get_placeholders,
    minifier,
    minifying_backend,
)
from minifying import kinds, run_script, wrong_backend
from support import sample

aten = torch.ops.aten


def targets(module):
    return [node.target for node in module.graph.nodes if node.op not in ("placeholder", "output")]


def contains(*wanted):
    return lambda module, inputs: all(target in targets(module) for target in wanted)


def makes_nan(module, inputs):
    return not any(x.isnan().any() for x in inputs) and bool(module(*inputs)[0].isnan().any())


def reduced(function, inputs, fails, **options):
    traced = function if isinstance(function, torch.fx.GraphModule) else make_fx(function)(*inputs)
    before = traced.code
    module, left = minifier(traced, inputs, fails, **options)
    assert str(traced.graph.python_code("self").src) == before
    return module, left


def sizes(function, inputs, fails):
    """The nodes, with the placeholders and the output, and the inputs that are left."""
    module, left = reduced(function, inputs, fails)
    assert fails(module, left) and all(x.shape in ((5,), ()) for x in left)
    return len(module.graph.nodes), len(left)


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = torch.nn.Sequential(torch.nn.Linear(5, 5), torch.nn.Sigmoid())
        self.shift = torch.nn.Parameter(torch.full((5,), 2.0))

    def forward(self, x):
        return (self.inner(x) - self.shift).log() + 1


def test_one_operator():
    inputs = [sample(5), sample(5)]
    assert sizes(lambda a, b: (a.exp() - b / 2).cos() + b, inputs, contains(aten.sub.Tensor)) == (
        4,
        2,
    )


def test_source_of_nan():
    assert sizes(lambda x: ((-x.exp() - 1).sqrt().tanh() * 2,), [sample(5)], makes_nan) == (3, 1)


def test_returned_input():
    def returns_input(module, inputs):
        return bool(set(get_placeholders(module.graph)) & set(get_outputs(module.graph)))

    assert sizes(lambda a, b: (a.sin(), b, a * b), [sample(5), sample(5)], returns_input) == (2, 1)


def test_tuple_producer():
    def function(a, b):
        return (a.max(0)[0] * (b + a.max(0)[1]),)

    assert sizes(function, [sample(5), sample(5)], contains(aten.mul.Tensor)) == (4, 2)


def test_modules_and_attributes(tmp_path):
    traced, inputs = torch.fx.symbolic_trace(Net()), [sample(5)]
    assert sizes(traced, inputs, makes_nan) == (3, 1)
    assert targets(reduced(traced, inputs, "nan")[0]) == ["log"]
    module, left = reduced(traced, inputs, contains("inner.0", "shift"), save_dir=tmp_path / "a b")
    assert targets(module) == ["inner.0", "shift"]
    torch.testing.assert_close(run_script(tmp_path / "a b"), module(*left))


def test_called_as_functorch_is():
    states = []
    traced = make_fx(lambda x: x.sin().cos().exp())(x := sample(5))
    module, _ = minifier(
        fail_f=traced,
        inps=[x],
        module_fails=contains(aten.cos.default),
        dump_state=lambda module, inputs: states.append(targets(module)),
        offload_to_disk=False,
        skip_offload=False,
        skip_sanity=True,
        max_granularity=4,
    )
    assert states[0] == targets(traced) and states[-1] == targets(module) == [aten.cos.default]
    assert all(node.meta["val"].shape == (5,) for node in get_placeholders(module.graph))
    with pytest.raises(RuntimeError, match="does not fail"):
        minifier(traced, [x], contains(aten.tan.default))
    with pytest.raises(RuntimeError, match="takes 1 inputs"):
        minifier(traced, [], contains())


@pytest.mark.parametrize("device", ["cpu", "meta", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_any_operator_dtype_and_device(device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    x = sample(4, 4).to(device)
    fails = contains(aten.angle.default)
    _, [left] = reduced(lambda x: torch.fft.fft(x.sin()).angle().sum(), [x], fails)
    assert (left.dtype, left.device, left.shape) == (torch.complex64, x.device, (4, 4))
    assert reduced(lambda x: torch.fft.fft(x).angle(), [x], fails, shrink=True)[1][0].numel() == 1


def test_backward_graph():
    def gradients(x, weight):
        return torch.autograd.grad((x @ weight).tanh().softmax(1).square().sum(), [x, weight])

    inputs = [sample(3, 4).requires_grad_(), sample(4, 2).requires_grad_()]
    module, left = reduced(gradients, inputs, contains(aten.tanh_backward.default))
    assert targets(module) == [aten.tanh_backward.default] and len(left) == 2


def test_symbolic_integers():
    def function(x, n):
        return x.cos().view(x.shape[0] * n, -1).sin()

    x = sample(6, 4)
    traced = make_fx(function, tracing_mode="symbolic")(x, 2)
    module, left = reduced(traced, [x, 2], contains(aten.view.default))
    assert targets(module) == [aten.view.default] and module(*left).shape == (12, 2)
    assert reduced(traced, [x, 2], lambda m, xs: any(type(x) is int for x in xs))[1] == [2]


def test_writes_in_place():
    def function(x):
        y = x.abs()
        y[2].exp_()
        y.neg_()
        return (y.floor(),)

    def fails(module, inputs):
        return aten.floor.default in targets(module) and (module(*inputs)[0] == -21).any()

    assert sizes(function, [torch.tensor([1.0, 2, -3, 4, 5])], fails) == (3, 1)


def test_shrinks_when_asked():
    def fails(module, inputs):
        return aten.view.default in targets(module) and module(*inputs).shape[-1] >= 3

    module, [x] = reduced(lambda x: x.sin().view(4, 6, 8), [sample(4, 48)], fails, shrink=True)
    assert module(x).shape == (1, 1, 3) and not x.any()


def test_graph_that_crashes_in_eager():
    def aborts(x):
        os._exit(7)

    graph = torch.fx.Graph()
    value = graph.call_function(aten.sin.default, (graph.placeholder("x"),))
    graph.output(graph.call_method("cos", (graph.call_function(aborts, (value,)),)))
    module, [x] = minifier(torch.fx.GraphModule({}, graph), [torch.ones(3)], "crash")
    assert targets(module) == [aborts] and x.equal(torch.ones(3).sin())


def chain(x):
    return ((x * 3).exp().sin() + x).softmax(-1)


def test_rounding_is_no_failure():
    def reordering(module, example_inputs):
        return lambda x: torch.tensor(x.numpy().cumsum()[-1])

    x = sample(4000) * 1e4
    x = torch.cat([x, -x])[torch.randperm(8000)]
    traced = make_fx(lambda x: x.sum())(x)
    assert not torch.allclose(reordering(traced, [x])(x), traced(x), rtol=1e-2)
    assert not differs_from_eager(reordering)(traced, [x])
    assert differs_from_eager(lambda module, inputs: lambda x: x.sum() + 30)(traced, [x])


def test_random_numbers_and_gradients():
    x = sample(9).requires_grad_()
    noisy = torch.fx.symbolic_trace(lambda x: torch.rand_like(x))
    assert not differs_from_eager(lambda module, inputs: lambda x: 1 - module(x)[0])(noisy, [x])
    doubled = torch.fx.symbolic_trace(lambda x: x * 2)
    assert differs_from_eager(lambda module, inputs: lambda x: x + x.detach())(doubled, [x])
    assert not differs_from_eager("aot_eager")(doubled, [x])


def test_backend_against_eager_on_a_graph():
    x = sample(4, 5)
    result = fuseline.minify(fuseline.capture(chain, [x]), [x], differs_from_eager(wrong_backend))
    assert kinds(result.graph) == ["aten::sin"] and result.inputs[0].numel() == 1


@pytest.mark.filterwarnings("error:.*failed its test")
def test_wrapper_minifies_a_disagreement(tmp_path):
    backend = minifying_backend(wrong_backend, tmp_path)
    x = sample(4, 5)
    assert torch.compile(lambda x: x.cos() + 1, backend=backend)(x).equal(x.cos() + 1)
    with pytest.raises(fuseline.ExecutionError, match="values differ") as raised:
        torch.compile(lambda x: torch.sin(x.exp()).softmax(-1), backend=backend)(x)
    assert targets(raised.value.module) == [torch.sin] and raised.value.inputs[0].numel() == 1
    assert run_script(tmp_path) is not None


def test_wrapper_minifies_an_error_on_symbolic_sizes(tmp_path, monkeypatch):
    def refusing(module, example_inputs):
        if "softmax" in targets(module) and any(type(x) is torch.SymInt for x in example_inputs):
            raise NotImplementedError("no softmax of a symbolic size")
        return module

    monkeypatch.setattr("fuseline.fx._minifier.tested_script", lambda *arguments: None)
    with pytest.raises(fuseline.ExecutionError, match="no softmax") as raised:
        backend = minifying_backend(refusing, tmp_path, shrink=False)
        torch.compile(chain, backend=backend, dynamic=True)(sample(4, 5))
    assert targets(raised.value.module) == ["softmax"]


def test_test_may_call_torch_compile():
    def fails(module, inputs):
        compiled = torch.compile(module, backend=wrong_backend, fullgraph=True)
        return not compiled(*inputs).equal(module(*inputs))

    assert targets(reduced(lambda x: x.exp().sin().neg(), [sample(3)], fails)[0]) == [
        aten.sin.default
    ]
