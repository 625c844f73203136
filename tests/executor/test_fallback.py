"""Operators that Fuseline lacks."""

import warnings

import numpy as np
import pytest
import torch
from torch import nn

import fuseline
from exporting import Function
from support import assert_same, function_of, sample

LIBRARY = torch.library.Library("fallback_tests", "DEF")
LIBRARY.define("composite(Tensor x) -> Tensor")
LIBRARY.impl("composite", lambda x: x.sin() * 2, "CompositeImplicitAutograd")
LIBRARY.define("scaled(Tensor x, Tensor factor) -> Tensor")
LIBRARY.impl("scaled", torch.mul, "CompositeExplicitAutograd")
LIBRARY.define("increment(Tensor(a!) x) -> ()")
LIBRARY.impl("increment", lambda x: (x.add_(1), None)[1], "CompositeExplicitAutograd")
CUSTOM = torch.ops.fallback_tests


def test_decompositions_come_first():
    def body(x):
        return CUSTOM.composite(x) + 1

    x = sample(4, 5)
    assert "fallback_tests.composite" in str(
        torch.export.export(Function(lambda _, x: body(x)), (x,))
    )
    program = fuseline.compile(body, strict=True)
    assert_same(program(x), body(x))
    assert "aten::sin" in str(program.graph) and program.stats.kernels == 1


@pytest.mark.parametrize(
    "line, fallbacks",
    [
        ("torch.linalg.pinv(x * 2).tanh() + x[:, 0], x[1]", ["aten::linalg_pinv"]),
        (
            "torch.linalg.pinv(x).sum() + x[x > 0].exp().sum() + x.nonzero().shape[0]",
            ["aten::linalg_pinv"],
        ),
        ("torch.fft.rfft(x.tanh()).acos().abs() + 1", ["aten::acos"]),
        ("torch.linalg.pinv(x.mul_(2)), x.add_(1)", ["aten::linalg_pinv"]),
    ],
)
def test_the_rest_runs_in_pytorch_with_one_warning(line, fallbacks):
    body = function_of(line, "x")
    program = fuseline.compile(body)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for rows in (4, 4, 6):
            ours = sample(rows, 5)
            theirs = ours.clone()
            assert_same((program(ours), ours), (body(theirs), theirs))
    assert sum("runs these in PyTorch" in str(warning.message) for warning in caught) == 1
    assert program.fallbacks == fallbacks and program.stats.kernels > 0
    assert set(fallbacks) <= {node.kind for node in program.graph.nodes}
    with pytest.raises(fuseline.Unsupported):
        fuseline.compile(body, strict=True)(sample(4, 5))


@pytest.mark.filterwarnings("ignore:Fuseline runs these")
def test_a_module_keeps_its_snapshot_and_takes_numpy():
    scaling = Function(lambda module, x: CUSTOM.scaled(x, module.factor), factor=sample(6))
    module = nn.Sequential(nn.Conv1d(2, 3, 2), scaling, nn.ReLU(inplace=True), nn.Linear(6, 4))
    x = sample(1, 2, 7)
    want, program = module.requires_grad_(False)(x), fuseline.compile(module)
    module[0].weight.zero_()
    scaling.factor.zero_()
    assert_same(program(x), want)
    assert program.fallbacks == ["fallback_tests::scaled"]
    np.testing.assert_allclose(program(x.numpy()), want.numpy(), rtol=1e-5, atol=1e-6)


def test_an_unknown_operator_brings_its_schema():
    def body(x):
        twice = CUSTOM.scaled(x, x) + CUSTOM.scaled(x, x)
        CUSTOM.increment(x)
        return twice + CUSTOM.scaled(x, x)

    graph = fuseline.parse(str(fuseline.capture(body, sample(5))))
    assert fuseline.passes.cse(graph)
    fuseline.passes.dce(graph)
    kinds = [node.kind.removeprefix("fallback_tests::") for node in graph.nodes]
    assert [kind for kind in kinds if "::" not in kind] == ["scaled", "increment", "scaled"]


@pytest.mark.filterwarnings("ignore:Fuseline runs")
def test_an_opaque_view_keeps_its_argument_alive():
    program, x = fuseline.compile(torch.view_as_complex), sample(50, 2)
    results = [program(x.clone()) for _ in range(3)]
    litter = [torch.zeros_like(x) for _ in range(9)]
    assert litter and all(torch.equal(each, torch.view_as_complex(x)) for each in results)
