"""AOTAutograd removes writes for the way in which its examples overlap, and has no guard on it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fuseline import _torch_private as private
from fuseline._aten import is_plain
from fuseline._core import Unsupported
from fuseline._dynamo.traced import picker, report_refusal

_Function = Callable[..., Any]

_memory = torch.Tensor.untyped_storage


def _reach(tensor: torch.Tensor) -> range:
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    count = 1 + sum((size - 1) * stride for size, stride in steps) if tensor.numel() else 0
    return range(tensor.data_ptr(), tensor.data_ptr() + count * tensor.itemsize)


def _overlaps(tensors: Sequence[torch.Tensor], written: list[int]) -> list[object]:
    """How each written tensor lies to the others within its reach."""
    if len(set(map(_memory, tensors))) == len(tensors):
        return []
    found: list[object] = []
    for place in written:
        target, reach = tensors[place], _reach(tensors[place])
        for other, x in enumerate(tensors):
            if x is target or _memory(x) is not _memory(target):
                continue
            if max(reach.start, _reach(x).start) < min(reach.stop, _reach(x).stop):
                layouts = [(each.shape, each.stride()) for each in (target, x)]
                found.append((place, other, x.data_ptr() - reach.start, layouts))
    return found


def for_traced_overlaps(
    compiled: _Function, in_pytorch: _Function, examples: Sequence[Any], *, strict: bool
) -> _Function:
    """Gives `in_pytorch` the calls whose written inputs do not overlap as the examples do."""
    metadata = private.TracingContext.get().fw_metadata
    writes = [each.mutates_data for each in metadata.input_info]
    if not any(writes):
        return compiled
    if len(writes) != len(examples):  # AOTAutograd has merged some inputs, or taken some apart.
        writes = [True] * len(examples)
    places = [
        place
        for place, x in enumerate(examples)
        if type(x) in (torch.Tensor, torch.nn.Parameter) and is_plain(x)
    ]
    pick, written = picker(places), [index for index, place in enumerate(places) if writes[place]]
    traced, has_warned = _overlaps(pick(examples), written), False

    def call(*args: Any) -> Any:
        nonlocal has_warned
        if _overlaps(pick(args), written) == traced:
            return compiled(*args)
        if not has_warned:
            report_refusal(Unsupported("its inputs overlap in a new way"), strict=strict)
            has_warned = True
        return in_pytorch(*args)

    return call
