"""Finds the ranges of symbolic ints within which a plan's arithmetic gives Python's results.

Python's ints are unbounded. Those of a plan have 64 bits, and pass through doubles in a power or a
true division.
"""

import bisect
import operator
from collections.abc import Iterable
from typing import Any

import sympy
import torch
import torch.utils._pytree as pytree
from torch import fx
from torch.utils._sympy.interp import _run_sympy_handler
from torch.utils._sympy.value_ranges import SymPyValueRangeAnalysis, ValueRanges

from fuseline._numbers import MOST_FACTORS, SYMBOLIC, all_nodes, expression_of

_MOST_INT, _MOST_EXACT_DOUBLE, _MOST_ELEMENTS = 2**63 - 1, 2**53, 2**48

# A constant beyond this in a condition on sizes is taken for the code's own, and not for a size.
_MOST_WIDTH = 2**20

_POWERS = "Pow", "PowByNatural"

# The operand that the result of a division cannot exceed.
_BOUNDING_OPERAND = {"FloorDiv": 0, "CleanDiv": 0, "Mod": 1, "PythonMod": 1}

# For each symbol that needs one, the greatest magnitude that it may have.
Limits = dict[sympy.Symbol, int]


def _demands(term: Any) -> Iterable[tuple[Any, int]]:
    """The ints that computing `term` takes, each with the greatest magnitude that is right."""
    for part in sympy.preorder_traversal(term):
        kind = type(part).__name__
        if kind == "IntTrueDiv":
            yield from ((operand, _MOST_EXACT_DOUBLE) for operand in part.args)
        elif getattr(part, "is_integer", False) and not part.is_Symbol:
            is_power = kind in _POWERS
            is_product = not is_power or (part.args[1].is_Integer and part.args[1] <= MOST_FACTORS)
            yield part, _MOST_INT if is_product else _MOST_EXACT_DOUBLE


def _range_of_call(term: Any, operands: list[Any]) -> Any:
    try:
        return _run_sympy_handler(SymPyValueRangeAnalysis, operands, term)
    except Exception:  # PyTorch has no rule for some functions, and for some signs.
        return ValueRanges.unknown_int() if term.is_integer else ValueRanges.unknown()


