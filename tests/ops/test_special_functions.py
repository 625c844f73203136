"""The special functions: their errors in units in the last place, and eager's special values."""

import mpmath as mp
import numpy as np
import pytest
import torch

import fuseline
from lines import check_line
from support import INF, NAN, cases, check, function_of


def ndtri(share):
    tail = min(share, 1 - share)
    size = mp.findroot(lambda z: mp.log(mp.ncdf(-z) / tail), mp.sqrt(-2 * mp.log(tail)))
    return size if share > 0.5 else -size


def log_ndtr(x):
    return mp.log(mp.ncdf(x)) if x < 0 else mp.log1p(-mp.ncdf(-x))


# The reference, the range that matters most, the ends of the sizes tried, and the docs' bound.
FUNCTIONS = {
    "erfcx(x)": (lambda x: mp.erfc(x) * mp.exp(x * x), (-9, 9), (1e-20, 1e9), 4),
    "erfinv(x)": (mp.erfinv, (-1, 1), (1e-30, 0.99), 4),
    "ndtr(x)": (mp.ncdf, (-37, 9), (1e-20, 9), 4),
    "log_ndtr(x)": (log_ndtr, (-40, 12), (1e-20, 37), 6),
    "ndtri(x)": (ndtri, (0, 1), (1e-300, 0.4), 6),
    "i0(x)": (lambda x: mp.besseli(0, x), (-12, 12), (1e-20, 700), 4),
    "i1(x)": (lambda x: mp.besseli(1, x), (-12, 12), (1e-20, 700), 4),
    "i0e(x)": (lambda x: mp.besseli(0, x) / mp.exp(abs(x)), (-12, 12), (1e-20, 1e9), 4),
    "i1e(x)": (lambda x: mp.besseli(1, x) / mp.exp(abs(x)), (-12, 12), (1e-20, 1e9), 4),
    "sinc(x)": (mp.sincpi, (-9, 9), (1e-20, 1e6), 4),
    "entr(x)": (lambda x: -x * mp.log(x), (0, 3), (1e-30, 1e30), 4),
    "xlogy(x, x + x)": (lambda x: x * mp.log(2 * x), (0, 3), (1e-30, 1e30), 4),
    "xlog1py(x, x)": (lambda x: x * mp.log1p(x), (-1, 3), (1e-15, 1e30), 4),
    "gammaln(x)": (lambda x: mp.loggamma(x).real, (-6, 9), (1e-30, 1e30), 4),
    "digamma(x)": (mp.digamma, (0, 4), (1e-30, 1e30), 4),
    "polygamma(1, x)": (lambda x: mp.psi(1, x), (0, 12), (1e-9, 1e9), 4),
    "polygamma(4, x)": (lambda x: mp.psi(4, x), (0, 12), (1e-6, 1e6), 6),
    "zeta(2.5, x)": (lambda x: mp.zeta(2.5, x), (0, 12), (1e-9, 1e4), 4),
}
COUNT = 50


@pytest.mark.parametrize("call", FUNCTIONS)
def test_error_bounds(call):
    reference, span, ends, bound = FUNCTIONS[call]
    program = fuseline.compile(function_of("torch.special." + call, "x"), strict=True)
    random = np.random.default_rng(0)

    def arguments(count):
        return np.concatenate([random.uniform(*span, 2 * count), np.geomspace(*ends, count)])

    x = arguments(COUNT)
    with mp.workdps(40):
        pairs = [(got, reference(mp.mpf(at))) for got, at in zip(program(x), x, strict=True)]
        assert max(abs(got - want) / np.spacing(abs(float(want))) for got, want in pairs) <= bound

    # Those results in turn judge float32, on many more arguments.
    narrow = arguments(30_000).astype(np.float32)
    want = program(narrow.astype(np.float64))
    is_held = np.abs(want) < np.finfo(np.float32).max
    if call in ("i0(x)", "i1(x)"):  # As in eager, these overflow where the exponential does.
        is_held &= np.abs(narrow) < np.log(np.finfo(np.float32).max)
    error = np.abs(program(narrow)[is_held] - want[is_held])
    unit = np.spacing(np.abs(want[is_held]).astype(np.float32))
    assert np.max(error / unit) <= (3 if call.startswith(("entr", "xlog")) else 1)


@pytest.mark.parametrize("name", [call[:-3] for call in FUNCTIONS if call.endswith("(x)")])
def test_special_values(name):
    sizes = torch.tensor([0, 1e-200, 0.5, 1, 2, 2.25, 30, 1000, INF, NAN], dtype=torch.float64)
    check(getattr(torch.special, name), torch.cat([sizes, -sizes]))


@cases("""
    x.double().polygamma(2), (x * 3).double().digamma(), (x.abs() + 1).mvlgamma(3), j.lgamma()
    torch.special.zeta(j[0, :3, :1], n.nan_to_num(-2.25, 0, -1)), x.logaddexp2(t), n.logaddexp2(n)
    torch.special.xlog1py(x.round(), t), torch.special.xlogy(2, x), t.bfloat16().i0()
""")
def test_with_more_arguments(line):
    check_line(line)
