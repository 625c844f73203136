"""The conversion to and from torch.fx, and CSEPass on it."""

from collections import namedtuple

import pytest
import torch
from torch import fx, nn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.passes.dialect.common import cse_pass

import fuseline
from fuseline.fx import CSEPass, FxGraph, get_CSE_banned_ops
from support import cases, function_of, sample, sharing

aten = torch.ops.aten
Pair = namedtuple("Pair", "first second")


def by_dynamo(function, x):
    captured = []
    torch._dynamo.reset()
    torch.compile(function, backend=lambda module, _: captured.append(module) or module)(x)
    return captured[0]


TRACERS = {
    "make_fx": lambda function, x: make_fx(function)(x),
    "symbolic_trace": lambda function, x: fx.symbolic_trace(function),
}
each_tracer = pytest.mark.parametrize("trace", TRACERS.values(), ids=TRACERS)


def run(module, x):
    torch.manual_seed(0)
    x = x.clone()
    outputs = torch.utils._pytree.tree_leaves(module(x))
    return outputs, x, sharing(outputs, [x])


def merged(module, x, **options):
    """How many nodes CSE removes, with all else checked."""
    code = module.code
    result = CSEPass(**options)(module)
    removed = len(module.graph.nodes) - len(result.graph_module.graph.nodes)
    assert result.modified == (removed > 0) and module.code == code
    assert not CSEPass(**options)(result.graph_module).modified
    torch.testing.assert_close(run(result.graph_module, x), run(module, x), rtol=0, atol=0)
    return removed


@each_tracer
@cases("""
    1, x.cos() + x.cos()
    2, torch.cos(x).sin() * torch.cos(x).sin()
    1, x * x + x * x
    1, F.gelu(x) + F.gelu(x)
    1, F.relu(x) + F.relu(x)
    1, x.sum(dim=[0, 1]) + x.sum(dim=[0, 1]) + x.sum(dim=1)
    1, torch.cat((x, x)) + torch.cat((x, x))
    1, torch.ones_like(x) + torch.ones_like(x)
    1, x[:1].sin() + x[:1].cos()
    1, (x.cos(), x.cos() + 1)
    0, (x.cos(), x.cos())
    0, (x.cos().t(), x.cos())
    0, 1 / (x * 0.0) - 1 / (x * -0.0)
    0, x.sum(dtype=torch.float64) + x.sum(dtype=torch.float32)
    0, torch.rand_like(x) - torch.rand_like(x)
    0, F.dropout(x, 0.5) - F.dropout(x, 0.5)
    0, x.cos() + x.add_(1) + x.cos()
    0, x.cos() + F.relu(x, inplace=True) + x.cos()
    0, x.cos() + x[0].zero_() + x.cos()
    0, x.cos() + x.t_() + x.cos()
    0, x.cos() + x.cos().mul_(2)
    0, x.cos() + torch.neg(x.sin(), out=x) + x.cos()
    0, x.cos() + torch.einsum("ij->ji", x).zero_() + x.cos()
    1, x.cos() + x.clone().add_(x) + x.cos()
    1, (x.cos() + x.cos()) * x.zero_()
""")
def test_merges_exactly_what_is_safe(trace, line):
    count, expression = line.split(", ", 1)
    x = sample(3, 3)
    assert merged(trace(function_of(expression, "x"), x.clone()), x) == int(count)


def test_whole_numbers_are_not_floats():
    x = sample(3, dtype=torch.int32)
    assert merged(make_fx(lambda x: (x + 1) * (x + 1.0) * (x + True))(x), x) == 0


def test_merges_several_results_and_defaults():
    def function(x):
        return x.max(0)[0] * x.max(0)[1] + x.sum(1) + x.sum(1, keepdim=False)

    x = sample(3, 3)
    assert merged(make_fx(function)(x), x) == 4