class Arithmetic:
    """What a traced graph, and the conditions on its sizes, compute from symbolic numbers."""

    def __init__(self, module: fx.GraphModule, *, with_guards: bool) -> None:
        values = pytree.tree_leaves([node.meta.get("val") for node in all_nodes(module)])
        shapes = [x.shape for x in values if isinstance(x, torch.Tensor) and not x.is_nested]
        sizes = [[x for x in shape if isinstance(x, torch.SymInt)] for shape in shapes]
        numbers = [x for x in values if isinstance(x, SYMBOLIC)]
        traced: list[Any] = [*numbers, *(size for shape in sizes for size in shape)]
        environment: Any = traced[0].node.shape_env if traced else None
        self.environment = environment
        self._sizes = {expression_of(size) for shape in sizes for size in shape}
        self._counts = {sympy.Mul(*map(expression_of, shape)) for shape in shapes if traced}

        terms = {number.node.expr for number in numbers}
        if with_guards and traced:
            guards = (environment.replace(guard.expr) for guard in environment.guards)
            terms |= {guard for guard in guards if not self._only_counts(guard)}
        self._known_counts: dict[Any, bool] = {}
        self._demands = {demand for term in terms for demand in _demands(term)}

    def limits(self) -> Limits | None:
        """The widest limits that allow each symbol the same factor beyond its present value.

        It is None if even the present values are too large.
        """
        known: dict[Any, Any] = {}
        doubtful = [(x, most) for x, most in self._demands if self._magnitude(x, {}, known) > most]
        symbols = {symbol for term, _ in doubtful for symbol in term.free_symbols}
        symbols = {symbol for symbol in symbols if symbol.is_integer}

        def widened(bits: int) -> Limits:
            return {symbol: max(abs(self._present(symbol)), 1) << bits for symbol in symbols}

        def fails(bits: int) -> bool:
            return not self._all_hold(doubtful, widened(bits))

        bits = bisect.bisect_left(range(64), True, key=fails) - 1
        if bits < 0:
            return None
        limits = widened(bits).items()
        return {x: most for x, most in limits if self._range(x, most) != self._range(x, None)}

    def is_input(self, symbol: Any) -> bool:
        """Whether the call's arguments give it its value, and not the data."""
        return symbol in self.environment.backed_var_to_val

    def _only_counts(self, guard: Any) -> bool:
        """Operators ask about sums and products of sizes, in forms that `_is_count` cannot tell."""
        return guard.free_symbols <= self._sizes and not any(
            type(part).__name__ in _POWERS or (part.is_Integer and abs(part) > _MOST_WIDTH)
            for part in sympy.preorder_traversal(guard)
            if isinstance(part, sympy.Expr)
        )

    def _is_count(self, term: Any) -> bool:
        """Whether it is a size, or a product of sizes, of one of the graph's tensors."""
        if term not in self._known_counts:
            is_product = (term.is_Mul or term.is_Pow) and term.is_integer
            divides = is_product and any(sympy.denom(count / term) == 1 for count in self._counts)
            self._known_counts[term] = term in self._sizes or divides
        return self._known_counts[term]

    def _present(self, symbol: Any) -> int:
        """A symbol that depends on the data has no value yet, and counts as 1."""
        return int(self.environment.backed_var_to_val.get(symbol, 1))

    def _range(self, symbol: Any, most: int | None) -> Any:
        known = self.environment.var_to_range.get(symbol, ValueRanges.unknown())
        if not symbol.is_integer:
            return known
        natural = _MOST_ELEMENTS if symbol in self._sizes else _MOST_INT
        most = min(most or natural, max(natural, abs(self._present(symbol))))
        low, high = max(known.lower, -most), min(known.upper, most)
        return ValueRanges(low, high) if low <= high else known

    def _all_hold(self, demands: list[tuple[Any, int]], limits: Limits) -> bool:
        known: dict[Any, Any] = {}
        return all(self._magnitude(term, limits, known) <= most for term, most in demands)

    def _magnitude(self, term: Any, limits: Limits, known: dict[Any, Any]) -> Any:
        values = self._values(term, limits, known)
        return max(-values.lower, values.upper)

    def _values(self, term: Any, limits: Limits, known: dict[Any, Any]) -> Any:
        """The range of `term`, by those of its operands. `known` has the earlier answers."""
        if term.is_Symbol:
            return self._range(term, limits.get(term))
        if term.is_Number:
            return ValueRanges.wrap(term)
        if term not in known:
            operands = [self._values(operand, limits, known) for operand in term.args]
            values = _range_of_call(term, operands)
            bounds = [_MOST_ELEMENTS] if self._is_count(term) else []
            if (place := _BOUNDING_OPERAND.get(type(term).__name__)) is not None:
                bounds.append(self._magnitude(term.args[place], limits, known))
            for most in bounds:
                values = ValueRanges(
                    *(min(max(x, -most), most) for x in (values.lower, values.upper))
                )
            known[term] = values
        return known[term]


def check_when_read(graph: fx.Graph, limits: Limits) -> None:
    """Makes a flat graph check the limits of the ints that it reads from tensors."""
    pending = dict(limits)
    for node in list(graph.nodes):
        for block in node.meta.get("blocks", []):
            check_when_read(block, pending)
        value = node.meta.get("val")
        if not isinstance(value, torch.SymInt) or value.node.hint is not None:
            continue
        if (most := pending.pop(value.node.expr, None)) is None:
            continue
        message = f"an int from a tensor must lie within {most} of 0, or arithmetic on it overflows"
        with graph.inserting_before(node.next):
            for compare, limit in (operator.le, most), (operator.ge, -most):
                holds = graph.call_function(compare, (node, limit))
                check = graph.call_function(torch.ops.aten._assert_scalar.default, (holds, message))
                holds.meta.update(native=True, val=True)
                check.meta.update(native=True, checks_limit=True)
