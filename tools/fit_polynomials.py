"""Fits the polynomials of the vector math functions and prints `src/codegen/polynomials.h`.

Each is the weighted minimax fit, by Remez's exchange, of the lowest degree whose error in the
final result stays below a fraction of a unit in the last place.

usage: python tools/fit_polynomials.py | clang-format > src/codegen/polynomials.h
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import mpmath as mp

mp.mp.dps = 100
Function = Callable[[mp.mpf], mp.mpf]
GRID = 1500


@dataclass
class Problem:
    name: str
    meaning: str
    low: float
    high: float
    target: Function
    weight: Function  # Turns the polynomial's error into the result's relative error.
    tolerance: float = 0.3  # In units of the format's epsilon.


def fit(points: list[mp.mpf], values: list[mp.mpf], weights: list[mp.mpf], terms: int) -> tuple:
    """The coefficients, lowest power first, and the largest weighted error."""
    chosen = [round((index + 0.5) * (GRID - 1) / (terms + 1)) for index in range(terms + 1)]
    for _ in range(12):
        rows = [
            [points[at] ** power for power in range(terms)] + [(-1) ** row / weights[at]]
            for row, at in enumerate(chosen)
        ]
        *coefficients, _level = mp.lu_solve(
            mp.matrix(rows), mp.matrix([values[at] for at in chosen])
        )
        errors = [
            (mp.polyval(coefficients[::-1], x) - y) * w
            for x, y, w in zip(points, values, weights, strict=True)
        ]
        runs = itertools.groupby(range(GRID), key=lambda at, errors=errors: errors[at] > 0)
        peaks = [max(run, key=lambda at, errors=errors: abs(errors[at])) for _, run in runs]
        while len(peaks) > terms + 1:
            peaks.pop(0 if abs(errors[peaks[0]]) < abs(errors[peaks[-1]]) else -1)
        if peaks == chosen or len(peaks) <= terms:
            break
        chosen = peaks
    return coefficients, max(map(abs, errors))


def solve(problem: Problem, epsilon: float) -> list[mp.mpf]:
    middle, radius = mp.mpf(problem.low + problem.high) / 2, mp.mpf(problem.high - problem.low) / 2
    points = [middle - radius * mp.cos(mp.pi * (index + 0.5) / GRID) for index in range(GRID)]
    values, weights = [problem.target(x) for x in points], [problem.weight(x) for x in points]
    for terms in itertools.count(2):
        coefficients, error = fit(points, values, weights, terms)
        if error < problem.tolerance * epsilon:
            return coefficients
    raise AssertionError


def odd_tail(function: Function) -> tuple[Function, Function]:
    """P and its weight, where f(x) = x + x^3 P(x^2)."""
    return (
        lambda z: (function(mp.sqrt(z)) / mp.sqrt(z) - 1) / z,
        lambda z: z * mp.sqrt(z) / function(mp.sqrt(z)),
    )


def problems(double: bool) -> list[Problem]:
    atanh_tail, _ = odd_tail(mp.atanh)
    quarter = float(mp.pi / 4) ** 2 * 1.03
    return [
        Problem(
            "kExp",
            "e^r = 1 + r + r^2 P(r)",
            -0.3467,
            0.3467,
            lambda r: (mp.expm1(r) - r) / r**2,
            lambda r: abs(r**2 / mp.expm1(r)),
        ),
        Problem(
            "kLog",
            "2 atanh(s) = 2 s + s^3 P(s^2)",
            0,
            0.02944,
            lambda z: 2 * atanh_tail(z),
            lambda z: z / 2,
        ),
        Problem(
            "kLogTail",
            "2 atanh(s) = 2 s + 2/3 s^3 + s^5 P(s^2), to more than full precision",
            0,
            0.02944,
            lambda z: (2 * atanh_tail(z) - mp.mpf(2) / 3) / z,
            lambda z: z**2 / 2,
            1e-4,
        ),
        Problem("kSin", "sin r = r + r^3 P(r^2)", 0, quarter, *odd_tail(mp.sin)),
        Problem(
            "kCos",
            "cos r = 1 + r^2 P(r^2)",
            0,
            quarter,
            lambda z: (mp.cos(mp.sqrt(z)) - 1) / z,
            lambda z: z / mp.cos(mp.sqrt(z)),
        ),
        Problem("kAtan", "atan t = t + t^3 P(t^2), for t up to 1", 0, 1, *odd_tail(mp.atan)),
        Problem(
            "kExp2",
            "2^r = 1 + r P(r)",
            -0.5,
            0.5,
            lambda r: (2**r - 1) / r,
            lambda r: r / (2**r - 1),
        ),
        Problem(
            "kErf",
            "erfc x = 2^(x P(x)), up to where erf rounds to 1",
            0,
            6 if double else 4,
            lambda x: mp.log(mp.erfc(x), 2) / x,
            lambda x: x * mp.ln2 * mp.erfc(x) / mp.erf(x),
            0.5,
        ),
    ]


def main() -> None:
    print("#pragma once\n\n// Made by tools/fit_polynomials.py. The lowest power comes first.\n")
    print("#include <initializer_list>\n\nnamespace fuseline::codegen {\n")
    print("struct Polynomial {\nstd::initializer_list<double> float32;")
    print("std::initializer_list<double> float64;\n};\n\nnamespace polynomials {")
    for single, double in zip(problems(False), problems(True), strict=True):
        lists = [
            "{" + ", ".join(repr(float(c)) for c in solve(problem, epsilon)) + "}"
            for problem, epsilon in ((single, 2.0**-23), (double, 2.0**-52))
        ]
        print(
            f"\n/// {single.meaning}.\n"
            f"inline constexpr Polynomial {single.name}{{{', '.join(lists)}}};"
        )
    print("\n}  // namespace polynomials\n}  // namespace fuseline::codegen")


if __name__ == "__main__":
    main()
