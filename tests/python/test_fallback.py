"""Operators that Fuseline lacks."""

import warnings

import numpy as np
import pytest
from torch import nn

import fuseline
from support import assert_same, cases, function_of, sample


@cases("""
    torch.einsum("ij,kj->ik", x, x), F.mse_loss(x, x * 2), x.nansum(1), F.tanhshrink(x)
    torch.kron(x, x), F.cosine_similarity(x, x.flip(0)), x.rot90(), torch.heaviside(x, x)
""")
def test_decompositions_come_first(line):
    body, x = function_of(line, "x"), sample(4, 5)
    program = fuseline.compile(body, strict=True)
    assert_same(program(x), body(x))
    assert program.fallbacks == []


@pytest.mark.parametrize(
    "line, fallbacks",
    [
        ("torch.linalg.qr(x * 2).R.tanh() + x[0], x[1]", ["aten::linalg_qr"]),
        (
            "torch.linalg.qr(x).R.sum() + x[x > 0].exp().sum() + x.nonzero().shape[0]",
            ["aten::linalg_qr"],
        ),
        ("torch.fft.rfft(x.tanh()).abs() + 1", ["aten::abs", "aten::fft_rfft"]),
        ("torch.linalg.qr(x.mul_(2)).R, x.add_(1)", ["aten::linalg_qr"]),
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
    module = nn.Sequential(
        nn.Conv1d(2, 3, 2), nn.ReLU(inplace=True), nn.Linear(6, 4)
    ).requires_grad_(False)
    x = sample(1, 2, 7)
    want, program = module(x), fuseline.compile(module)
    module[0].weight.zero_()
    assert_same(program(x), want)
    np.testing.assert_allclose(program(x.numpy()), want.numpy(), rtol=1e-5, atol=1e-6)


def test_an_unknown_operator_brings_its_schema():
    graph = fuseline.capture(lambda x: x.sort().values + x.sort().values, sample(5))
    assert fuseline.passes.cse(graph)
    assert [node.kind for node in fuseline.parse(str(graph)).nodes].count("aten::sort") == 1