def test_banned_operators_stay():
    x = sample(3)
    module = make_fx(lambda x: (x + 1) * (x + 1))(x)
    assert merged(module, x, banned_ops=[aten.add]) == 0
    assert merged(module, x, banned_ops=get_CSE_banned_ops()) == 1
    assert get_CSE_banned_ops() == cse_pass.get_CSE_banned_ops()


def test_running_statistics_are_updated_twice():
    def function(x):
        mean, variance = x[0].clone(), x[1].exp()
        first, second = (
            torch.batch_norm(x, None, None, mean, variance, True, 0.1, 1e-5, False)
            for _ in range(2)
        )
        return first + second + mean

    x = sample(3, 3)
    for trace in TRACERS.values():
        module = trace(function, x)
        merged(module, x)
        graph = CSEPass()(module).graph_module.graph
        assert sum("batch_norm" in str(node.target) for node in graph.nodes) == 2


def test_nothing_merges_across_autocast():
    def function(x):
        y = x.sin()
        full = y @ y + y.cos() * y.cos()
        with torch.autocast("cpu"):
            half = y @ y
        return full - half

    x = sample(3, 3)
    assert merged(by_dynamo(function, x), x) == 1


def scramble(x, *, options):
    return x.mul_(options["factor"])


fx.wrap("scramble")


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3)
        self.register_buffer("scale", sample(3))

    def forward(self, x: torch.Tensor, shift=2):
        y = self.layer(x)[..., : x.size(0)].to(torch.complex64).mul(1j).imag * self.scale
        y = scramble(y.clone(), options={"factor": 2}) + scramble(x, options={"factor": shift})
        return {"pair": Pair(y, x.cos() + x.cos()), "list": [y.sum()]}


def test_unknown_calls_and_metadata_survive_the_round_trip():
    module = fx.symbolic_trace(Mixed())
    for node in module.graph.nodes:
        node.meta["mark"] = node.name
    converted = FxGraph(module)
    assert str(fuseline.parse(str(converted.graph))).count("fx::call") > 5
    exported = converted.export()
    assert exported.code == module.code and exported.layer is module.layer
    assert [node.meta for node in exported.graph.nodes] == [n.meta for n in module.graph.nodes]
    assert merged(module, sample(3, 3)) == 1


def test_aten_calls_survive_the_round_trip():
    def function(inputs):
        x = inputs["x"].to(torch.float64).clone(memory_format=torch.contiguous_format)
        return {"y": torch.full((3,), 2, dtype=torch.int8) * x.split(1)[0] + x.max(0).values}

    module = make_fx(function)({"x": sample(3, 3)})
    assert FxGraph(module).export().code == module.code


def test_what_other_passes_make_is_exported():
    def function(x):
        return torch.cat([x, x]).tanh() * (torch.arange(3) + 1)

    x = sample(3, 3)
    converted = FxGraph(make_fx(function)(x))
    assert fuseline.passes.optimize(converted.graph)
    exported = converted.export()
    assert "arange" not in exported.code and exported.code.index("tanh") < exported.code.index(
        "cat"
    )
    torch.testing.assert_close(exported(x), function(x))

    converted.graph.insert("my::unknown", [])
    with pytest.raises(fuseline.Unsupported, match="my::unknown"):
        converted.export()


def on_two_devices(x):
    here, there, again = (torch.ones(3, device=device) for device in (x.device, "cpu", x.device))
    return x.cos() * here + x.cos() * again + x.clone().add_(1), there + 1


def test_fake_cuda_tensors():
    with FakeTensorMode():
        module = make_fx(on_two_devices)(torch.empty(3, device="cuda"))
    graph = CSEPass()(module).graph_module.graph
    ones = graph.find_nodes(op="call_function", target=aten.ones.default)
    assert [node.meta["val"].device.type for node in ones] == ["cuda", "cpu"]
    assert len(graph.find_nodes(op="call_function", target=aten.cos.default)) == 1


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_tensors():
    x = sample(3).cuda()
    assert merged(make_fx(on_two_devices)(x), x) == 3
