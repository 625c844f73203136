"""What a call in an FX graph may do, as the attributes that the core's alias analysis reads."""

import functools
import inspect
import operator
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload, OpOverloadPacket

_FRESH = "fx::call(...) -> Tensor"
_WRITES_FIRST = "fx::call(Tensor(a!) self, ...) -> Tensor(a!)"

_ARITHMETIC_NAMES = "add sub mul truediv floordiv mod pow matmul lshift rshift and or xor"
_ARITHMETIC = {getattr(operator, f"__{name}__") for name in _ARITHMETIC_NAMES.split()}
_ARITHMETIC |= {operator.neg, operator.invert, operator.abs, operator.eq, operator.ne}
_ARITHMETIC |= {operator.lt, operator.le, operator.gt, operator.ge}
_UPDATES = {getattr(operator, f"i{name}") for name in _ARITHMETIC_NAMES.split()}
_UPDATES |= {operator.setitem}
_CONVERSIONS = {"float", "double", "half", "bfloat16", "long", "int", "bool"}


@dataclass(frozen=True)
class Effects:
    """A schema, and what its marks cannot say."""

    schema: str
    random: bool = False
    resizes: bool = False
    aliases: bool = False
    gives_tensor: bool = False

    def attributes(self) -> dict[str, str | int]:
        flags = {"random": self.random, "resizes": self.resizes, "aliases": self.aliases}
        return {"schema": self.schema, **{name: 1 for name, flag in flags.items() if flag}}


def _aliases_unmarked(op: OpOverload) -> bool:
    """A composite may return its argument, as `einsum` does, and an unsafe view does by design."""
    name = op.name()
    if "unsafe" in name or name == "aten::lift" or not torch._C._dispatch_has_kernel(name):
        return True
    return torch._C._dispatch_has_kernel_for_dispatch_key(name, "CompositeImplicitAutograd")


def written_parameters(op: OpOverload, arguments: dict[str, Any]) -> set[str]:
    """Beyond a schema's marks, batch norm and its kin update their statistics when they train."""
    info: Any = torch._C._SchemaInfo(op._schema)
    for name, value in arguments.items():
        if isinstance(value, bool):
            info.add_argument_value(name, value)
    return {parameter.name for parameter in op._schema.arguments if info.is_mutable(parameter.name)}


def _writes_unmarked(op: OpOverload, arguments: dict[str, Any]) -> bool:
    return not op._schema.is_mutable and bool(written_parameters(op, arguments))


@functools.cache
def _of_overload(op: OpOverload) -> Effects:
    results = op._schema.returns
    return Effects(
        str(op._schema),
        random=torch.Tag.nondeterministic_seeded in op.tags,
        resizes=torch.Tag.inplace_view in op.tags,
        aliases=not op._schema.is_mutable and _aliases_unmarked(op),
        gives_tensor=[str(result.type) for result in results] == ["Tensor"],
    )


def _tensor_overloads(packet: OpOverloadPacket) -> list[OpOverload]:
    """Those that a call without `out=` can reach."""
    return [
        op
        for op in (getattr(packet, name) for name in packet.overloads())
        if "Tensor" in str(op._schema).partition("(")[2]
        and not any(parameter.is_out for parameter in op._schema.arguments)
    ]


@functools.cache
def _of_packet(packet: OpOverloadPacket) -> Effects | None:
    """What any overload may do, since the graph does not say which one runs."""
    overloads = _tensor_overloads(packet)
    written = {
        (index, str(parameter.type))
        for op in overloads
        for index, parameter in enumerate(op._schema.arguments)
        if parameter.is_write
    }
    is_opaque = any(not op._schema.returns or _writes_unmarked(op, {}) for op in overloads)
    if not overloads or is_opaque or written - {(0, "Tensor")}:
        return None

    each = [_of_overload(op) for op in overloads]
    readers = [op for op in overloads if not op._schema.is_mutable]
    views = any(result.alias_info for op in readers for result in op._schema.returns)
    return Effects(
        _WRITES_FIRST if written else _FRESH,
        random=any(effects.random for effects in each),
        resizes=any(effects.resizes for effects in each),
        aliases=views or any(effects.aliases for effects in each),
        gives_tensor=all(effects.gives_tensor for effects in each),
    )


def _of_name(name: str) -> Effects | None:
    packet = getattr(torch.ops.aten, name, None)
    return _of_packet(packet) if isinstance(packet, OpOverloadPacket) else None


def _of_functional(node: fx.Node, function: Any) -> Effects | None:
    """Only element-wise wrappers are trusted: `embedding`, for one, may write its weight."""
    packet = getattr(torch.ops.aten, function.__name__, None)
    if not isinstance(packet, OpOverloadPacket):
        return None
    given = dict(zip(inspect.signature(function).parameters, node.args, strict=False))
    is_pointwise = all(torch.Tag.pointwise in op.tags for op in _tensor_overloads(packet))
    if not is_pointwise or {**given, **node.kwargs}.get("inplace", False) is not False:
        return None
    return _of_packet(packet)


def _of_function(node: fx.Node, are_tensors: list[bool]) -> Effects | None:
    target: Any = node.target
    name = getattr(target, "__name__", "")
    if isinstance(target, OpOverloadPacket):
        return _of_packet(target)
    if target in (operator.getitem, operator.pos, getattr):
        return Effects(_FRESH, aliases=True)
    if target in _ARITHMETIC:
        # Without a tensor this may join or repeat lists, whose items it then shares.
        return Effects(_FRESH, aliases=not any(are_tensors), gives_tensor=any(are_tensors))
    if target in _UPDATES:
        return Effects(_WRITES_FIRST, gives_tensor=True) if are_tensors[0] else None

    builtins = torch._C._VariableFunctions, torch._C._nn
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
    if target in fx.node._side_effectful_functions and target not in _UPDATES:
        return None
    if isinstance(target, OpOverload):
        names = (parameter.name for parameter in target._schema.arguments)
        arguments = {**dict(zip(names, node.args, strict=False)), **node.kwargs}
        return None if _writes_unmarked(target, arguments) else _of_overload(target)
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
