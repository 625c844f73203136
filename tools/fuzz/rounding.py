"""Tells a wrong value from one that rounding can explain.

No fixed tolerance can, since a program may amplify a last bit without bound: think of a difference
of near numbers, a comparison or an `argmax`. So eager runs again, many times, with each operator
computed in float64 and then disturbed by the error that the documentation allows it. How far an
element moves in those runs is how far Fuseline's may lie from eager's. An element that no rounding
reaches does not move, and must be equal, with the sign of its zero.
"""

import contextlib
import math
from typing import Any

import torch

from fuseline._aten import ATEN_CODES
from fuzz import eager
from fuzz.memory import differs, map_tensors, storage_of, tensors_in
from fuzz.operators import REFUSALS, Operator

# These only move values, or round as IEEE 754 prescribes. All others are taken to be inexact.
_EXACT = [
    "abs",
    "add",
    "cat",
    "ceil",
    "clone",
    "constant_pad_nd",
    "copy",
    "copysign",
    "div",
    "fill",
    "flip",
    "floor",
    "full",
    "gather",
    "index",
    "index_select",
    "masked_fill",
    "mul",
    "nan_to_num",
    "neg",
    "ones",
    "pad",
    "repeat",
    "roll",
    "scatter",
    "stack",
    "sub",
    "to_copy",
    "tril",
    "triu",
    "trunc",
    "type_as",
    "where",
    "zero",
    "zeros",
]

# One operator's relative error: 4 to 8 units in the last place, or one rounding of a 16-bit float.
_ERROR = {
    torch.float64: 4 * torch.finfo(torch.float64).eps,
    torch.float32: 4 * torch.finfo(torch.float32).eps,
    torch.float16: torch.finfo(torch.float16).eps,
    torch.bfloat16: torch.finfo(torch.bfloat16).eps,
}

_DTYPES = {code: dtype for dtype, code in ATEN_CODES.items() if isinstance(dtype, torch.dtype)}

# These lose digits at a negative argument, as if that were a little off.
_REFLECTING = (
    "special_zeta",
    "digamma",
    "special_digamma",
    "special_psi",
    "polygamma",
    "special_polygamma",
)


class Disturbance:
    """Runs operators as `eager.apply` does, with other rounding errors.

    Random errors never make two numbers equal, so every fourth `number` rounds to a coarser grid.
    """

    def __init__(self, number: int) -> None:
        self._generator = torch.Generator().manual_seed(number)
        self._coarsens = number % 4 == 3

    def __call__(self, operator: Operator, arguments: list[Any]) -> list[Any]:
        is_exact = _is_exact(operator, arguments)
        wide = [] if is_exact else self._widened(operator, arguments)
        precise = results = eager.apply(operator, arguments)
        changed = results
        if not is_exact and not operator.is_random:
            wide = self._with_promotion(operator, wide, results)
            with contextlib.suppress(*REFUSALS):
                precise = [*operator(wide), *_statistics(operator, wide)]
                changed = [*results, *_statistics(operator, arguments)]

        read = {storage_of(tensor) for tensor in tensors_in(arguments) if not operator.written}
        for result, value in zip(tensors_in(changed), tensors_in(precise), strict=True):
            if not result.is_floating_point() or storage_of(result) in read:
                continue
            if not is_exact:
                dtype = _rounded_in(operator, arguments, result)
                result.copy_(self._disturbed(operator, wide, value, dtype))
            if (is_nan := result.isnan()).any():  # Nothing prescribes the sign of a NaN.
                result.copy_(torch.where(is_nan, result.copysign(self._noise(result)), result))
        return results

    def _noise(self, like: torch.Tensor) -> torch.Tensor:
        return torch.rand(like.shape, generator=self._generator, dtype=torch.float64) * 2 - 1

    def _widened(self, operator: Operator, arguments: list[Any]) -> list[Any]:
        """A sum in another order is the exact sum of terms that are a little off."""
        requested = _DTYPES.get(operator.named(arguments).get("dtype", -1), torch.float64)

        def widened(x: torch.Tensor) -> torch.Tensor:
            if not x.is_floating_point():
                return x.clone()
            if operator.is_elementwise and operator.stem not in _REFLECTING:
                return x.to(torch.float64, copy=True)
            error = max(_ERROR[x.dtype], _ERROR.get(requested, 0))
            moved = x.double() * (1 + error * self._noise(x))
            return moved.where((x < 0) & (x != x.round()), x) if operator.is_elementwise else moved

        wide = operator.named(map_tensors(widened, arguments))
        if requested.is_floating_point and wide.get("dtype") is not None:
            wide["dtype"] = ATEN_CODES[torch.float64]
        return list(wide.values())

    def _with_promotion(self, operator: Operator, wide: list[Any], results: list[Any]) -> list[Any]:
        """Widens integers too, if they are all that the operator makes its floats from."""
        result = next(tensors_in(results), None)
        if result is None or not result.is_floating_point():
            return wide
        if any(tensor.is_floating_point() for tensor in tensors_in(wide)):
            return wide
        return self._widened(operator, map_tensors(lambda x: x.to(result.dtype), wide))

    def _disturbed(
        self, operator: Operator, arguments: list[Any], value: torch.Tensor, to: torch.dtype
    ) -> torch.Tensor:
        operands, value = list(tensors_in(arguments)), value.double()
        # Terms may cancel within an operator, as in `1 + erf(x)`, so the largest sets the error.
        error = torch.full_like(value, max(1, _inner_size(operator, arguments)))
        for term in [value, *operands] if operator.is_elementwise else [value]:
            error = error.maximum(term.double().abs().nan_to_num(0, 0))
        error *= _ERROR[to] * _magnification(operator, arguments)
        if operator.stem == "cdist" and arguments[2] == 2 and value.numel():
            # A distance may be the root of a difference of the rows' squared lengths.
            lengths = [x.square().sum(-1).nan_to_num(0, 0).max() for x in operands]
            of_square = _ERROR[torch.promote_types(to, torch.float32)] * (lengths[0] + lengths[1])
            error += (of_square / value).nan_to_num(0).minimum(of_square.sqrt())
        if to == torch.float64 and not operator.is_elementwise:
            # No wider run shows eager's own error here, which grows as a random walk does.
            error *= math.sqrt(max([1, *(operand.numel() for operand in operands)]))
        huge = math.sqrt(torch.finfo(torch.promote_types(to, torch.float32)).max)
        if any((operand.double().abs() > huge).any() for operand in operands):
            # Whether an overflow leads to a NaN or to a limit depends on the formula and the order.
            is_open = value.isnan() if operator.is_elementwise else ~(value.abs() <= huge)
            limit = torch.where(self._noise(value) < 0, 0, self._noise(value) * math.inf)
            value = torch.where(is_open, limit, value)
        if self._coarsens:
            grid = error.log2().ceil().exp2()
            return (value / grid).round() * grid
        return value + error * self._noise(value)


