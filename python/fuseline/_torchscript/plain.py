"""A script's arguments and results, between Python's forms and a graph's. This needs no PyTorch.

An object of a scripted class is a dict of its fields, and a member of an enum is a tuple of its
name and its value.
"""

import collections
import enum
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

# What makes a result of each part of a type: its kind, its name, its fields and its parts.
Recipe = tuple[str, str, Sequence[str], list[Any]]


def to_plain(value: Any) -> Any:
    """`value`, in the kinds that a graph takes."""
    if isinstance(value, enum.Enum):
        return value.name, value.value
    if isinstance(value, list | tuple):
        return (tuple if isinstance(value, tuple) else list)(map(to_plain, value))
    if isinstance(value, dict):
        return {key: to_plain(item) for key, item in value.items()}
    return _from_pytorch(value) if sys.modules.get("torch") else value


def _from_pytorch(value: Any) -> Any:
    import torch

    from fuseline import _torch_private as private
    from fuseline._aten import ATEN_CODES

    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        return ATEN_CODES.get(value, value)

    # A PyTorch without TorchScript may lack these classes, so they are known by their names.
    if type(value).__name__ in ("ScriptList", "ScriptDict"):
        return to_plain(dict(value.items()) if hasattr(value, "items") else list(value))
    return to_plain(vars(value)) if private.is_scripted_class(type(value)) else value


@functools.cache
def _named_tuple(name: str, fields: tuple[str, ...]) -> Callable[..., Any]:
    return collections.namedtuple(name.rpartition(".")[2], fields)


def from_plain(value: Any, recipe: Recipe | None) -> Any:
    if recipe is None or value is None:
        return value
    kind, name, fields, parts = recipe
    if kind == "OptionalType":
        return from_plain(value, parts[0])
    if kind == "ListType":
        return [from_plain(item, parts[0]) for item in value]
    if kind == "DictType":
        return {key: from_plain(item, parts[1]) for key, item in value.items()}
    if kind == "TupleType":
        items = tuple(map(from_plain, value, parts))
        return _named_tuple(name, tuple(fields))(*items) if fields else items
    if not sys.modules.get("torch"):
        return value
    from fuseline import _torch_private as private

    known = private.scripted_class_named(name.removeprefix("Enum<").removesuffix(">"))
    if known is None:
        return value
    if kind == "EnumType":
        return known[value[0]]
    made = known.__new__(known)
    vars(made).update(value)
    return made
