"""Expands the special functions in Chebyshev series, and prints a header with their terms.

Each function is first divided by its rough shape. What is left varies little, so that the series's
absolute error is also a relative one. Less precision takes only the first terms of the same series.

usage: python tools/fit_series.py | clang-format > src/ops/families/elementwise/series.h
"""

from collections.abc import Callable
from dataclasses import dataclass

import mpmath as mp

mp.mp.dps = 50
NODES = 64
TOLERANCE = 2.0**-56


@dataclass
class Problem:
    name: str
    meaning: str
    low: float
    high: float
    target: Callable[[mp.mpf], mp.mpf]


def expand(problem: Problem) -> list[float]:
    middle, radius = mp.mpf(problem.low + problem.high) / 2, mp.mpf(problem.high - problem.low) / 2
    angles = [mp.pi * (index + 0.5) / NODES for index in range(NODES)]
    values = [problem.target(middle + radius * mp.cos(angle)) for angle in angles]
    terms = [
        mp.fdot(values, (mp.cos(order * angle) for angle in angles)) * (2 if order else 1) / NODES
        for order in range(NODES)
    ]
    while abs(terms[-1]) < TOLERANCE * abs(terms[0]):
        terms.pop()
    assert len(terms) < NODES, f"{problem.name} does not converge"
    return [float(term) for term in terms]


def scaled_erfc(u: mp.mpf) -> mp.mpf:
    x = 4 * u / (1 - u)
    return mp.erfc(x) * mp.exp(x * x) * (x + 0.5)


def inverse_erf(w: mp.mpf) -> mp.mpf:
    """erfinv(x) / x, where w = -log(1 - x^2). It goes by erfc, since x may be all but 1."""
    x = mp.sqrt(-mp.expm1(-w))
    return mp.findroot(lambda y: mp.log(mp.erfc(y) * (1 + x)) + w, mp.sqrt(w)) / x


def digamma_rest(u: mp.mpf) -> mp.mpf:
    x, root = 3 / u - 2, mp.findroot(mp.digamma, 1.5)
    return (mp.digamma(x) - mp.log(x / root)) * x / (x - root)


def scaled_bessel(order: int, x: mp.mpf) -> mp.mpf:
    return mp.besseli(order, x) * mp.exp(-x)


PROBLEMS = [
    Problem("kErfcx", "erfcx(x) (x + 1/2), of x / (x + 4)", 0, 1, scaled_erfc),
    Problem("kErfinv", "erfinv(x) / x, of w = -log(1 - x^2)", 0, 6, inverse_erf),
    Problem(
        "kErfinvTail",
        "erfinv(x) / x / sqrt(w), of log w",
        1.75,
        6.625,
        lambda v: inverse_erf(mp.exp(v)) / mp.exp(v / 2),
    ),
    Problem(
        "kDigamma",
        "(digamma(x) - log(x / root)) x / (x - root), of 3 / (x + 2)",
        0,
        1,
        digamma_rest,
    ),
    Problem("kI0", "i0e(x) (1 + x / 2), of x", 0, 8, lambda x: scaled_bessel(0, x) * (1 + x / 2)),
    Problem(
        "kI1",
        "i1e(x) (4 + x (2 + x)) / x, of x",
        0,
        8,
        lambda x: scaled_bessel(1, x) * (4 + x * (2 + x)) / x,
    ),
    Problem(
        "kI0Tail",
        "i0e(x) sqrt(x), of 8 / x",
        0,
        1,
        lambda u: scaled_bessel(0, 8 / u) * (8 / u) ** 0.5,
    ),
    Problem(
        "kI1Tail",
        "i1e(x) sqrt(x), of 8 / x",
        0,
        1,
        lambda u: scaled_bessel(1, 8 / u) * (8 / u) ** 0.5,
    ),
]


def main() -> None:
    print("#pragma once\n\n// Made by tools/fit_series.py. The lowest order comes first.\n")
    print("#include <initializer_list>\n\nnamespace fuseline::ops {\n")
    print("/// A sum of Chebyshev polynomials over a range.")
    print("struct Series {\ndouble low;\ndouble high;\nstd::initializer_list<double> terms;\n};")
    print("\nnamespace series {")
    for problem in PROBLEMS:
        terms = ", ".join(map(repr, expand(problem)))
        print(f"\n/// {problem.meaning}.")
        print(
            f"inline constexpr Series {problem.name}{{{problem.low}, {problem.high}, {{{terms}}}}};"
        )
    print("\n}  // namespace series\n}  // namespace fuseline::ops")


if __name__ == "__main__":
    main()
