"""Python code whose branches, loops and sizes depend on the data."""

import pytest
import torch

import fuseline
from support import assert_same

X = torch.randn(4, 5, generator=torch.Generator().manual_seed(1))
INTEGERS = torch.tensor([3, 1, 1, 0, 3, 3, 7])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.relu().nonzero(),
        lambda x: x[0, 0].relu().nonzero(),
        lambda x: torch.where(x > 0),
        lambda x: torch.nonzero_static(x > 0, size=12, fill_value=-7),
        lambda x: x[x > 0] * 2,
        lambda x: x[x[:, 0] > 0].sum(0),
        lambda x: x[:, x[0] > 0],
        lambda x: x.clone().index_put_((x > 0,), x[x > 0].cumsum(0)),
        lambda x: torch.masked_select(x, x < 0),
        lambda x: x * x.max().item(),
        lambda x: torch.arange((x > 0).sum().item()),
        lambda x: x.repeat_interleave((x[:, 0] > 0) * 2, dim=0),
        lambda x: x.abs().flatten().long().bincount(x.flatten(), minlength=2),
        lambda x: x.round().unique(return_inverse=True, return_counts=True),
        lambda x: (x > 0).unique_consecutive(return_inverse=True, return_counts=True),
        lambda x: (x[:, :1] > 0).unique_consecutive(return_counts=True, dim=0),
        lambda x: (x.view(2, 2, 5) > 9).unique_consecutive(dim=-1),
        lambda x: x.view(2, 2, 5).unique_consecutive(dim=2),
    ],
)
def test_sizes_that_depend_on_the_data_are_native(function):
    program = fuseline.compile(function, strict=True)
    for x in (X, -X, X.abs(), -X.abs()):
        assert_same(program(x), function(x))


def test_bad_counts_are_errors():
    with pytest.raises(fuseline.ExecutionError, match="negative"):
        fuseline.compile(torch.bincount)(-INTEGERS)
    with pytest.raises(fuseline.ExecutionError, match="negative"):
        fuseline.compile(torch.repeat_interleave)(-INTEGERS)
    with pytest.raises(fuseline.ExecutionError, match="output_size"):
        fuseline.compile(lambda x: torch.repeat_interleave(x, output_size=40))(INTEGERS)


def branch(x):
    return torch.cond(x.sum() > 0, lambda x: (x.sin(), x + 1), lambda x: (x.cos(), x * 2), (x,))


def loop(x):
    def step(count, x):
        return count + 1, x / 2

    return torch.while_loop(lambda count, x: x.abs().max() > 0.1, step, (torch.tensor(0), x))


@pytest.mark.parametrize("function", [branch, loop])
def test_cond_and_while_loop_are_one_plan(function):
    function(X)  # The first use in a process makes PyTorch change its own classes.
    program = fuseline.compile(function, strict=True)
    for x in (X, -X, X / 100):
        torch.testing.assert_close(program(x), function(x))
    assert program.stats.compilations == 1
    assert fuseline.complexity(program.graph).ifs_loops == 1


def test_a_branch_with_an_operator_that_fuseline_lacks_runs_in_pytorch():
    def function(x):
        return torch.cond(
            x.sum() > 0, lambda x: torch.linalg.pinv(x).contiguous(), lambda x: x + 1, (x * 2,)
        )

    program = fuseline.compile(function)
    with pytest.warns(UserWarning, match="linalg_pinv"):
        torch.testing.assert_close(program(torch.eye(2)), torch.eye(2) / 2)


def test_a_size_that_python_has_read_is_checked_before_what_relies_on_it():
    def body(x, mask):
        rows = x[mask]
        return (rows * 2).view(int(rows.size(0)) * 4)

    program, x = fuseline.compile(body), torch.randn(3, 4)
    for mask in torch.tensor([[1, 1, 1], [1, 0, 1], [0, 0, 1], [0, 0, 0]]).bool():
        torch.testing.assert_close(program(x, mask), body(x, mask))
