"""What Python code gets for an open size, or for a number that it reads from a tensor.

Arithmetic on such a number adds nodes to the graph. A comparison, and any use that needs a plain
number, is answered as in this call, and adds an assertion that later calls give the same answer.
"""

import functools
import math
import operator
import sys
import types
from collections.abc import Callable
from typing import Any

import torch

from fuseline._core import Recorded, Recorder, Unsupported

# The functions that the graph builder knows, by its names for them.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in "add sub mul truediv floordiv mod pow".split()},
    **{name: getattr(operator, name) for name in "eq ne lt le gt ge neg abs and_ or_ not_".split()},
    **{"lshift": operator.lshift, "rshift": operator.rshift, "max": max, "min": min},
    **{"floor": math.floor, "ceil": math.ceil, "trunc": math.trunc, "round": round},
    **{"float": float, "sqrt": math.sqrt},
}
_DIVISIONS = "truediv", "floordiv", "mod"


class NumberRecorder(Recorder):
    """`torch.tensor(n)` asks for a plain number. That is noted instead of relied on, since the
    tensor can then be made in the graph."""

    def __init__(self, earlier: Recorder | None) -> None:
        super().__init__(earlier)
        self._literal_call: tuple[types.FrameType, int] | None = None
        self._literal_parts: list[Node] = []

    def expect_literal(self, frame: types.FrameType) -> None:
        self._literal_call, self._literal_parts = (frame, frame.f_lasti), []

    def note_literal_part(self, node: "Node", frame: types.FrameType) -> bool:
        is_for_literal = self._literal_call == (frame, frame.f_lasti)
        if is_for_literal:
            self._literal_parts.append(node)
        return is_for_literal

    def take_literal_parts(self) -> list["Node"]:
        parts, self._literal_call, self._literal_parts = self._literal_parts, None, []
        return parts


class Node:
    """A number of the graph, or a constant, with the methods that PyTorch's C++ asks of one."""

    __slots__ = "hint", "recorder", "value"
    shape_env = None

    def __init__(self, recorder: NumberRecorder, value: Recorded | None, hint: Any) -> None:
        self.recorder, self.value, self.hint = recorder, value, hint

    @property
    def operand(self) -> Any:
        return self.hint if self.value is None else self.value

    @property
    def pytype(self) -> type:
        return type(self.hint)

    def pinned(self, *_: object) -> Any:
        """The plain number, on which the graph then relies."""
        if self.value is not None:
            self.recorder.pin(self.value)
        return self.hint

    def guard_int(self, *_: object) -> Any:
        return (
            self.hint if self.recorder.note_literal_part(self, sys._getframe(1)) else self.pinned()
        )

    def constant(self, value: Any) -> "Node":
        return Node(self.recorder, None, value)

    def apply(self, name: str, *others: "Node") -> "Node":
        operands = self, *others
        if name in _DIVISIONS and others[0].value is not None:
            others[0].apply("ne", self.constant(0)).pinned()
        hint = _FUNCTIONS[name](*(operand.hint for operand in operands))
        is_unbounded = name == "le" and self.is_int() and others[0].operand == sys.maxsize
        if is_unbounded or all(operand.value is None for operand in operands):
            return self.constant(hint)
        if not self._has_node(name, operands, hint):
            for operand in operands:
                operand.pinned()
            return self.constant(hint)
        value = self.recorder.number(name, [operand.operand for operand in operands])
        if self.recorder.example(value) != hint and hint == hint:
            raise Unsupported(f"{name} of open numbers would not give Python's result")
        return Node(self.recorder, value, hint)

    def _has_node(self, name: str, operands: tuple["Node", ...], hint: Any) -> bool:
        """Whether the graph computes this as Python does, also for other values."""
        numbers = [hint, *(operand.hint for operand in operands)]
        if any(
            type(x) is complex or (type(x) is int and not -(2**63) < x < 2**63) for x in numbers
        ):
            return False
        if name in ("floordiv", "mod", "max", "min"):
            return len({type(x) for x in numbers}) == 1 and (type(hint) is int or name[1] in "ai")
        if name in ("pow", "lshift", "rshift"):
            base, exponent = operands
            is_whole = exponent.value is None and type(exponent.hint) is int and exponent.hint >= 0
            positive = exponent if name != "pow" or type(hint) is int else base
            return is_whole or bool(positive.apply("gt", self.constant(0)).pinned())
        return type(hint) is bool or name not in ("and_", "or_")

    def sym_sum(self, terms: list["Node"]) -> "Node":
        return functools.reduce(lambda total, term: total.apply("add", term), terms)

    def is_int(self) -> bool:
        return type(self.hint) is int

    def is_float(self) -> bool:
        return type(self.hint) is float

    def is_bool(self) -> bool:
        return type(self.hint) is bool

    def is_symbolic(self) -> bool:
        return self.value is not None

    def is_constant(self) -> bool:
        return self.value is None

    def maybe_as_int(self) -> Any:
        return self.hint if self.value is None and self.is_int() else None

    def statically_known_true(self, *_: object) -> bool:
        return self.value is None and bool(self.hint)

    def str(self) -> Any:
        return f"{self.hint}"

    def clone(self) -> "Node":
        return self

    def has_hint(self) -> bool:
        return True

    def is_nested_int(self) -> bool:
        return False

    def nested_int(self) -> None:
        return None

    wrap_int = wrap_float = wrap_bool = constant
    guard_float = guard_int
    guard_bool = int_ = bool_ = expect_true = pinned
    guard_size_oblivious = guard_or_false = guard_or_true = pinned
    _graph_repr = str


def _node_method(name: str) -> Callable[..., Node]:
    return lambda self, *others: self.apply(name, *others)


_SYNONYMS = {
    **{name: name for name in _FUNCTIONS},
    **{f"sym_{name}": name for name in ("max", "min", "float", "sqrt")},
    **{"sym_and": "and_", "sym_or": "or_", "sym_not": "not_", "sym_int": "trunc"},
    **{"int_truediv": "truediv", "float_truediv": "truediv", "int_floordiv": "floordiv"},
    **{"float_pow": "pow", "pow_by_natural": "pow"},
}
for _method, _function in _SYNONYMS.items():
    setattr(Node, _method, _node_method(_function))


class _Number:
    """It passes `isinstance(n, int)` or `isinstance(n, float)`, as in a real call."""

    node: Node

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.node.pytype

    def __bool__(self) -> bool:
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
        getattr(self.node.hint, name)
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
            return _FUNCTIONS[name](*operands)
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


for _name in "add sub mul truediv floordiv mod pow lshift rshift and_ or_".split():
    setattr(_Number, f"__{_name.rstrip('_')}__", _binary(_name))
    setattr(_Number, f"__r{_name.rstrip('_')}__", _binary(_name, is_reflected=True))
for _name in "eq ne lt le gt ge".split():
    setattr(_Number, f"__{_name}__", _binary(_name))
for _name in "max", "min":
    setattr(_Number, f"__sym_{_name}__", _binary(_name))
for _name in "float", "sqrt":
    setattr(_Number, f"__sym_{_name}__", _unary(_name))
for _name in "neg abs floor ceil trunc".split():
    setattr(_Number, f"__{_name}__", _unary(_name))
for _plain in float, hash, str, repr, format, operator.index, operator.invert, operator.xor:
    setattr(_Number, f"__{_plain.__name__}__", _on_plain_number(_plain))
_Number.__rxor__ = _on_plain_number(operator.xor)  # type: ignore[attr-defined]


class Int(_Number, torch.SymInt):  # type: ignore[misc]
    pass


class Float(_Number, torch.SymFloat):  # type: ignore[misc]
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
