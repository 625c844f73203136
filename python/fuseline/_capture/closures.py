"""`copy.deepcopy` shares functions. This copies those that close over a part of a module."""

import types
from typing import Any

import torch

from fuseline._capture.state import State


def rebind_closures(original: State, memo: dict[int, Any]) -> list[tuple[types.CellType, Any]]:
    """A function that closes over a part of the module is to close over the copy of that part.
    Returns the new cells, each with the object whose copy belongs in it."""
    cells: dict[int, tuple[types.CellType, Any]] = {}
    visiting: set[int] = set()

    def is_part(value: Any) -> bool:
        if isinstance(value, types.MethodType):
            return is_part(value.__self__)
        if isinstance(value, types.FunctionType):
            return rebind(value)
        is_copied = memo.get(id(value)) is not value and not callable(value)
        is_module = isinstance(value, torch.nn.Module)
        return id(value) in original.seen and (is_module or is_copied)

    def new_cell(cell: types.CellType) -> types.CellType:
        try:
            held = cell.cell_contents
        except ValueError:
            return cell
        if not is_part(held):
            return cell
        return cells.setdefault(id(cell), (types.CellType(), held))[0]

    def rebind(function: types.FunctionType) -> bool:
        if id(function) not in visiting and function.__closure__:
            visiting.add(id(function))
            closure = tuple(map(new_cell, function.__closure__))
            if any(new is not old for new, old in zip(closure, function.__closure__, strict=True)):
                code, defaults = function.__code__, function.__defaults__
                made = types.FunctionType(code, function.__globals__, None, defaults, closure)
                made.__kwdefaults__ = function.__kwdefaults__
                vars(made).update(vars(function))
                memo[id(function)] = made
        return id(function) in memo

    for value in original.borders.values():
        if isinstance(value, types.FunctionType):
            rebind(value)
    return list(cells.values())
