"""`Program.build`."""

from __future__ import annotations

import dataclasses
import json
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

from fuseline import _core
from fuseline._program.options import Options

Bounds: TypeAlias = "Mapping[str, int] | int | None"


class Built(NamedTuple):
    """What a built model holds and needs."""

    plans: int
    weight_bytes: int
    context_bytes: int
    stack_bytes: int
    notes: list[str]  # On sizes within the bounds that the library does not serve.


class Standalone(NamedTuple):
    """A graph that needs no Python, with a value for each input by its name."""

    graph: _core.Graph
    examples: dict[str, Any]
    calling: dict[str, Any]  # What `Model::calling` in C++ says of its result.


def _by_name(bounds: Bounds, argument: str) -> dict[str, int]:
    named = dict(bounds) if isinstance(bounds, Mapping) else {} if bounds is None else {"": bounds}
    for name, value in named.items():
        if not (isinstance(name, str) and isinstance(value, int) and abs(value) < 2**63):
            raise _core.InvalidProgram(f"{argument} must be an int, or ints by name, not {bounds}")
    return named


def build_library(
    model: Standalone,
    folder: str | os.PathLike[str],
    name: str,
    least: Bounds,
    most: Bounds,
    target: str | None,
    cpu: str | None,
    options: Options,
) -> Built:
    bounds = _by_name(least, "min"), _by_name(most, "max")
    plans, weights, context, stack, notes = _core.build(
        model.graph,
        folder,
        name,
        *bounds,
        model.examples,
        json.dumps(model.calling),
        target or "",
        cpu or "",
        options,
    )
    return Built(plans, weights, context, stack, [note.decode(errors="replace") for note in notes])


@dataclasses.dataclass
class _Outline:
    dtype: Any
    shape: tuple[int, ...]


def _mapped(change: Callable[[Any], Any], value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(_mapped(change, item) for item in value)
    if type(value) is dict:
        return {key: _mapped(change, item) for key, item in value.items()}
    return change(value)


def outline(value: Any) -> Any:
    """`value`, with only the dtypes and sizes of its tensors, so that it keeps no memory alive."""
    return _mapped(lambda x: _Outline(x.dtype, x.shape) if hasattr(x, "__dlpack__") else x, value)


def filled(value: Any) -> Any:
    """`value`, with a tensor of zeros for each that is only described."""

    def zeros(form: _Outline) -> Any:
        library = sys.modules["numpy" if hasattr(form.dtype, "kind") else "torch"]
        return library.zeros(form.shape, dtype=form.dtype)

    return _mapped(lambda x: zeros(x) if isinstance(x, _Outline) else x, value)
