"""What one of PyTorch's operators may do, as attributes for the core's alias analysis."""

import functools
from dataclasses import dataclass
from typing import Any

import torch

from fuseline import _torch_private as private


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


def _aliases_unmarked(op: Any) -> bool:
    """A composite may return its argument, as `einsum` does, and an unsafe view does by design."""
    name = op.name()
    if "unsafe" in name or name == "aten::lift" or not private.has_kernel(name):
        return True
    return bool(private.has_kernel_for_key(name, "CompositeImplicitAutograd"))


def written_parameters(op: Any, arguments: dict[str, Any]) -> set[str]:
    """Beyond a schema's marks, batch norm and the like update their statistics when they train."""
    schema = private.schema_of(op)
    info = private.SchemaInfo(schema)
    for name, value in arguments.items():
        if isinstance(value, bool):
            info.add_argument_value(name, value)
    return {parameter.name for parameter in schema.arguments if info.is_mutable(parameter.name)}


def writes_unmarked(op: Any, arguments: dict[str, Any]) -> bool:
    return not private.schema_of(op).is_mutable and bool(written_parameters(op, arguments))


@functools.cache
def effects_of_overload(op: Any) -> Effects:
    schema = private.schema_of(op)
    return Effects(
        str(schema),
        random=torch.Tag.nondeterministic_seeded in op.tags,
        resizes=torch.Tag.inplace_view in op.tags,
        aliases=not schema.is_mutable and _aliases_unmarked(op),
        gives_tensor=[str(result.type) for result in schema.returns] == ["Tensor"],
    )


def attributes_of(op: Any, arguments: dict[str, Any]) -> dict[str, str | int]:
    """Without a schema, a node may do anything."""
    return {} if writes_unmarked(op, arguments) else effects_of_overload(op).attributes()
