"""A number of a recorded graph, with the methods that PyTorch's C++ asks of a symbolic number."""

import functools
import math
import operator
import sys
import types
from collections.abc import Callable
from typing import Any

from fuseline._capture.frames import CallSite
from fuseline._core import Recorded, Recorder, Unsupported

# The names of functions, which Python's `operator` and the graph builder share.
DIVISIONS = "truediv", "floordiv", "mod"
ARITHMETIC = *DIVISIONS, "add", "sub", "mul", "pow", "lshift", "rshift", "and_", "or_"
COMPARISONS = "eq", "ne", "lt", "le", "gt", "ge"

FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in (*ARITHMETIC, *COMPARISONS, "neg", "not_")},
    **{function.__name__: function for function in (abs, max, min, round, float)},
    **{function.__name__: function for function in (math.floor, math.ceil, math.trunc, math.sqrt)},
}


class NumberRecorder(Recorder):
    """`torch.tensor(n)` asks for a plain number. That is noted instead of relied on, since the
    tensor can then be made in the graph."""

    def __init__(self, earlier: Recorder | None) -> None:
        super().__init__(earlier)
        self._literal_call: CallSite | None = None
        self._literal_parts: list[Node] = []

    def expect_literal(self, frame: types.FrameType) -> None:
        self._literal_call, self._literal_parts = CallSite.of(frame), []

    def note_literal_part(self, node: "Node", frame: types.FrameType) -> bool:
        is_for_literal = self._literal_call == CallSite.of(frame)
        if is_for_literal:
            self._literal_parts.append(node)
        return is_for_literal

    def take_literal_parts(self) -> list["Node"]:
        parts, self._literal_call, self._literal_parts = self._literal_parts, None, []
        return parts


class Node:
    """Without a `value`, it is a constant. `hint` is the number in the call that is recorded."""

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
        is_for_literal = self.recorder.note_literal_part(self, sys._getframe(1))
        return self.hint if is_for_literal else self.pinned()

    def constant(self, value: Any) -> "Node":
        return Node(self.recorder, None, value)

    def apply(self, name: str, *others: "Node") -> "Node":
        operands = self, *others
        if name in DIVISIONS and others[0].value is not None:
            others[0].apply("ne", self.constant(0)).pinned()
        hint = FUNCTIONS[name](*(operand.hint for operand in operands))
        # Slicing compares each index with the largest int.
        is_unbounded = name == "le" and self.is_int() and others[0].operand == sys.maxsize
        if is_unbounded or all(operand.value is None for operand in operands):
            return self.constant(hint)
        if not self._has_node(name, operands, hint):
            for operand in operands:
                operand.pinned()
            return self.constant(hint)
        value = self.recorder.number(name, [operand.operand for operand in operands])
        if self.recorder.example(value) != hint and hint == hint:
            raise Unsupported(f"{name} of dynamic numbers would not give Python's result")
        return Node(self.recorder, value, hint)

    def _has_node(self, name: str, operands: tuple["Node", ...], hint: Any) -> bool:
        """Whether the graph computes this as Python does, also for other values."""
        numbers = [hint, *(operand.hint for operand in operands)]
        if any(
            type(x) is complex or (type(x) is int and not -(2**63) < x < 2**63) for x in numbers
        ):
            return False
        if name in ("floordiv", "mod"):
            return all(type(x) is int for x in numbers)
        if name in ("max", "min"):
            return all(type(x) is type(hint) for x in numbers)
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
    **{name: name for name in FUNCTIONS},
    **{f"sym_{name}": name for name in ("max", "min", "float", "sqrt")},
    **{"sym_and": "and_", "sym_or": "or_", "sym_not": "not_", "sym_int": "trunc"},
    **{"int_truediv": "truediv", "float_truediv": "truediv", "int_floordiv": "floordiv"},
    **{"float_pow": "pow", "pow_by_natural": "pow"},
}
for _method, _function in _SYNONYMS.items():
    setattr(Node, _method, _node_method(_function))
