"""A snapshot of the Python objects that some code can reach.

It answers two questions: whether a call has changed any of them, and whether they are still what a
capture has read.
"""

import collections
import contextlib
import functools
import pickle
import random
import sys
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from fuseline._capture.objects import dict_of, is_machinery, slots_of
from fuseline._core import ABSENT, Snapshot

_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, range, torch.dtype})
_HEAP_TYPE = 1 << 9

# The modules of Python's library whose contents count as state.
_STATEFUL_LIBRARY = {"os", "random"}

# Checking more items than this would cost more than running the code.
_MOST_ITEMS = 200_000
_BYTES_PER_ITEM = 16


class Fact(NamedTuple):
    """What `subject` held. `restore` takes it and `saved`, and makes it hold that again."""

    subject: Any
    saved: Any
    restore: Callable[[Any, Any], object] | None
    is_partial: bool = False  # It has only some of a dict's entries.


def _restore_entries(subject: dict[Any, Any], saved: dict[Any, Any]) -> None:
    for key, value in saved.items():
        if value is ABSENT:
            subject.pop(key, None)
        elif subject.get(key, ABSENT) is not value:
            subject[key] = value


def _restore_dict(subject: dict[Any, Any], saved: dict[Any, Any]) -> None:
    _restore_entries(subject, {**dict.fromkeys(subject, ABSENT), **saved})
    for key in saved if [*subject] != [*saved] else ():
        subject[key] = subject.pop(key)


def _restore_class(subject: type, saved: dict[str, Any]) -> None:
    for name in vars(subject).keys() - saved.keys():
        delattr(subject, name)
    for name, value in saved.items():
        if vars(subject).get(name, ABSENT) is not value:
            setattr(subject, name, value)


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
            return []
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
            if hasattr(kind, "__next__") or kind.__module__ in ("_thread", "_queue", "mmap"):
                is_lock = hasattr(kind, "acquire")
                self.obstacle = self.obstacle if is_lock else f"can reach a {kind.__name__}"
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
        if issubclass(kind, bytearray) or kind.__module__ == "array":
            self.items += len(value) // _BYTES_PER_ITEM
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
            return [value.fget]
        if issubclass(kind, staticmethod | classmethod):
            return [value.__func__]
        if issubclass(kind, weakref.ref):
            return [value()]
        if issubclass(kind, types.MappingProxyType):
            return [*self.add_result(lambda: tuple(value.items()))]
        if kind.__name__ == "_local" or "_local" in (base.__name__ for base in kind.__mro__):
            self.opaque.append(value)  # Its attributes are those of the thread that asks.
            return [*self.add_result(lambda: tuple(vars(value).items()))]
        if accessors := _generator_state(value):
            self._generators.append((*accessors, pickle.dumps(accessors[0]())))
            return []
        return None

    def _enter_code(self, value: Any) -> list[Any]:
        self.borders[id(value)] = self.seen.pop(id(value))
        return []


class OutsideState(State):
    """What code reads outside its own module: globals, closures and the attributes of classes.

    It grows as the code runs. Of a module or a class it enters only what that code has names for,
    and of a function's closure only if the function runs.
    """

    def __init__(self, known: Any) -> None:
        super().__init__(known)
        self._names: set[str] = set()
        self._namespaces: list[tuple[Any, dict[str, Any] | None]] = []
        self._entries: dict[int, dict[str, Any]] = {}  # By the id of a module's dict.
        self._has_run: set[types.CodeType] = set()
        self._waiting: dict[types.CodeType, list[types.FunctionType]] = {}

    def add_code(
        self, code: types.CodeType, scope: dict[str, Any], globals: set[str], names: set[str]
    ) -> None:
        """`code` is about to run. It names `globals` of `scope`, and the attributes `names`."""
        self._has_run.add(code)
        new, found = names - self._names, self._read(scope, globals)
        self._names |= new
        for attributes, module_scope in self._namespaces if new else ():
            if not new.isdisjoint(
                attributes if len(attributes) < len(new) else new & attributes.keys()
            ):
                found += self._named(attributes, module_scope, new)
        for function in self._waiting.pop(code, ()):
            found += self._captured_by(function)
        self.add(*found)

    def _has_room(self) -> bool:
        if self.items > _MOST_ITEMS:
            self.obstacle = "can reach more data than a call could check"
        return self.items <= _MOST_ITEMS

    def _read(self, scope: dict[str, Any], names: set[str]) -> list[Any]:
        if not names:
            return []
        saved = self._entries.get(id(scope))
        if saved is None:
            saved = self._entries[id(scope)] = {}
            self.add_entries(scope, saved)
            self.facts.append(Fact(scope, saved, _restore_entries, True))
        new = {name: scope.get(name, ABSENT) for name in names - saved.keys()}
        saved.update(new)
        return [value for value in new.values() if value is not ABSENT]

    def _named(self, attributes: Any, scope: dict[str, Any] | None, names: set[str]) -> list[Any]:
        present = {name for name in names if name in attributes}
        return self._read(scope, present) if scope else [attributes[name] for name in present]

    @staticmethod
    def _captured_by(function: types.FunctionType) -> list[Any]:
        return [function.__closure__, function.__defaults__, function.__kwdefaults__]

    def _enter_code(self, value: Any) -> list[Any]:
        if isinstance(value, types.FunctionType):
            code, attributes = value.__code__, [vars(value)] if vars(value) else []
            if code in self._has_run:
                return [*self._captured_by(value), *attributes]
            self._waiting.setdefault(code, []).append(value)
            return attributes
        if isinstance(value, types.ModuleType):
            scope = dict_of(value) or {}
            package = str(scope.get("__name__")).partition(".")[0]
            if package in sys.stdlib_module_names - _STATEFUL_LIBRARY or package == "fuseline":
                return []
            if package == "torch" and "._" in str(scope.get("__name__")):
                return []
            self._namespaces.append((scope, scope))
            return self._named(scope, scope, self._names & scope.keys())
        if not value.__flags__ & _HEAP_TYPE or is_machinery(value):
            return []
        saved = dict(vars(value))
        self.add_class(value, saved)
        self.facts.append(Fact(value, saved, _restore_class))
        self._namespaces.append((saved, None))
        special = [item for name, item in saved.items() if name[:2] == "__" and callable(item)]
        return [*self._named(saved, None, self._names & saved.keys()), *special, *value.__bases__]
