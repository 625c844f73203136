"""A snapshot of the Python objects that some code can reach.

It answers two questions: whether a call has changed any of them, and whether they are still what a
capture has read.
"""

import array
import collections
import contextlib
import ctypes
import functools
import pickle
import random
import threading
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from fuseline._capture.objects import dict_of, is_machinery, slots_of
from fuseline._capture.stand_ins import StandIn
from fuseline._core import ABSENT, Snapshot

_ATOMS = frozenset(
    {type(None), bool, int, float, complex, str, bytes, range, torch.dtype}
    | {types.UnionType, types.GenericAlias, types.GetSetDescriptorType, types.WrapperDescriptorType}
)
_BUFFERS: Any = bytearray, array.array, ctypes.Array, ctypes.Structure, ctypes.c_int.__base__

# This many bytes of an array cost as much to check as an item of a list.
_BYTES_PER_ITEM = 16


class Fact(NamedTuple):
    """What `subject` held. `restore` takes it and `saved`, and makes it hold that again."""

    subject: Any
    saved: Any
    restore: Callable[[Any, Any], object] | None
    is_partial: bool = False  # It has only some of a dict's entries.


def restore_entries(subject: dict[Any, Any], saved: dict[Any, Any]) -> None:
    for key, value in saved.items():
        if value is ABSENT:
            subject.pop(key, None)
        elif subject.get(key, ABSENT) is not value:
            subject[key] = value


def _restore_dict(subject: dict[Any, Any], saved: dict[Any, Any]) -> None:
    restore_entries(subject, {**dict.fromkeys(subject, ABSENT), **saved})
    if list(subject) != list(saved):
        for key in saved:
            subject[key] = subject.pop(key)


def _restore_items(subject: Any, saved: Iterable[Any]) -> None:
    subject.clear()
    (subject.update if isinstance(subject, set) else subject.extend)(saved)


def _restore_cell(subject: types.CellType, saved: Any) -> None:
    if saved is not ABSENT:
        subject.cell_contents = saved


def _restore_array(subject: np.ndarray, saved: bytes) -> None:
    subject[...] = np.frombuffer(saved, subject.dtype).reshape(subject.shape)


def _generator_state(source: Any) -> tuple[Callable[[], Any], Callable[[Any], object]] | None:
    """How to get and set the state of a source of random numbers."""
    if isinstance(source, random.Random) and not isinstance(source, random.SystemRandom):
        return source.getstate, source.setstate
    if not type(source).__module__.startswith("numpy.random"):
        return None
    if hasattr(source, "get_state"):
        return source.get_state, source.set_state
    bits = getattr(source, "bit_generator", source)
    accessors = (lambda: bits.state), functools.partial(setattr, bits, "state")
    return accessors if hasattr(bits, "state") else None


def _changes_unseen(kind: type) -> bool:
    """Whether an object of C is one whose use changes it, as an iterator or a queue is."""
    is_stateful = hasattr(kind, "__next__") or kind.__module__ in ("_thread", "_queue", "mmap")
    return is_stateful and not hasattr(kind, "acquire")  # A lock is the same after each use.


