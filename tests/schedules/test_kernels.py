"""Generated code against the interpreter, at sizes around the vector widths and the tiles."""

import pytest
import torch
import torch.nn.functional as F

import fuseline
from fuzz.memory import fenced
from support import assert_same, cases, check, check_compiled, function_of, sample

pytestmark = pytest.mark.usefixtures("each_isa")

WIDTHS = [1, 2, 3, 5, 7, 8, 9, 15, 16, 17, 31, 33, 63, 64, 65, 100, 2049]


def shapeless(function, *inputs):
    """The function's graph for tensors of any dtype and sizes."""
    graph = fuseline.capture(function, inputs)
    for value in graph.inputs:
        value.type = "Tensor"
    return graph


def check_fenced(graph, *inputs):
    program = check_compiled(graph, *fenced(inputs, True))
    assert_same(program(*fenced(inputs, False)), program(*inputs))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int8])
@cases("""
    (a + b[0]) * a, a > b
    a.sum(1), a.amax(1), a.argmin(1)
    a.t().contiguous().sum(0), a.sum(0), b.amin(0)
    torch.cat([a, b], 1) * 2
    a.t() + b.t().contiguous()
    a.flip(1) + b, a[:, ::2] + b[:, ::2], a[:, ::3] * 2, b[:, ::5] * 2
    a.gather(1, b.argmax(1, keepdim=True).expand_as(a)), a.long() // (b.long().abs() + 1)
""")
def test_tails(line, dtype):
    graph = shapeless(function_of(line, "ab"), sample(6, 40), sample(6, 40))
    for width in WIDTHS[:: 1 if dtype == torch.float32 else 3]:
        check_fenced(graph, sample(6, width, dtype=dtype), sample(6, width, dtype=dtype))


@pytest.mark.parametrize("dim", [0, 1])
def test_softmax_tails(dim):
    graph = shapeless(lambda x: (x * 2).softmax(dim) + 1, sample(6, 40))
    for width in WIDTHS:
        check_fenced(graph, sample(19, width))


@pytest.mark.parametrize("rows, columns", [(17, 33), (16, 16), (5, 1100), (40, 7), (33, 300)])
def test_transposed_tiles(rows, columns):
    graph = shapeless(
        lambda a, b, c: torch.where(c.mT, a, b.mT),
        sample(2, 3, 4),
        sample(2, 4, 3),
        sample(2, 4, 3) > 0,
    )
    check_fenced(
        graph, sample(2, rows, columns), sample(2, columns, rows), sample(2, columns, rows) > 0
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int32])
@pytest.mark.parametrize(
    "rows, depth, columns",
    [
        (1, 48, 12),
        (1, 33, 130),
        (2, 1, 2),
        (7, 5, 17),
        (8, 16, 48),
        (13, 400, 65),
        (150, 20, 96),
        (9, 7, 1),
    ],
)
def test_matmul(rows, depth, columns, dtype):
    weight, bias = sample(columns, depth, dtype=dtype), sample(columns, dtype=dtype)
    x = sample(rows, depth, dtype=dtype)
    if dtype.is_floating_point:
        x /= depth**0.5

    def body(x, flipped, right, turned):
        return F.linear(x, weight, bias).relu(), x @ right, x @ turned.t(), flipped.t() @ right

    inputs = x, x.t().contiguous(), weight.t().contiguous(), weight
    check_fenced(fuseline.capture(body, inputs), *inputs)


def test_matmul_with_batches_of_constants_and_strided_operands():
    weights = sample(3, 1, 20, 18)
    check(
        lambda x, y: (x @ weights, x @ y[..., ::2], x[..., ::2] @ y[::2]),
        sample(3, 2, 9, 20),
        sample(20, 70),
    )


@cases("""
    x.sum(), x.mean(), x.amax(), x.argmax(), x.var()
    x.view(-1, 3).sum(0), x.view(3, -1).mean(1), x.view(-1, 33).amin(0), x.view(33, -1)[:, 1:].sum()
    x[:90000].view(3, -1)[:, 1:].sum(), x[:90000].view(-1, 3)[:, :2].expand(2, -1, 2).amax()
    x - x.mean(), x.softmax(0), x.view(3, -1).log_softmax(1), x @ x
""")
def test_long_reductions(line):
    x = sample(99 * 1013) + 3
    check_compiled(fuseline.capture(function_of(line, "x"), x), x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_long_sums_are_no_less_accurate_than_eager(dtype):
    x = torch.full((16, 300_001), 0.1, dtype=dtype)
    exact = x[0, 0].item() * x.shape[1]

    def body(x, turned):
        return x.sum(1)[0], turned.sum(0)[0], x[0].sum()

    inputs = x, x.t().contiguous()
    for ours, theirs in zip(fuseline.compile(body)(*inputs), body(*inputs), strict=True):
        unit = torch.finfo(dtype).eps * exact
        assert abs(ours.item() - exact) <= max(abs(theirs.item() - exact), unit)


def test_results_do_not_depend_on_the_threads():
    weight = sample(300, 500)

    def body(x):
        return x.sum(), x.sum(0), x.softmax(1), F.linear(x, weight).tanh()

    x = sample(333, 500)
    graph = fuseline.capture(body, x)
    one, *others = (fuseline.compile(graph, threads=count)(x) for count in (1, 2, 5))
    for other in others:
        torch.testing.assert_close(other, one, rtol=0, atol=0)


def test_a_size_that_is_compared_with_zero_says_nothing_of_the_sign():
    def body(x):
        kept = torch.where(x.abs() <= 0, 1, x), torch.where(x.abs() > 0, x, 1)
        return [y < 0 for y in kept]

    x = torch.tensor([-2.0, 0.0, 3.0])
    check(body, x)
