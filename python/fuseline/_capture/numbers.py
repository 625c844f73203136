"""What Python code gets for a dynamic size, or for a number that it reads from a tensor.

Arithmetic on such a number adds nodes to the graph. A comparison, and any use that needs a plain
number, is answered as in this call, and adds an assertion that later calls give the same answer.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch

from fuseline._capture.number_nodes import ARITHMETIC, COMPARISONS, FUNCTIONS, Node


class _Number:
    """It passes `isinstance(n, int)` or `isinstance(n, float)`, as in a real call."""

    node: Node

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.node.pytype

    def __bool__(self: Any) -> bool:
        return bool(self != 0)

    def __pos__(self) -> Any:
        return self

    def __round__(self, digits: Any = None) -> Any:
        if digits is None:
            return self if self.node.is_int() else number_of(self.node.apply("round"))
        return round_int(self, digits) if self.node.is_int() else round(self.node.pinned(), digits)

    def __int__(self) -> int:
        return int((self.node if self.node.is_int() else self.node.apply("trunc")).pinned())

    def __divmod__(self: Any, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self: Any, other: Any) -> Any:
        return other // self, other % self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        getattr(self.node.hint, name)  # Asking for a missing attribute relies on no value.
        return getattr(self.node.pinned(), name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.node.pytype, (self.node.pinned(),)

    def __deepcopy__(self, memo: object) -> Any:
        return self


def _binary(name: str, *, is_reflected: bool = False) -> Callable[..., Any]:
    def method(self: _Number, other: Any) -> Any:
        if isinstance(other, torch.SymInt | torch.SymFloat):
            node = other.node
        elif type(other) in (int, float, bool):
            node = self.node.constant(int(other) if type(other) is bool else other)
        elif isinstance(other, torch.Tensor) or other is None:
            return NotImplemented
        else:  # Such as a list that is repeated, or one of NumPy's numbers.
            operands = (other, self.node.pinned()) if is_reflected else (self.node.pinned(), other)
            return FUNCTIONS[name](*operands)
        left, right = (node, self.node) if is_reflected else (self.node, node)
        return number_of(left.apply(name, right))

    return method


def _unary(name: str) -> Callable[..., Any]:
    def method(self: _Number) -> Any:
        is_unchanged = self.node.is_int() and name in ("floor", "ceil", "trunc")
        return self if is_unchanged else number_of(self.node.apply(name))

    return method


def _on_plain_number(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *others: function(self.node.pinned(), *others)


for _name in ARITHMETIC:
    setattr(_Number, f"__{_name.rstrip('_')}__", _binary(_name))
    setattr(_Number, f"__r{_name.rstrip('_')}__", _binary(_name, is_reflected=True))
for _name in COMPARISONS:
    setattr(_Number, f"__{_name}__", _binary(_name))
for _name in "max", "min":
    setattr(_Number, f"__sym_{_name}__", _binary(_name))
for _name in "float", "sqrt":
    setattr(_Number, f"__sym_{_name}__", _unary(_name))
for _name in ["neg", "abs", "floor", "ceil", "trunc"]:
    setattr(_Number, f"__{_name}__", _unary(_name))
for _plain in float, hash, str, repr, format, operator.index, operator.invert, operator.xor:
    setattr(_Number, f"__{_plain.__name__}__", _on_plain_number(_plain))
_Number.__rxor__ = _on_plain_number(operator.xor)  # type: ignore[attr-defined]


class Int(_Number, torch.SymInt):
    pass


class Float(_Number, torch.SymFloat):
    pass


def number_of(node: Node) -> Any:
    """A bool is always a plain one."""
    if node.value is None or node.is_bool():
        return node.pinned()
    return Int(node) if node.is_int() else Float(node)


def round_int(number: Any, digits: Any = None) -> Any:
    """Python's `round` of a symbolic int."""
    if digits is None or digits >= 0:
        return number
    unit = 10 ** -int(digits)
    is_odd = number // unit % 2  # A half goes to the even neighbour.
    return (number + unit // 2 - 1 + is_odd) // unit * unit
