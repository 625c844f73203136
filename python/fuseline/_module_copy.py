"""Copies a module around other tensors, so that a program does not keep the user's alive."""

import collections
import copy
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import fx, nn

_MAPPINGS = (dict, collections.OrderedDict)


def copy_module(root: nn.Module, replace: Callable[[torch.Tensor], torch.Tensor]) -> nn.Module:
    """Submodules, their plain containers and their bound methods are copied, and each tensor in
    them is replaced. Unlike `copy.deepcopy` it shares all other objects, and so cannot fail."""
    copies: dict[int, Any] = {}

    def visit(value: Any) -> Any:
        if id(value) in copies:
            return copies[id(value)]
        if type(value) in (torch.Tensor, nn.Parameter):
            return copies.setdefault(id(value), replace(value))
        if isinstance(value, types.MethodType) and id(value.__self__) in copies:
            return types.MethodType(value.__func__, copies[id(value.__self__)])
        if isinstance(value, fx.Graph):
            return copy.deepcopy(value)  # The original holds its module.
        if type(value) is tuple:
            return tuple(map(visit, value))
        if type(value) is list:
            items: list[Any] = copies.setdefault(id(value), [])
            items.extend(map(visit, value))
            return items
        if type(value) in _MAPPINGS:
            mapping = copies[id(value)] = type(value)()
            mapping.update({key: visit(item) for key, item in value.items()})
            return mapping
        # A script keeps its tensors in C++.
        if isinstance(value, nn.Module) and type(value._parameters) in _MAPPINGS:
            module = copies[id(value)] = object.__new__(type(value))
            vars(module).update({name: visit(item) for name, item in vars(value).items()})
            return module
        return value

    module: nn.Module = visit(root)
    return module
