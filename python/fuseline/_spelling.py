"""Spells calls that PyTorch's tracers lose as others of the same meaning."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_READ_OF_DATA = vars(torch._C.TensorBase)["data"].__get__
_INDEXING = torch.Tensor.__getitem__, torch.Tensor.__setitem__
_INTEGERS = torch.int8, torch.int16, torch.int32, torch.int64


def _is_scalar_index(item: object) -> bool:
    return isinstance(item, torch.Tensor) and item.dim() == 0 and item.dtype in _INTEGERS


def _dims_indexed_by(item: Any) -> int:
    """A mask indexes as many as it has."""
    depth = 0
    while isinstance(item, list | tuple) and item:
        item, depth = item[0], depth + 1
    if isinstance(item, bool) or str(getattr(item, "dtype", "")).endswith(("bool", "uint8")):
        return depth + getattr(item, "ndim", 0)
    return 0 if item is None or item is ... else 1


def _selected(tensor: torch.Tensor, items: tuple[Any, ...]) -> tuple[torch.Tensor, tuple[Any, ...]]:
    """Applies the indices that are tensors of no dimensions, and returns the others."""
    unindexed = tensor.dim() - sum(map(_dims_indexed_by, items))
    dim = 0
    for item in items:
        if _is_scalar_index(item):
            tensor = tensor.select(dim, item.item())
        else:
            dim += unindexed if item is ... else _dims_indexed_by(item)
    return tensor, tuple(item for item in items if not _is_scalar_index(item))


class Spelling(TorchFunctionMode):
    """Reads `x.data` as `x.detach()`, and `x[i]` as a `select` if `i` is a scalar tensor."""

    has_read_offset = False  # A tracer bakes that in, and leaves no sign of it.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.storage_offset:
            self.has_read_offset = True
        if func == _READ_OF_DATA:
            return args[0].detach()
        if func in _INDEXING:
            items = args[1] if isinstance(args[1], tuple) else (args[1],)
            if any(map(_is_scalar_index, items)):
                args = (*_selected(args[0], items), *args[2:])
        return func(*args, **(kwargs or {}))
