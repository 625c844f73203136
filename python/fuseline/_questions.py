"""Finds where captured code may do something else at a size of 0 or 1.

Export takes a symbolic size to be at least 2, and keeps no record of what it decides by that.
"""

import contextlib
import itertools
import operator
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import sympy
import torch
from torch import fx

from fuseline._call import TORCH_FOLDER
from fuseline._numbers import SYMBOLIC

_aten = torch.ops.aten

# For each method of a symbolic number, what it asks.
_QUESTIONS: dict[str, Callable[..., Any]] = {
    "__eq__": sympy.Eq,
    "__ne__": sympy.Eq,
    "__lt__": operator.lt,
    "__ge__": operator.lt,
    "__gt__": operator.gt,
    "__le__": operator.gt,
    "__sym_max__": lambda a, b: sympy.sign(a - b),
    "__sym_min__": lambda a, b: sympy.sign(a - b),
}

# Questions pass through the first on their way from the asker. The second implement operators,
# which a graph evaluates again at its own sizes.
_GO_BETWEENS = tuple(TORCH_FOLDER + name for name in ("__init__.py", "_export/non_strict_utils.py"))
_MACHINERY = (
    *(TORCH_FOLDER + name for name in ("_", "fx/", "export/", "utils/")),
    os.path.dirname(__file__) + os.sep,
)

# A symbol, and a value below 2.
Doubt = tuple[sympy.Symbol, int]


def _term(number: Any) -> Any:
    return number.node.expr if isinstance(number, SYMBOLIC) else sympy.sympify(number)


def _is_asked_by_code() -> bool:
    frame = sys._getframe(2)
    while frame.f_back and frame.f_code.co_filename.startswith(_GO_BETWEENS):
        frame = frame.f_back
    return not frame.f_code.co_filename.startswith(_MACHINERY)


class Questions:
    """The comparisons of symbolic numbers that the code makes."""

    def __init__(self) -> None:
        self._asked: dict[tuple[Callable[..., Any], Any, Any], Any] = {}

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        places = list(itertools.product((torch.SymInt, torch.SymFloat), _QUESTIONS))
        methods = {(kind, name): getattr(kind, name) for kind, name in places}
        for (kind, name), method in methods.items():
            setattr(kind, name, self._noting(method, _QUESTIONS[name]))
        try:
            yield
        finally:
            for (kind, name), method in methods.items():
                setattr(kind, name, method)

    def add_shapes(self, calls: Iterable[fx.Node]) -> None:
        """The code may read the sizes that export gives a slice or a squeezed tensor."""
        for node in calls:
            packet = getattr(node.target, "overloadpacket", None)
            if packet not in (_aten.slice, _aten.squeeze, _aten.squeeze_):
                continue
            before, after = node.all_input_nodes[0].meta["val"].shape, node.meta["val"].shape
            if packet is _aten.slice:
                for whole, part in zip(before, after, strict=True):
                    self._note(operator.gt, part, whole)
                    self._note(operator.lt, part, 0)
            else:
                named: Any = node.args[1] if len(node.args) > 1 else range(len(before))
                for dim in [named] if isinstance(named, int) else named:
                    self._note(sympy.Eq, before[dim] if before else 1, 1)

    def doubts(self) -> list[Doubt]:
        """Wherever an answer differs from export's, one of these holds."""
        found: list[Doubt] = []
        for (ask, *terms), environment in self._asked.items():
            left, right = map(environment.replace, terms)
            present = environment.backed_var_to_val
            symbols = sorted(left.free_symbols | right.free_symbols, key=str)
            if not all(symbol in present for symbol in symbols):
                continue

            def answer(values: dict[Any, Any], ask: Any = ask, pair: Any = (left, right)) -> Any:
                with contextlib.suppress(ArithmeticError, TypeError, ValueError):
                    return ask(*(sympy.sympify(term.xreplace(values)) for term in pair))

            # If the answer changes between larger sizes too, export has made it a condition.
            choices = ([present[symbol], *map(sympy.Integer, (2, 1, 0))] for symbol in symbols)
            for values in itertools.product(*choices):
                point = dict(zip(symbols, values, strict=True))
                small = [(symbol, int(value)) for symbol, value in point.items() if value < 2]
                raised = {symbol: max(value, sympy.Integer(2)) for symbol, value in point.items()}
                if small and not set(small) & set(found) and answer(point) != answer(raised):
                    found.append(small[0])
        return found

    def _note(self, ask: Callable[..., Any], left: Any, right: Any) -> None:
        symbolic = [number for number in (left, right) if isinstance(number, SYMBOLIC)]
        if symbolic and all(isinstance(x, (int, float, *SYMBOLIC)) for x in (left, right)):
            self._asked[ask, _term(left), _term(right)] = symbolic[0].node.shape_env

    def _noting(self, method: Callable[..., Any], ask: Callable[..., Any]) -> Callable[..., Any]:
        def noting(left: Any, right: Any) -> Any:
            if _is_asked_by_code():
                self._note(ask, left, right)
            return method(left, right)

        return noting
