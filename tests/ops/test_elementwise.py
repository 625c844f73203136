"""Element-wise operators against eager PyTorch: a line each, on every dtype that eager takes."""

import itertools

import pytest
import torch

import fuseline
from support import DTYPES, INF, NAN, assert_same, cases, check, function_of, sample

SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, 2.5, INF, -INF, NAN]


def operands(dtype):
    """Every pair of special values, or for integers of extremes, and then random ones."""
    special = SPECIAL if dtype.is_floating_point else [1, 1]
    if not dtype.is_floating_point and dtype != torch.bool:
        special = [0, 1, 3, torch.iinfo(dtype).max, torch.iinfo(dtype).min + 1]
    pairs = torch.tensor(list(itertools.product(special, special)), dtype=dtype)
    return [torch.cat([column, sample(37, dtype=dtype)]) for column in pairs.unbind(1)]


def check_on_each_dtype(line):
    """All dtypes go through one capture, which is the slow part."""
    body = function_of(line, "ab")
    pairs = []
    for dtype in DTYPES:
        try:
            body(*operands(dtype))
        except (RuntimeError, NotImplementedError, TypeError):
            continue
        pairs.append(operands(dtype))
    assert pairs
    check(
        lambda *all: [body(*pair) for pair in zip(all[::2], all[1::2], strict=True)],
        *itertools.chain(*pairs),
    )


@cases("""
    a + b, a + 3, a + 0.3, a + True, torch.add(a, b, alpha=2)
    a - b, a - 2.5, 1 - a, torch.sub(a, b, alpha=3)
    a * b, a * 0, a * 0.1234, a * 300
    a / b, a / 3, 2 / a, a.reciprocal()
    a // 3, a // -2, a % 3, a % -2, a.fmod(3), torch.div(a, 3, rounding_mode="trunc")
    a // (b + (b == 0)), a % (b + (b == 0)), a.fmod(b + (b == 0))
    torch.div(a * 37, b + (b == 0), rounding_mode="trunc")
    torch.div(a, 7, rounding_mode="floor"), torch.div(a, b, rounding_mode=None)
    a**0, a**1, a**2, a**3, a**6, a**9, a.square()
    a**-1.0, a**-2.0, a**-5.0, a**1.7
    a.abs() ** 0.5, a.abs() ** -0.5
    a**b, 2**a
    -a, a.abs(), a.sign()
    a.copysign(b), a.signbit()
    a.floor(), a.ceil(), a.trunc(), a.round()
    a.frac(), a.round(decimals=1)
    a.clamp(-9, 9).lerp(b.clamp(-9, 9), 0.3), a.lerp(a, 0.9)
    a.addcmul(a, b, value=2)
    a.addcdiv(a, b, value=0.5)
    a & b, a | b, a ^ b, ~a, a & 5
    a << 2, a >> 1, a << b, a >> b
    a.sqrt(), a.rsqrt()
    a.exp(), a.exp2(), a.expm1()
    a.log(), a.log2(), a.log10(), a.log1p()
    a.erf(), a.erfc()
    a.sin(), a.cos(), a.tan(), a.deg2rad(), a.rad2deg()
    a.asin(), a.acos(), a.atan(), a.atan2(b)
    a.sinh(), a.cosh(), a.tanh(), a.asinh(), a.acosh(), a.atanh()
    a.hypot(b), a.logaddexp(b)
    a.logit(), a.logit(0.25), a.xlogy(b)
    a.relu(), F.relu6(a), F.hardtanh(a, 0, 2), F.threshold(a, 1, 5)
    a.sigmoid()
    F.silu(a), F.mish(a), F.logsigmoid(a), F.softplus(a), F.softplus(a, 2, 3)
    F.gelu(a.clamp(-99, 99)), F.gelu(a.clamp(-99, 99), approximate="tanh")
    F.elu(a), F.elu(a, 0.3), F.selu(a), F.celu(a, 2.0), F.leaky_relu(a, 0.2)
    F.hardsigmoid(a), F.hardswish(a), F.hardshrink(a), F.softshrink(a.nan_to_num())
    a == b, a != b, a < b, a <= b, a > b, a >= b, a > 0.5, a == 1
    a.logical_and(b), a.logical_or(b), a.logical_xor(b), a.logical_not()
    a.isnan(), a.isinf(), a.isfinite(), a.isposinf(), a.isneginf()
    a.maximum(b), a.minimum(b), a.fmax(b), a.fmin(b)
    a.clamp(0, 2), a.clamp(min=0.5), a.clamp_max(1), a.clamp(b, b + 1), a.clamp(3, 1)
    torch.where(a > b, a, b), torch.where(a > b, a, 0.5), torch.where(a > b, 1, 2)
    a.masked_fill(a > b, 1), a.masked_fill(a > b, b[-1])
    a.nan_to_num(), a.nan_to_num(1.0, 2.0, -3.0)
    a.bool(), a.half(), a.bfloat16(), a.float(), a.double()
    [a.nan_to_num(0, 7, 7).abs().to(d) for d in (torch.uint8, torch.int8, torch.int32, torch.int64)]
""")
def test_matches_eager(line):
    check_on_each_dtype(line)