def _is_exact(operator: Operator, arguments: list[Any]) -> bool:
    given = operator.named(arguments)
    # An `alpha` may or may not be fused, and a rounding mode takes several steps.
    is_plain = given.get("alpha", 1) == 1 and not given.get("rounding_mode", given.get("reduce"))
    computes_nothing = operator.is_view or operator.resizes or "empty" in operator.stem
    return computes_nothing or (is_plain and operator.stem in _EXACT)


def _statistics(operator: Operator, arguments: list[Any]) -> list[Any]:
    """What a norm writes while it trains, but does not return."""
    given = operator.named(arguments)
    trains = given.get("training") or given.get("use_input_stats")
    return [given.get("running_mean"), given.get("running_var")] if trains else []


def _rounded_in(operator: Operator, arguments: list[Any], result: torch.Tensor) -> torch.dtype:
    """The result's dtype, unless a step on the way has a narrower one."""
    given = operator.named(arguments)
    steps = [result.dtype]
    if "out" in given:
        steps.append(torch.result_type(*arguments[:2]))
    elif operator.stem == "ldexp" and given["other"].is_floating_point():
        steps.append(given["other"].dtype)
    elif operator.stem in ("poisson_nll_loss", "kl_div", "binary_cross_entropy_with_logits"):
        steps += [tensor.dtype for tensor in tensors_in(arguments)]
    floats = [step if step.is_floating_point else torch.float32 for step in steps]
    return max(floats, key=_ERROR.__getitem__)


def _inner_size(operator: Operator, arguments: list[Any]) -> float:
    """The size of a term within the operator, whose rounding reaches the result."""
    given = operator.named(arguments)
    if operator.stem in ("mvlgamma", "special_multigammaln"):
        return float(given["p"] * (given["p"] - 1) / 4 * math.log(math.pi))
    if "bicubic" in operator.stem or given.get("interpolation_mode") == 2:
        # A cubic's weight is a difference of terms above 1, however small it is.
        return float(arguments[0].abs().nan_to_num(0, 0).max()) if arguments[0].numel() else 0
    if operator.stem == "hamming_window":
        return float(abs(given.get("beta", 0)) * 2 * math.pi)
    return 0


def _magnification(operator: Operator, arguments: list[Any]) -> float:
    """How much an operator that ends in a high power or an exponential enlarges earlier errors."""
    given = operator.named(arguments)
    if operator.stem == "log_normal":
        return float(1 + abs(given["mean"]) + 4 * given["std"])
    order = given.get("p", given.get("ord"))
    return 1 / abs(order) if isinstance(order, float) and 0 < abs(order) < 1 else 1


class Spread:
    """How far each element of one of eager's results has moved under disturbances."""

    def __init__(self, expected: torch.Tensor) -> None:
        self._expected = expected
        self._moved = torch.zeros(expected.shape, dtype=torch.bool)
        self._distance = torch.zeros(expected.shape, dtype=torch.float64)

    def add(self, disturbed: torch.Tensor) -> None:
        self._moved |= differs(disturbed, self._expected)
        self._distance = self._distance.maximum(self._distance_to(disturbed))

    def unexplained(self, actual: torch.Tensor) -> torch.Tensor:
        """Which elements of `actual` lie further from eager's than rounding can take them."""
        # The runs are a sample, which may miss the extremes; hence the factor.
        is_near = self._distance_to(actual) <= 2 * self._distance
        # An integer that moves, or a float that moves by much of its size, is at a step or a pole.
        size = self._expected.double().abs().nan_to_num(0, 0).clamp(min=1)
        is_undecided = (self._distance > size / 2) | (not actual.is_floating_point())
        return differs(actual, self._expected) & ~(self._moved & (is_near | is_undecided))

    def _distance_to(self, other: torch.Tensor) -> torch.Tensor:
        gap = (other.double() - self._expected.double()).abs().nan_to_num(math.inf, math.inf)
        return torch.where(differs(other, self._expected), gap, 0)
