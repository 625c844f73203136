"""Sorting, selecting and searching, with eager's choice among equal elements."""

import pytest
import torch

import fuseline
from lines import check_failure, check_line
from support import assert_same, cases, check, kernels_of, sample


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8, torch.int64])
@cases("""
    x.sort(), t.sort(0, True), x.argsort(1), c.msort(), s.sort(), e.sort(), e.sort(0), x.mode(1)
    x.topk(2), t.topk(3, 1, False), x.topk(4, sorted=False), s.topk(1), m.topk(0), x.kthvalue(3)
    x.median(), t.median(1), x.nanmedian(0, True), s.median(0), t.kthvalue(2, 0, True), s.mode()
    torch.searchsorted(x.sort()[0], t), torch.bucketize(t, v, right=True), torch.isin(x, v)
    torch.searchsorted(v, m, sorter=v.argsort(), side="right"), torch.isin(m, x, invert=True)
    x.cummax(1), t.cummin(-1), s.cummax(0), e.cummin(0), (x > 1).nonzero_static(size=70)
""")
def test_with_ties(line, dtype):
    check_line(line, dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@cases("""
    x.quantile(0.3), t.quantile(v.sigmoid(), 1, True), x.quantile(0.5, 0, interpolation="nearest")
    x.logcumsumexp(1), t.logcumsumexp(2), x.histc(7), x.histc(5, -1, 1), s.histc(3), e.median()
""")
def test_on_floats(line, dtype):
    check_line(line, dtype)


@cases("""
    n.sort(), n.sort(0, True), n.topk(3), n.topk(2, largest=False), n.kthvalue(3), n.median(1)
    n.nanmedian(1), n.nanmedian(), n.median(), n.nanquantile(0.5, 1), n[:1].quantile(0.2, 1)
    n.cummax(1), n.cummin(0), n.logcumsumexp(1), torch.bucketize(n, v.sort()[0]), (x * 0).sort()
    torch.isin(n, n.repeat(9, 1)), torch.isin(2, n), (x > 0).sort(), torch.searchsorted(e[:, 0], v)
""")
def test_nan_infinities_and_zeros(line):
    check_line(line)


@pytest.mark.parametrize("length", [17, 33, 200, 5000, 40_000])
def test_long_rows_with_ties(length):
    def rank(x, wide):
        tops = [x.topk(k, sorted=k != 9) for k in (1, 3, 9, length // 2, length)]
        sorts = x.sort(stable=True, descending=True), wide.sort(), x.sort(1, True)
        return sorts, tops, x.kthvalue(length // 3), x.mode()

    check(rank, sample(2, length).mul(4).round(), torch.randint(-(2**62), 2**62, (length,)))


@pytest.mark.parametrize("length", [32_767, 32_768])
def test_long_vectors_with_few_ties(length):
    x = torch.randint(2**22, (length,))
    check(lambda x: (x.sort(), x.argsort(descending=True), x.float().argsort()), x)


def test_keys_that_defeat_the_pivots():
    ramp = torch.arange(2.0**15)
    x = torch.stack([ramp, -ramp, ramp.minimum(2**15 - ramp), ramp % 2, ramp * 0])
    check(lambda x: (x.topk(2**14).values, x.kthvalue(2**14).values), x)


def test_one_plan_serves_all_lengths():
    graph = fuseline.parse("""graph(%x : Float(rows, length)):
        %k : int = prim::Constant[value=2]()
        %top, %where = aten::topk(%x, %k)
        %sorted, %order = aten::sort(%x)
        return (%top, %where, %sorted, %order)""")
    program = fuseline.compile(graph)
    for x in (sample(3, 5), sample(2, 300), sample(7, 40)):
        assert_same(program(x), (*x.topk(2), *x.sort()))
    assert program.stats.compilations == 1


def test_keys_are_computed_with_what_comes_before():
    kernels = kernels_of(lambda x: (x / 0.7).topk(5).indices, sample(4, 1000))
    assert kernels == ["element-wise", "sort", "element-wise"]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_histogram_of_16_bit_floats_has_eagers_edges(dtype):
    x = sample(200, dtype=dtype)
    assert torch.equal(fuseline.compile(lambda x: x.histc(100, -2, 2))(x), x.histc(100, -2, 2))


def test_bad_data_fails():
    check_failure("x.quantile(v * 0 + 2)", "q must be between 0 and 1")
    check_failure("n.histc()", "not finite")


def test_unique_sorts_only_once():
    program = fuseline.compile(lambda x: x.unique(return_inverse=True))
    x = torch.randint(40, (6, 50))
    assert_same(program(x), x.unique(return_inverse=True))
    assert [kernel.schedule for kernel in program.profile(x).kernels].count("sort") == 1
