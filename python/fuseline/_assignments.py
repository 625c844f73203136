"""Assignments to modules' attributes during a capture, which `torch.export` does not record."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from fuseline._core import Unsupported


def share_memory(a: object, b: object) -> bool:
    """Whether both are strided tensors on one storage."""
    if not isinstance(a, torch.Tensor) or not isinstance(b, torch.Tensor):
        return False
    return a.layout == b.layout == torch.strided and a.untyped_storage() is b.untyped_storage()


def _attributes(module: nn.Module) -> dict[str, Any]:
    return {**vars(module), **module._parameters, **module._buffers}


class Assignments:
    """Turns the assignment of a buffer into a write to it, and reports the others."""

    def __init__(self, root: nn.Module | None) -> None:
        self._before = {module: _attributes(module) for module in (root.modules() if root else [])}
        self._buffers: list[tuple[torch.Tensor, torch.Tensor]] = []

    def _meet(self, module: nn.Module, args: object) -> None:
        if module not in self._before:
            self._before[module] = _attributes(module)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Leaves each attribute that held a tensor or a number as it was."""
        lost: list[str] = []
        try:
            with nn.modules.module.register_module_forward_pre_hook(self._meet):
                yield
        finally:
            for module, before in self._before.items():
                for name, now in _attributes(module).items():
                    lost += self._undo(module, name, before.get(name), now)
        if lost:
            raise Unsupported(
                f"the call assigns {', '.join(lost)}; only a buffer that keeps its sizes and dtype "
                "can be state"
            )

    def _undo(self, module: nn.Module, name: str, old: object, new: object) -> list[str]:
        path = f"{type(module).__name__}.{name}"
        if new is old or (type(old) in (int, float) and type(new) is type(old) and new == old):
            return []
        if not isinstance(old, torch.Tensor) and type(old) not in (int, float):
            if isinstance(new, torch.Tensor):
                setattr(module, name, old)
                warnings.warn(f"the compiled program does not assign {path}", stacklevel=1)
            return []

        holder: Any = next(
            (held for held in (module._buffers, module._parameters) if name in held), vars(module)
        )
        holder[name] = old
        if (
            holder is module._buffers
            and isinstance(old, torch.Tensor)
            and isinstance(new, torch.Tensor)
            and (old.shape, old.dtype) == (new.shape, new.dtype)
        ):
            self._buffers.append((old, new))
            return []
        return [path]

    def write_back(self, results: list[Any]) -> tuple[Any, ...]:
        """Returns `results`, with copies of those that are about to be overwritten."""
        kept = tuple(
            result.clone() if any(share_memory(result, old) for old, _ in self._buffers) else result
            for result in results
        )
        for old, new in [(old, new.clone()) for old, new in self._buffers]:
            old.copy_(new)
        return kept