@pytest.mark.parametrize("left", DTYPES)
def test_promotion(left):
    def body(a, scalar, *others):
        return [(a * b, a + b[0], scalar + b, scalar * b[0], torch.cat([a, b])) for b in others]

    check(body, sample(5, dtype=left), sample(dtype=left), *(sample(5, dtype=d) for d in DTYPES))


@pytest.mark.parametrize(
    "a, b",
    [
        (sample(3, 1, 5), sample(4, 1)),
        (sample(), sample()),
        (sample(0, 3), sample(3)),
        (sample(5, 3).t(), sample(3, 5)),
        (sample(3, 5), sample(5, 3).t()),
        (sample(5), sample(5, 3).t()),
        (sample(6, 10)[::2, 1::2], sample(1, 5).expand(3, 5)),
        (sample(2, 4, 5, 3).permute(0, 3, 1, 2), sample(3, 1, 1)),
        (sample(4, 3, 2).permute(2, 1, 0), sample(3, 2, 4).transpose(0, 1)),
    ],
)
def test_broadcasting_and_strides(a, b):
    check(lambda a, b: (a + b, b * a, a.exp(), a.double(), a.clone(), a < b), a, b)


def test_signs_of_zero():
    def body(x):
        return x * 0.0, x * -0.0, x.relu(), x.tanh(), x.sin(), x.expm1(), x.log1p(), x.erf(), -x

    x = torch.tensor([0.0, -0.0] * 20)
    for got, want in zip(fuseline.compile(body)(x), body(x), strict=True):
        assert torch.equal(got.signbit(), want.signbit())


def test_each_result_is_rounded_to_its_dtype():
    def body(x, y, z):
        return x.half().square().float(), (z + z).short(), x * y + x, (x.bfloat16() + 1) - 1

    x, y, z = sample(500) * 200, sample(500), torch.arange(256).byte()
    torch.testing.assert_close(fuseline.compile(body)(x, y, z), body(x, y, z), rtol=0, atol=0)


def test_every_16_bit_float_converts_exactly():
    def body(half, brain, wide):
        return half.float(), brain.float(), wide.half(), wide.bfloat16()

    bits = torch.arange(-(2**15), 2**15).short()
    wide = torch.randint(-(2**31), 2**31, (2**16,)).int().view(torch.float32)
    inputs = bits.view(torch.float16), bits.view(torch.bfloat16), wide
    graph = fuseline.capture(body, inputs)
    for got in fuseline.compile(graph)(*inputs), fuseline.interpret(graph, *inputs):
        torch.testing.assert_close(got, body(*inputs), rtol=0, atol=0, equal_nan=True)


def test_lowest_integer_over_minus_one_wraps():
    lowest = torch.full((20,), -(2**63))
    got = fuseline.compile(lambda a, b: (a // b, a % b))(lowest, torch.full((20,), -1))
    assert_same(got, (lowest, torch.zeros_like(lowest)))
