"""Rows that nothing reads are not computed."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import fuseline
from support import assert_same_values, cases, check, function_of, sample


class FirstToken(nn.Module):
    def __init__(self, position):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(32, 4, 256, batch_first=True, norm_first=True)
        self.head, self.position = nn.Linear(32, 300), position

    def forward(self, x):
        return self.head(self.layer(x))[:, self.position].softmax(-1)


def operations(program, x):
    return sum(kernel.operations for kernel in program.profile(x).kernels)


@cases("""
    (x @ w)[:, 0] + 1
    (x @ w).relu()[:, -1, 2:5] + 1
    (x @ w)[1] * 2
    (x @ w)[:, 1::3].exp()
    (x @ w)[::2, :4].sum(1)
    (x @ w).flatten(0, 1)[5::7] + 1
    (x @ w).flatten()[17:40] + 1
    (x @ w).diagonal(dim1=1, dim2=2) + 1
    (x @ w).transpose(0, 1).contiguous()[3] + 1
    (x @ w)[:, 2:3].expand(-1, 5, -1) + 1
    (x @ x.mT)[:, 4] + 1
    (x @ x.mT)[2, :, 4] + 1
    (x @ x.mT).softmax(1)[:, 4] + 1
    (x @ x.mT).softmax(-1)[:, 4] + 1
    F.layer_norm(x @ w, [6])[:, 3] + 1
    (x @ w).cumsum(1)[:, 3] + 1
    (x @ w).add_(1)[:, 3] + 1
    (lambda y: y[:, 0] + y[:, 1])(x @ w)
    (lambda y: y[0, 2] + y[1, 2])(x @ w)
    (lambda y: (y[:, 0] + 1, y))(x @ w)
    (lambda y: (y[:, 0].mul_(2) + 1, y.sum()))(x @ w)
    F.scaled_dot_product_attention(x, x, x, is_causal=True)[:, 5] + 1
""")
def test_a_slice_of_a_result_has_eagers_values(line):
    check(function_of(line, "xw"), sample(3, 9, 8), sample(8, 6) / 3)


@pytest.mark.parametrize("position", [0, -1])
@pytest.mark.parametrize("batch", [1, 3])
def test_a_layer_is_computed_for_the_one_token_that_is_read(position, batch):
    model, x = FirstToken(position).eval().requires_grad_(False), sample(batch, 50, 32)
    program, whole = fuseline.compile(model), fuseline.compile(model, exact=True)
    assert_same_values(program(x), model(x))
    assert operations(program, x) < operations(whole, x) / 5


@pytest.mark.parametrize("position", [0, -1])
def test_one_plan_skips_rows_for_all_sizes(position):
    model, x = FirstToken(position).eval().requires_grad_(False), sample(3, 50, 32)
    sizes = ({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},)
    program = fuseline.compile(model, (x,), dynamic_shapes=sizes)
    for other in x, sample(2, 7, 32), sample(5, 31, 32):
        assert_same_values(program(other), model(other))
    assert program.stats.compilations == 1
    assert operations(program, x) < operations(fuseline.compile(model, exact=True), x) / 5


def test_a_division_by_zero_in_a_row_that_nothing_reads_still_fails():
    program = fuseline.compile(lambda x, y: (x // y)[0] + 1)
    with pytest.raises(Exception, match="division by zero"):
        program(torch.tensor([[4, 5], [6, 7]]), torch.tensor([[1, 2], [3, 0]]))