class State(Snapshot):
    """Functions, classes and modules are not entered. They are left in `borders`."""

    def __init__(self, known: Any = ()) -> None:
        """The objects whose ids are `known` belong to another snapshot."""
        super().__init__()
        self.facts: list[Fact] = []
        self.seen: dict[int, Any] = {}
        self.owners: dict[int, Any] = {}  # The object that a dict holds the attributes of.
        self.tensors: list[torch.Tensor] = []
        self.borders: dict[int, Any] = {}
        self.opaque: list[Any] = []  # Objects that cannot be looked into.
        self.obstacle: str | None = None  # Why it cannot tell whether anything has changed.
        self.items = 0
        self._known = known
        self._checks: list[object] = []
        self._generators: list[tuple[Callable[[], Any], Callable[[Any], object], bytes]] = []

    def add(self, *roots: object) -> None:
        pending, seen = list(roots), self.seen
        while pending and self._has_room():
            value = pending.pop()
            if type(value) not in _ATOMS and id(value) not in seen and id(value) not in self._known:
                seen[id(value)] = value
                pending += self._enter(value)

    def has_drawn(self) -> bool:
        """Whether a source of random numbers has moved on."""
        return any(pickle.dumps(get()) != before for get, _, before in self._generators)

    def changes(self) -> list[Fact]:
        return [self.facts[number] for number in self.changed()]

    def restore_generators(self) -> None:
        for _, put, before in self._generators:
            put(pickle.loads(before))

    def add_result(
        self, function: Callable[[], Any], subject: Any = None, restore: Any = None
    ) -> Any:
        """Notes what `function` returns now."""
        try:
            saved = function()
        except (AttributeError, LookupError):
            saved = ABSENT
        self.add_call(function, saved)
        self._checks.append(function)
        self.facts.append(Fact(subject, saved, restore))
        return saved

    def _has_room(self) -> bool:
        return True

    def _enter(self, value: Any) -> list[Any]:
        """Notes what `value` holds, and returns that."""
        kind = type(value)
        if kind is dict or (kind is collections.OrderedDict and not value):
            return self._enter_dict(value)
        if issubclass(kind, torch.Tensor):
            self.tensors.append(value)
            return [] if type(value) is StandIn else [vars(value)]
        if issubclass(kind, types.FunctionType | type | types.ModuleType):
            return self._enter_code(value)
        within = self._enter_builtin(value)
        if within is None and is_machinery(kind):
            self.opaque.append(value)
            return []

        attributes = dict_of(value)
        if attributes is not None:
            self.owners[id(attributes)] = value
        elif within is None and not slots_of(kind):
            self.opaque.append(value)
            if _changes_unseen(kind):
                self.obstacle = f"can reach a {kind.__name__}"
        slots = [
            self.add_result(functools.partial(slot.__get__, value), value, slot.__set__)
            for slot in slots_of(kind).values()
        ]
        return [*(within or ()), attributes, *slots, kind]

    def _enter_dict(self, value: dict[Any, Any]) -> list[Any]:
        saved = dict(dict.items(value))
        self.add_dict(value, saved)
        self.facts.append(Fact(value, saved, _restore_dict))
        self.items += len(saved)
        return [*saved.values(), *saved]

    def _enter_builtin(self, value: Any) -> list[Any] | None:
        """For the kinds of object whose contents are no attributes; None for any other."""
        kind = type(value)
        if issubclass(kind, dict):
            if issubclass(kind, collections.OrderedDict) and len(value) > 1:
                self.add_result(functools.partial(tuple, value))  # It keeps its order apart.
            return self._enter_dict(value)
        if issubclass(kind, list):
            saved = list.copy(value)
            self.add_list(value, saved)
            self.facts.append(Fact(value, saved, _restore_items))
            self.items += len(saved)
            return saved
        if issubclass(kind, tuple | frozenset):
            return [*value]
        if issubclass(kind, set | collections.deque):
            self.items += len(value)
            return [*self.add_result(functools.partial(tuple, value), value, _restore_items)]
        if issubclass(kind, _BUFFERS):
            self.items += memoryview(value).nbytes // _BYTES_PER_ITEM
            return [self.add_result(functools.partial(bytes, value))]
        if issubclass(kind, np.ndarray):
            self.items += value.nbytes // _BYTES_PER_ITEM
            restore = None if value.dtype.hasobject else _restore_array
            return [self.add_result(value.tobytes, value, restore)] if self._has_room() else []
        if kind is types.CellType:
            held = ABSENT
            with contextlib.suppress(ValueError):
                held = value.cell_contents
            self.add_cell(value, held)
            self.facts.append(Fact(value, held, _restore_cell))
            return [held]
        return self._enter_callable(value)

    def _enter_callable(self, value: Any) -> list[Any] | None:
        kind = type(value)
        if kind is types.MethodType:
            return [value.__func__, value.__self__]
        if kind in (types.BuiltinFunctionType, types.MethodWrapperType):
            return [] if isinstance(value.__self__, types.ModuleType) else [value.__self__]
        if issubclass(kind, functools.partial):
            return [value.func, value.args, value.keywords]
        if issubclass(kind, property):
            return [value.fget, value.fset, value.fdel]
        if issubclass(kind, staticmethod | classmethod):
            return [value.__func__]
        if issubclass(kind, weakref.ref):
            return [value()]
        if issubclass(kind, types.MappingProxyType):
            return [*self.add_result(lambda: tuple(value.items()))]
        if issubclass(kind, threading.local):
            self.opaque.append(value)  # Its attributes are those of the thread that asks.
            return [*self.add_result(lambda: tuple(vars(value).items()))]
        if accessors := _generator_state(value):
            self._generators.append((*accessors, pickle.dumps(accessors[0]())))
            return []
        return None

    def _enter_code(self, value: Any) -> list[Any]:
        self.borders[id(value)] = self.seen.pop(id(value))
        return []
