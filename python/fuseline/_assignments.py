"""Assignments to modules' attributes during a capture, which `torch.export` does not record."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch import nn

from fuseline._core import Unsupported

_MACHINERY = frozenset(vars(nn.Module()))
_PRIMITIVES = (bool, int, float, str, torch.SymInt, torch.SymFloat, torch.SymBool)


def memory_of(value: object) -> object:
    is_strided = isinstance(value, torch.Tensor) and value.layout == torch.strided
    return value.untyped_storage() if isinstance(value, torch.Tensor) and is_strided else None


def share_memory(a: object, b: object) -> bool:
    return memory_of(a) is not None and memory_of(a) is memory_of(b)


def _attributes(module: nn.Module) -> dict[str, Any]:
    own = {name: value for name, value in vars(module).items() if name not in _MACHINERY}
    if isinstance(module, torch.fx.GraphModule):  # It may generate its code at the first call.
        own = {name: value for name, value in own.items() if isinstance(value, torch.Tensor)}
    return {**own, **module._parameters, **module._buffers}


class _Attribute:
    """An attribute as it was before the call."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self.items = copy.copy(value) if type(value) in (list, dict) else None
        self.leaves = pytree.tree_leaves(value)
        self._memory = [memory_of(leaf) for leaf in self.leaves]  # Keeps the ids below unique.
        self.state = self.state_of(value)

    @staticmethod
    def state_of(value: object) -> list[object]:
        """What a later call could depend on, other than the tensors' elements."""
        return [
            (id(leaf), id(memory_of(leaf)), leaf.shape)
            if isinstance(leaf, torch.Tensor)
            else repr(leaf)
            for leaf in pytree.tree_leaves(value)
            if isinstance(leaf, (torch.Tensor, *_PRIMITIVES))
        ]

    def restore(self, module: nn.Module, name: str) -> None:
        holders: Any = module._buffers, module._parameters
        next((holder for holder in holders if name in holder), vars(module))[name] = self.value
        if self.items is not None:
            self.value.clear()
            (self.value.extend if isinstance(self.value, list) else self.value.update)(self.items)


class Assignments:
    """Turns the assignment of a buffer into a write to it, and refuses other changes of state."""

    def __init__(self, root: nn.Module | None) -> None:
        self._before: dict[nn.Module, dict[str, _Attribute]] = {}
        self._buffers: list[tuple[torch.Tensor, torch.Tensor]] = []
        for module in root.modules() if root is not None else []:
            self._meet(module, ())

    def _meet(self, module: nn.Module, args: object) -> None:
        if module not in self._before:
            self._before[module] = {
                name: _Attribute(value) for name, value in _attributes(module).items()
            }

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Leaves the modules' attributes as they were."""
        lost = []
        try:
            with nn.modules.module.register_module_forward_pre_hook(self._meet):
                yield
        finally:
            for module, before in self._before.items():
                for name, now in _attributes(module).items():
                    old = before.get(name) or _Attribute(None)
                    if old.state == _Attribute.state_of(now):
                        continue
                    if not self._is_derived(module, name, now) and not self._keep(
                        module, name, old.value, now
                    ):
                        lost.append(f"{type(module).__name__}.{name}")
                    old.restore(module, name)
        if lost:
            raise Unsupported(
                f"the call assigns {', '.join(lost)}; only a buffer that keeps its sizes, its "
                "dtype and memory of its own can be state"
            )

    @staticmethod
    def _is_derived(module: nn.Module, name: str, value: object) -> bool:
        """Whether each call sets it anew: by a hook such as weight norm's, or as a list of the
        parameters, as recurrent layers do."""
        if any(getattr(hook, "name", None) == name for hook in module._forward_pre_hooks.values()):
            return True
        parameters = {id(parameter) for parameter in module._parameters.values()}
        return (
            isinstance(value, list)
            and bool(value)
            and all(id(item) in parameters for item in value)
        )

    def _keep(self, module: nn.Module, name: str, old: object, new: object) -> bool:
        if (
            name not in module._buffers
            or not isinstance(old, torch.Tensor)
            or not isinstance(new, torch.Tensor)
        ):
            return False
        others = [
            leaf
            for before in self._before.values()
            for other in before.values()
            if other is not self._before[module][name]
            for leaf in other.leaves
        ]
        is_shared = any(share_memory(leaf, old) or share_memory(leaf, new) for leaf in others)
        if new is old or is_shared or (old.shape, old.dtype) != (new.shape, new.dtype):
            return False
        self._buffers.append((old, new))
        return True

    def write_back(self, results: list[Any]) -> tuple[Any, ...]:
        """Returns `results`, with copies of those that are about to be overwritten."""
        kept = tuple(
            result.clone() if any(share_memory(result, old) for old, _ in self._buffers) else result
            for result in results
        )
        for old, new in self._buffers:
            old.copy_(new.clone())
        return kept
