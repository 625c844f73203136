"""Copies of the large parameters that code reaches through its closures and globals.

A copy can be packed, and serves while the parameter's memory is unwritten. A write through `.data`
moves no version counter, but any write ends the state that a lazy clone leaves memory in. A
parameter that has changed once is an input of later graphs.
"""

import functools
import weakref
from typing import Any, NamedTuple

import torch

from fuseline import _torch_private as private
from fuseline._aten import memory_of
from fuseline._capture.copies import is_ordinary
from fuseline._capture.state import State
from fuseline._core import Lease, Weight, lend

# Packing a smaller parameter outside the module would save less than checking it costs.
_LEAST_WATCHED_BYTES = 16 << 10

# Some reads end that state too. After this many, the parameter is an input.
_MOST_FALSE_ALARMS = 3


# How often any program has put each storage into that state. One that does so after a write must
# not hide the write from another.
_clone_counts: "weakref.WeakKeyDictionary[Any, list[int]]" = weakref.WeakKeyDictionary()


class _Copy(NamedTuple):
    alias: torch.Tensor  # A view of the memory that the parameter had.
    weight: Weight | None
    clones: int
    alarms: int


class OutsideWeights:
    def __init__(self, threads: int | None) -> None:
        self._threads = threads
        self._copies: dict[int, _Copy] = {}  # By the parameter's id.

    def weight_of(self, tensor: torch.Tensor, state: State) -> Weight | None:
        """Has `state` check that the result still stands for `tensor`."""
        is_large = is_ordinary(tensor) and tensor.nbytes >= _LEAST_WATCHED_BYTES
        if not (is_large and type(tensor) is torch.nn.Parameter and tensor.dim() > 1):
            return None
        known = self._copies.get(id(tensor))
        count = _clone_counts.setdefault(memory_of(tensor), [0])
        is_unwritten = private.is_copy_on_write(tensor) and known and known.clones == count[0]
        if known is None or not (is_unwritten and tensor.is_set_to(known.alias)):
            weight, alarms = (known.weight, known.alarms) if known else (None, -1)
            count[0] += not private.is_copy_on_write(tensor)
            weight = self._renewed(tensor, weight, alarms)
            known = self._copies[id(tensor)] = _Copy(tensor.detach(), weight, count[0], alarms + 1)
        if known.weight is not None:
            state.add_result(functools.partial(private.is_copy_on_write, tensor))
            state.add_result(functools.partial(tensor.is_set_to, known.alias))
            state.add_result(functools.partial(count.__getitem__, 0))
        return known.weight

    def _renewed(self, tensor: torch.Tensor, weight: Weight | None, alarms: int) -> Weight | None:
        # Memory that cannot be resized is shared with NumPy, a file or another process.
        memory: Any = memory_of(tensor)
        if alarms >= _MOST_FALSE_ALARMS or not memory.resizable() or memory.is_shared():
            return None
        if alarms < 0:
            weight = Weight(tensor, self._threads)
        elif weight is None or not _has_elements(weight, tensor):
            return None
        try:
            private.lazy_clone(tensor.detach())
        except RuntimeError:
            return None
        return weight

    def make_input(self, tensor: torch.Tensor) -> None:
        self._copies[id(tensor)] = _Copy(tensor.detach(), None, 0, _MOST_FALSE_ALARMS)


def _has_elements(weight: Weight, tensor: torch.Tensor) -> bool:
    lease, copied = Lease(weight), lend(weight)
    is_same = copied.dtype == tensor.dtype and copied.stride() == tensor.stride()
    is_same = is_same and torch.equal(copied, tensor.detach())
    del lease
    return is_same
