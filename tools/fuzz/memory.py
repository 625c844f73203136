"""Copies of a call's arguments that keep their strides and overlap, perhaps on guard pages."""

import ctypes
import mmap
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch

_libc = ctypes.CDLL(None)


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    """The tensors in nested lists and tuples."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)


def map_tensors(function: Callable[[torch.Tensor], Any], value: Any) -> Any:
    """`value`, with `function` applied to each tensor in it."""
    if isinstance(value, list | tuple):
        return [map_tensors(function, item) for item in value]
    return function(value) if isinstance(value, torch.Tensor) else value


def storage_of(tensor: torch.Tensor) -> int:
    """A number that is equal for tensors that share their storage."""
    return int(tensor.untyped_storage()._cdata)


def whole_storage(tensor: torch.Tensor) -> torch.Tensor:
    """All elements of the tensor's storage, also those between its own."""
    return tensor.as_strided([tensor.untyped_storage().nbytes() // tensor.element_size()], [1], 0)


def differs(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Which elements differ. Zeros have their signs, and all NaNs are one."""
    if not a.is_floating_point():
        return a != b
    return ((a != b) | (a.signbit() != b.signbit())) & ~(a.isnan() & b.isnan())


def copied(arguments: Any) -> Any:
    """A copy in which each storage holds no more than the span of its tensors."""
    return _relocate(arguments, torch.clone)


def fenced(arguments: Any, at_end: bool) -> Any:
    """A copy of one or more tensors, each storage ending or starting at a page that faults."""

    def place(elements: torch.Tensor) -> torch.Tensor:
        page, size = mmap.PAGESIZE, elements.nbytes
        inner = -(-size // page) * page
        memory = mmap.mmap(-1, inner + 2 * page, flags=mmap.MAP_PRIVATE)
        start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        for fence in (start, start + page + inner):
            if _libc.mprotect(ctypes.c_void_p(fence), page, 0) != 0:
                raise OSError("cannot protect a page")
        offset = page + (inner - size if at_end else 0)
        flat = torch.frombuffer(memory, dtype=elements.dtype, count=len(elements), offset=offset)
        return flat.copy_(elements)

    return _relocate(arguments, place)


def _relocate(arguments: Any, place: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    sharers = defaultdict(list)
    for tensor in tensors_in(arguments):
        if tensor.numel() > 0:
            sharers[storage_of(tensor)].append(tensor)

    moved = {}
    for storage, tensors in sharers.items():
        start = min(int(tensor.storage_offset()) for tensor in tensors)
        end = max(_end_of(tensor) for tensor in tensors)
        moved[storage] = place(whole_storage(tensors[0])[start:end]), start

    def move(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.numel() == 0:
            return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)
        flat, start = moved[storage_of(tensor)]
        return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset() - start)

    return map_tensors(move, arguments)


def _end_of(tensor: torch.Tensor) -> int:
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return int(tensor.storage_offset()) + 1 + sum((size - 1) * stride for size, stride in steps)
