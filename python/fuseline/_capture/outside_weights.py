"""Makes weights of the tensors that code reaches outside a program's own copy of its module.

A weight lies on a lazy clone of its tensor, so it takes no memory. A write through `.data` moves no
version counter, but any write first gives the tensor new memory, and leaves the old to the clone.
"""

import ctypes
from collections.abc import Container
from typing import Any, NamedTuple

import torch

from fuseline import _torch_private as private
from fuseline._aten import memory_of
from fuseline._capture.copies import is_ordinary
from fuseline._capture.state import Fact, State
from fuseline._core import Weight, Window, share

# Packing a smaller parameter outside the module would save less than checking it costs.
_LEAST_WATCHED_BYTES = 16 << 10

# Some reads give a tensor new memory too. After this many, such a parameter is an input.
_MOST_FALSE_ALARMS = 3


class _Watched(NamedTuple):
    tensor: torch.Tensor
    window: Window
    clone: torch.Tensor  # While it lives, no other elements can come to lie in that window.
    weight: Weight
    false_alarms: int

    def is_untouched(self) -> bool:
        return self.window.is_that_of(self.tensor)

    def has_same_elements(self) -> bool:
        before, now = share(self.weight), self.tensor.detach()
        is_alike = now.is_cpu and now.dtype == before.dtype and now.stride() == before.stride()
        return is_alike and torch.equal(now, before)


class OutsideWeights:
    """A large parameter is a weight until it changes. The tensors whose ids are `owned`, which are
    those of an accelerated module, are weights at any size, and again after each change."""

    def __init__(self, owned: Container[int] = ()) -> None:
        self._owned = owned
        self._watched: dict[int, _Watched] = {}  # By the tensor's id.
        self._inputs: dict[int, torch.Tensor] = {}  # Those that stay inputs, by their ids.
        self.unwatched: set[int] = set()  # The ids of those whose writes could not be noticed.

    def weight_of(self, tensor: torch.Tensor, state: State) -> Weight | None:
        """Has `state` check that the result still stands for `tensor`."""
        if id(tensor) in self._inputs or not is_ordinary(tensor):
            return None
        is_matrix = type(tensor) is torch.nn.Parameter and tensor.dim() > 1
        if id(tensor) not in self._owned and not (
            is_matrix and tensor.nbytes >= _LEAST_WATCHED_BYTES
        ):
            return None
        watched = self._watched.get(id(tensor))
        if watched is None or not watched.is_untouched():
            watched = self._watch(tensor)
        if watched is None:
            return None
        if id(watched) not in state.seen:
            state.seen[id(watched)] = watched
            state.add_window(tensor, watched.window)
            state.facts.append(Fact(None, watched, None))
        return watched.weight

    def make_input(self, tensor: torch.Tensor) -> None:
        self._watched.pop(id(tensor), None)
        self._inputs[id(tensor)] = tensor

    def is_any_touched(self) -> bool:
        return not all(map(_Watched.is_untouched, list(self._watched.values())))

    def forget_changed(self, present: Container[int]) -> bool:
        """Lets go of the weights whose tensors have changed, or whose ids were owned and are no
        longer `present`. Returns whether there were any."""
        count = len(self._watched)
        self._watched = {
            key: each
            for key, each in self._watched.items()
            if key in present or key not in self._owned
            if each.is_untouched() or each.has_same_elements()
        }
        return len(self._watched) < count

    def _watch(self, tensor: torch.Tensor) -> _Watched | None:
        earlier = self._watched.pop(id(tensor), None)
        same = earlier if earlier is not None and earlier.has_same_elements() else None
        false_alarms = same.false_alarms + 1 if same else 0
        if id(tensor) not in self._owned and (
            earlier is not same or false_alarms > _MOST_FALSE_ALARMS
        ):
            self.make_input(tensor)
            return None
        if (clone := _lazy_clone(tensor)) is None:
            self.unwatched.add(id(tensor))
            return None
        weight = same.weight if same else _weight_on(clone)
        watched = self._watched[id(tensor)] = _Watched(
            tensor, Window(clone), clone, weight, false_alarms
        )
        return watched


def _lazy_clone(tensor: torch.Tensor) -> torch.Tensor | None:
    # Memory that cannot be resized is shared with NumPy, a file or another process.
    memory: Any = memory_of(tensor)
    if not memory.resizable() or memory.is_shared():
        return None
    try:
        clone: torch.Tensor = private.lazy_clone(tensor.detach())
    except RuntimeError:
        return None
    return clone


def _weight_on(clone: torch.Tensor) -> Weight:
    """Exporting the clone itself would count as a write, and copy it."""
    size = clone.untyped_storage().nbytes() // clone.itemsize * clone.itemsize
    start = Window(clone).address - int(clone.storage_offset()) * clone.itemsize
    memory = (ctypes.c_byte * size).from_address(start)
    elements = torch.frombuffer(memory, dtype=clone.dtype)
    window = clone.shape, clone.stride(), clone.storage_offset()
    return Weight.without_copy(elements.as_strided(*window), clone)
