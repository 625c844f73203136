"""Writes and reductions by indices and masks."""

import pytest
import torch

from lines import check_failure, check_line
from support import cases


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
@cases("""
    [t.scatter_reduce(1, j, x, how) for how in ("sum", "prod", "mean", "amax", "amin")]
    [x.scatter_reduce(2, j, t, how, include_self=False) for how in ("prod", "mean", "amax")]
    x.scatter(1, j, t, reduce="add"), x.scatter(0, j, 2, reduce="multiply"), t.put(i[:3], v[:3])
    [t.index_reduce(0, i, x, how, include_self=how < "b") for how in ("prod", "mean", "amin")]
    x.masked_scatter(t > 0, x), t.masked_scatter(x[..., :1] > 0, t), v.masked_scatter(m > 0, x)
    (x + 1).masked_scatter_(m > 0, t), x.put(-i, v[:4], True), s.masked_scatter(s != s, e)
""")
def test_scatters(line, dtype):
    check_line(line, dtype)


def test_extremes_keep_nan():
    check_line('n.scatter_reduce(1, j[0, :3], n, "amax"), n.index_reduce(1, i, n, "amin")')


def test_a_selection_may_be_larger_than_the_input_that_it_broadcasts():
    check_line("v.masked_select(m > -9)")


def test_bad_data_fails():
    check_failure("x.masked_scatter(x == x, m)", "more elements than the source has")
    check_failure('x.scatter_reduce(0, j + 4, x, "amax")', "out of range")
