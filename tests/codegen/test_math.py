"""The error of each math function in units in the last place, over its whole domain."""

import mpmath
import numpy as np
import pytest
import torch

import fuseline

# The function's reference, the range that matters most, and the bound that the docs state.
UNARY = {
    "exp": (np.exp, (-104, 89), 1.5),
    "exp2": (np.exp2, (-150, 128), 2),
    "expm1": (np.expm1, (-3, 3), 2.5),
    "log": (np.log, (0, 4), 1.5),
    "log2": (np.log2, (0, 4), 1),
    "log10": (np.log10, (0, 4), 1),
    "log1p": (np.log1p, (-1, 3), 2),
    "sqrt": (np.sqrt, (0, 4), 0.501),
    "rsqrt": (lambda x: 1 / np.sqrt(x), (0, 4), 1.5),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), (-20, 20), 3),
    "tanh": (np.tanh, (-3, 3), 3),
    "sinh": (np.sinh, (-25, 25), 3),
    "cosh": (np.cosh, (-25, 25), 3),
    "asinh": (np.arcsinh, (-3, 3), 3),
    "acosh": (np.arccosh, (1, 4), 3),
    "atanh": (np.arctanh, (-1, 1), 3),
    "sin": (np.sin, (-40, 40), 2),
    "cos": (np.cos, (-40, 40), 2),
    "tan": (np.tan, (-40, 40), 4),
    "asin": (np.arcsin, (-1, 1), 4),
    "acos": (np.arccos, (-1, 1), 4),
    "atan": (np.arctan, (-4, 4), 3),
}
PRECISIONS = [(np.float32, np.float64), (np.float64, np.longdouble)]
COUNT = 200_000

pytestmark = [
    pytest.mark.usefixtures("each_isa"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
    pytest.mark.parametrize("dtype, wider", PRECISIONS),
]


def sweep(dtype, low, high, count=COUNT):
    """Any bits at all, the main range evenly, the ends of exp's range, and special values."""
    random = np.random.default_rng(0)
    info = np.finfo(dtype)
    reach = np.log(info.max) * 1.06
    special = [0, 1, 2, 0.5, 1000, np.inf, np.nan, info.max, info.tiny, info.smallest_subnormal]
    parts = [
        np.frombuffer(random.bytes(count * info.bits // 8), dtype),
        random.uniform(low, high, count),
        random.uniform(-reach, reach, count // 4),
        np.arange(count // 4) * (np.pi / 2),
        np.concatenate([special, np.negative(special)]),
    ]
    return np.concatenate([part.astype(dtype) for part in parts])


def worst_error(got, want):
    rounded = want.astype(got.dtype)
    np.testing.assert_array_equal(np.isnan(got), np.isnan(want))
    np.testing.assert_array_equal(got[np.isinf(rounded)], rounded[np.isinf(rounded)])
    exact_zero = want == 0
    np.testing.assert_array_equal(np.signbit(got[exact_zero]), np.signbit(want[exact_zero]))
    finite = np.isfinite(rounded)
    unit = np.spacing(np.minimum(np.abs(rounded[finite]), np.finfo(got.dtype).max * 0.75))
    return float(np.max(np.abs(got[finite] - want[finite]) / unit))


@pytest.mark.parametrize("name", UNARY)
def test_unary(name, dtype, wider):
    reference, span, bound = UNARY[name]
    x = sweep(dtype, *span)
    if name == "sigmoid":  # Like eager, it gives 0 where exp(-x) overflows.
        x = x[~(x < -np.log(np.finfo(dtype).max))]
    assert (
        worst_error(fuseline.compile(getattr(torch, name))(x), reference(x.astype(wider))) <= bound
    )


@pytest.mark.parametrize("name, bound", [("erf", 4), ("erfc", 4)])
def test_error_functions(name, bound, dtype, wider):
    if dtype == np.float32:
        x = sweep(dtype, -4, 4)
        want = getattr(torch, name)(torch.from_numpy(x).double()).numpy()
    else:
        x = np.concatenate([np.linspace(-6.5, 6.5, 3001), np.geomspace(1e-310, 20, 500)])
        with mpmath.workdps(25):
            want = np.array([wider(str(getattr(mpmath, name)(value))) for value in x.tolist()])
    assert worst_error(fuseline.compile(getattr(torch, name))(x), want) <= bound


@pytest.mark.parametrize(
    "name, reference, bound",
    [("pow", np.power, 2), ("atan2", np.arctan2, 3), ("hypot", np.hypot, 3)],
)
def test_binary(name, reference, bound, dtype, wider):
    random = np.random.default_rng(1)
    x = sweep(dtype, 0, 4)
    special = np.concatenate([x[-20:], np.array([3, -3, 2.5], dtype)])
    # Exponents that take each base across the whole range of results.
    y = (
        random.uniform(-1.05, 1.05, x.size) * np.log(np.finfo(dtype).max) / np.log(np.abs(x))
    ).astype(dtype)
    a = np.concatenate([x, x, x, np.repeat(special, special.size)])
    b = np.concatenate([y, np.round(y), random.permutation(x), np.tile(special, special.size)])
    a, b = (np.where(np.isnan(v), dtype(np.nan), v) for v in (a, b))  # No signalling NaNs.
    want = reference(a.astype(wider), b.astype(wider))
    assert worst_error(fuseline.compile(getattr(torch, name))(a, b), want) <= bound


@pytest.mark.parametrize("exponent", [-7, -2, -1, 2, 3, 4, 5, 6, 7, 33])
def test_whole_powers(exponent, dtype, wider):
    x = np.random.default_rng(0).uniform(-4, 4, COUNT).astype(dtype)
    assert worst_error(fuseline.compile(lambda x: x**exponent)(x), x.astype(wider) ** exponent) <= 4


def test_logarithms_of_exact_powers_are_whole(dtype, wider):
    whole = np.arange(11, dtype=dtype)
    got = fuseline.compile(lambda a, b: (a.log2(), b.log10()))(
        2**whole, (10 ** whole.astype(wider)).astype(dtype)
    )
    np.testing.assert_array_equal(got, (whole, whole))
