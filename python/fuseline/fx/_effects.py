"""What a call in an FX graph may do, as the attributes that the core's alias analysis reads."""

import functools
import inspect
import operator
from collections.abc import Hashable
from typing import Any

import torch
from torch import fx

from fuseline import _torch_private as private
from fuseline._operator_effects import Effects, effects_of_overload, writes_unmarked

_FRESH = "fx::call(...) -> Tensor"
_WRITES_FIRST = "fx::call(Tensor(a!) self, ...) -> Tensor(a!)"

_ARITHMETIC_NAMES = "add sub mul truediv floordiv mod pow matmul lshift rshift and or xor"
_ARITHMETIC = {getattr(operator, f"__{name}__") for name in _ARITHMETIC_NAMES.split()}
_ARITHMETIC |= {operator.neg, operator.invert, operator.abs, operator.eq, operator.ne}
_ARITHMETIC |= {operator.lt, operator.le, operator.gt, operator.ge}
_UPDATES = {getattr(operator, f"i{name}") for name in _ARITHMETIC_NAMES.split()}
_UPDATES |= {operator.setitem}
_CONVERSIONS = {"float", "double", "half", "bfloat16", "long", "int", "bool"}


def _tensor_overloads(packet: Any) -> list[Any]:
    """The overloads that a call without `out=` can reach."""
    return [
        op
        for op in (getattr(packet, name) for name in packet.overloads())
        if "Tensor" in str(private.schema_of(op)).partition("(")[2]
        and not any(parameter.is_out for parameter in private.schema_of(op).arguments)
    ]


@functools.cache
def _of_packet(packet: Any) -> Effects | None:
    """What any overload may do, since the graph does not say which one runs."""
    overloads = _tensor_overloads(packet)
    written = {
        (index, str(parameter.type))
        for op in overloads
        for index, parameter in enumerate(private.schema_of(op).arguments)
        if parameter.is_write
    }
    is_opaque = any(
        not private.schema_of(op).returns or writes_unmarked(op, {}) for op in overloads
    )
    if not overloads or is_opaque or written - {(0, "Tensor")}:
        return None

    each = [effects_of_overload(op) for op in overloads]
    readers = [op for op in overloads if not private.schema_of(op).is_mutable]
    views = any(result.alias_info for op in readers for result in private.schema_of(op).returns)
    return Effects(
        _WRITES_FIRST if written else _FRESH,
        random=any(effects.random for effects in each),
        resizes=any(effects.resizes for effects in each),
        aliases=views or any(effects.aliases for effects in each),
        gives_tensor=all(effects.gives_tensor for effects in each),
    )


def _of_name(name: str) -> Effects | None:
    packet = getattr(torch.ops.aten, name, None)
    return _of_packet(packet) if isinstance(packet, private.OpOverloadPacket) else None


def _of_functional(node: fx.Node, function: Any) -> Effects | None:
    """Only element-wise wrappers are trusted: `embedding`, for one, may write its weight."""
    packet = getattr(torch.ops.aten, function.__name__, None)
    if not isinstance(packet, private.OpOverloadPacket):
        return None
    given = dict(zip(inspect.signature(function).parameters, node.args, strict=False))
    is_pointwise = all(torch.Tag.pointwise in op.tags for op in _tensor_overloads(packet))
    if not is_pointwise or {**given, **node.kwargs}.get("inplace", False) is not False:
        return None
    return _of_packet(packet)


def _of_function(node: fx.Node, are_tensors: list[bool]) -> Effects | None:
    target: Any = node.target
    name = getattr(target, "__name__", "")
    if isinstance(target, private.OpOverloadPacket):
        return _of_packet(target)
    if target in (operator.getitem, operator.pos, getattr):
        return Effects(_FRESH, aliases=True)
    if target in _ARITHMETIC:
        # Without a tensor this may join or repeat lists, whose items it then shares.
        return Effects(_FRESH, aliases=not any(are_tensors), gives_tensor=any(are_tensors))
    if target in _UPDATES:
        return Effects(_WRITES_FIRST, gives_tensor=True) if are_tensors[0] else None

    builtins = private.torch_functions, private.nn_functions
    if any(getattr(owner, name, None) is target for owner in builtins):
        return _of_name(name)
    if getattr(torch.nn.functional, name, None) is target and inspect.isfunction(target):
        return _of_functional(node, target)
    return None


def effects_of(node: fx.Node, are_tensors: list[bool]) -> Effects | None:
    """None if the call may do anything. `are_tensors` is about its positional arguments."""
    target: Any = node.target
    if node.op == "call_module" or not isinstance(target, Hashable):
        return None
    if target in private.side_effectful_functions and target not in _UPDATES:
        return None
    if isinstance(target, private.OpOverload):
        names = (parameter.name for parameter in private.schema_of(target).arguments)
        arguments = {**dict(zip(names, node.args, strict=False)), **node.kwargs}
        return None if writes_unmarked(target, arguments) else effects_of_overload(target)
    if node.kwargs.get("out") is not None or node.kwargs.get("requires_grad"):
        return None

    if node.op == "call_function":
        effects = _of_function(node, are_tensors)
    elif target in _CONVERSIONS:
        effects = Effects(_FRESH, aliases=True, gives_tensor=True)
    else:
        effects = _of_name(str(target)) if hasattr(torch.Tensor, str(target)) else None
    if effects is None or (effects.schema == _WRITES_FIRST and not node.args):
        return None
    return effects
