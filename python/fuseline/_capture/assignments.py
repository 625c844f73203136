"""`self.state = f(self.state)` becomes a write to the old tensor, which a graph can repeat.

That is sound only if nothing else can see the old tensor, and the new one is like it.
"""

from typing import Any

import torch

from fuseline._capture.changes import Change
from fuseline._capture.recording import Recording
from fuseline._capture.state import State


class Assignments:
    def __init__(self, recording: Recording, own_state: State, is_standalone: bool) -> None:
        """A standalone graph has its own copy of the tensors outside the module too."""
        self._recording, self._own_state, self._is_standalone = recording, own_state, is_standalone

    def split(self, changes: list[Change]) -> tuple[list[Change], list[Change]]:
        """The `changes` that a graph can make too, and the others."""
        writes, others = list[Change](), list[Change]()
        roots: set[int] = set()  # Two attributes that are given one tensor would have to share it.
        for change in changes:
            (writes if self._is_write(change, roots) else others).append(change)
        return writes, others

    def _is_write(self, change: Change, roots: set[int]) -> bool:
        old, new, own = change.old, change.new, self._recording.own
        if not (change.assigns_tensor and torch.is_tensor(old)) or new.is_nested:
            return False
        if change.is_recomputed:
            return True
        root = self._recording.tensors.root_of(new)
        if root.id in roots:
            return False
        roots.add(root.id)
        viewed = self._recording.tensors.root_tensor(root)
        if viewed is not None and viewed is not old and not new.traced.from_arguments:
            return False
        is_own = id(old) in own.private and own.is_held_once(old)
        is_unseen = is_own or (self._is_standalone and id(old) not in self._own_state.seen)
        return is_unseen and (old.dtype, old.shape) == (new.dtype, new.shape)

    def write_back(self, assignments: list[Change], results: list[Any]) -> list[Any]:
        """Turns `assignments` into writes. Returns `results`, with copies of any state in them."""
        recording = self._recording
        writes = [change for change in assignments if not change.is_recomputed]
        for change in assignments:
            change.undo()
        with recording.active():
            for change in writes:
                recording.tensors.make_writable(recording.tensors.root_of(change.old))
            results = [self._apart_from_state(result) for result in results]
            values = [self._apart_from_state(change.new) for change in writes]
            for change, value in zip(writes, values, strict=True):
                change.old.copy_(value)
        return results

    def _apart_from_state(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        tensors = self._recording.tensors
        viewed = tensors.root_tensor(tensors.root_of(value))
        is_held = any(viewed is each for each in tensors.held)
        is_state = is_held and (self._is_standalone or id(viewed) in self._own_state.seen)
        return value.clone() if is_state else value
