"""What a recorded call has done to Python's objects."""

import contextlib
import operator
import threading
import time
import types
from typing import Any, NamedTuple

import torch

from fuseline import _torch_private as private
from fuseline._capture.stand_ins import StandIn
from fuseline._capture.state import Fact, State
from fuseline._core import ABSENT


class Change(NamedTuple):
    """An entry of a dict that has another value. For any other kind of change, `key` is absent."""

    fact: Fact
    owner: Any  # The object that the dict has the attributes of, or None.
    key: Any = ABSENT
    old: Any = ABSENT
    new: Any = ABSENT

    @property
    def assigns_tensor(self) -> bool:
        return self.key is not ABSENT and type(self.new) is StandIn

    @property
    def is_recomputed(self) -> bool:
        """Whether one of PyTorch's hooks sets it anew before each use."""
        is_module = isinstance(self.owner, torch.nn.Module)
        return is_module and self.key in private.recomputed_attributes(self.owner)

    @property
    def renews_list(self) -> bool:
        """Whether it replaces a list by another with the very same items."""
        if not type(self.old) is type(self.new) is list or len(self.old) != len(self.new):
            return False
        return all(map(operator.is_, self.old, self.new))

    def undo(self) -> None:
        if isinstance(self.new, types.ModuleType):
            return  # An import is not taken back.
        if self.key is ABSENT:
            if self.fact.restore is not None:
                self.fact.restore(self.fact.subject, self.fact.saved)
        elif self.old is ABSENT:
            self.fact.subject.pop(self.key, None)
        else:
            self.fact.subject[self.key] = self.old

    def holds_stand_in(self) -> bool:
        held = State()
        held.add(self.fact.subject if self.key is ABSENT else self.new)
        return any(type(tensor) is StandIn for tensor in held.tensors)

    def __str__(self) -> str:
        if self.key is ABSENT:
            return f"changes a {type(self.fact.subject).__name__}"
        owner = "" if self.owner is None else f"{type(self.owner).__name__}."
        return f"assigns {owner}{self.key}"


def changes_in(state: State) -> list[Change]:
    found = []
    for fact in state.changes():
        owner, entries = state.owners.get(id(fact.subject)), []
        if isinstance(fact.subject, dict) and isinstance(fact.saved, dict):
            keys = fact.saved if fact.is_partial else {**fact.saved, **fact.subject}
            pairs = (
                (key, fact.saved.get(key, ABSENT), dict.get(fact.subject, key, ABSENT))
                for key in keys
            )
            entries = [Change(fact, owner, *each) for each in pairs if each[1] is not each[2]]
        found += entries or [Change(fact, owner)]
    return found


def time_of_other_threads() -> dict[int, int]:
    """The processor time of Python's other threads. While it stands still, none has run."""
    times = {}
    for thread in threading.enumerate():
        if thread is not threading.current_thread() and thread.native_id is not None:
            with contextlib.suppress(OSError):  # It may have ended.
                # Linux derives the number of a thread's clock from the thread's own.
                times[thread.native_id] = time.clock_gettime_ns((~thread.native_id << 3) | 6)
    return times
