"""What code reads outside its own module: globals, closures and the attributes of classes."""

import functools
import gc
import logging
import sys
import threading
import types
from collections.abc import Callable, Set
from typing import Any

import torch

from fuseline._capture.names import Names, imported_modules
from fuseline._capture.objects import dict_of, is_machinery
from fuseline._capture.stand_ins import StandIn
from fuseline._capture.state import Fact, State, restore_entries
from fuseline._core import ABSENT

_HEAP_TYPE = 1 << 9  # The flag of a class that can be changed.
_LRU_CACHE = type(functools.cache(int))

# The modules of Python's library whose contents count as state.
_STATEFUL_LIBRARY = {"os", "random"}

# Checking more items than this would cost more than running the code. Calling a function
# costs as much as many items do.
_MOST_ITEMS = 200_000
_ITEMS_PER_QUESTION = 50

# The attributes of a tensor that are followed if some code names them.
_AUTOGRAD_ATTRIBUTES = "grad", "requires_grad"


def _restore_class(subject: type, saved: dict[str, Any]) -> None:
    for name in vars(subject).keys() - saved.keys():
        delattr(subject, name)
    for name, value in saved.items():
        if vars(subject).get(name, ABSENT) is not value:
            setattr(subject, name, value)


def _is_constant_module(name: str) -> bool:
    package = name.partition(".")[0]
    is_python = package in sys.stdlib_module_names and package not in _STATEFUL_LIBRARY
    return is_python or package == "fuseline" or (package == "torch" and "._" in name)


def _cache_of(function: Any) -> tuple[dict[Any, Any], list[Any]]:
    """The table of an `lru_cache`, and the results in it. It shows them only to the collector."""
    within = gc.get_referents(function)
    table = next(x for x in reversed(within) if type(x) is dict and x is not vars(function))
    if function.cache_info().maxsize is None:
        return table, list(table.values())
    keys = set(map(id, table))
    return table, [x for x in within if x is not table and id(x) not in keys]


def _drop_entries_of_this_call(function: Any) -> None:
    """An `lru_cache` knows a tensor by its identity, so no later call could find an entry whose key
    has a stand-in. A cache of only such entries is emptied, and then keeps no tensor."""
    keys = [key if isinstance(key, tuple) else (key,) for key in _cache_of(function)[0]]
    if keys and all(StandIn in map(type, key) for key in keys):
        function.cache_clear()


def _type_of(tensor: torch.Tensor) -> object:
    return tensor.dtype, tensor.is_nested or tuple(tensor.shape)


class OutsideState(State):
    """It grows as the code runs. Of a module or a class it enters only what that code has names
    for, and a function's closure only if the function runs."""

    def __init__(self, known: Any) -> None:
        super().__init__(known)
        self._names: set[str] = set()
        self._modules: list[dict[str, Any]] = []  # The dict of each Python module.
        self._unnamed: dict[
            str, list[Any]
        ] = {}  # The attributes of classes that no code has named.
        self._entries: dict[int, dict[str, Any]] = {}  # By the id of a module's dict.
        self._has_run: set[types.CodeType] = set()
        self._waiting: dict[types.CodeType, list[types.FunctionType]] = {}
        self._caches: list[Any] = []
        self._followed: set[object] = set()

    def add_code(self, code: types.CodeType, scope: dict[str, Any], names: Names) -> None:
        """`code` is about to run, with the globals `scope`."""
        self._has_run.add(code)
        found = self._read(scope, names.globals)
        if names.imports:
            modules = imported_modules(names, scope.get("__package__"))
            found += self._read(sys.modules, {x for x in modules if not _is_constant_module(x)})
        for function in self._waiting.pop(code, ()):
            found += self._once_run(function)
        self.add_attribute_names(names.attributes)
        self.add(*found)

    def add_attribute_names(self, names: Set[str]) -> None:
        if new := names - self._names:
            self._names |= new
            found = [value for name in new for value in self._unnamed.pop(name, ())]
            for scope in self._modules:
                found += self._read(scope, scope.keys() & new)
            self.add(*found)

    def finish(self, shared: list[Any], used: set[int]) -> None:
        """The code has run. Its module has the objects `shared`, which cannot be copied. Operators
        have taken the tensors whose ids are `used`, and so each call checks the types of those."""
        caches, self._caches = self._caches, []
        for function in caches:
            _drop_entries_of_this_call(function)
            table, results = _cache_of(function)
            self.add_entries(table, saved := dict(table))  # Other code may add to it.
            self._checks.append((table, saved))
            self.facts.append(Fact(function, None, None))
            self.items += len(saved)
            self.add(*results)
        for value in *self.opaque, *shared:
            if isinstance(value, threading.Event):
                self.follow(threading.Event.is_set, value)
            elif isinstance(value, logging.Logger):
                self.follow(logging.Logger.getEffectiveLevel, value)
        attributes = [name for name in _AUTOGRAD_ATTRIBUTES if name in self._names]
        for tensor in self.tensors:
            for name in attributes if tensor.is_leaf else ():
                self.follow(getattr, tensor, name)
            if id(tensor) not in used:
                self.follow(_type_of, tensor)

    def follow(self, question: Callable[..., Any], *arguments: Any) -> Any:
        """Has each call check that `question` gives the same answer. Returns that, if it is new."""
        key = question, *map(id, arguments)
        if key in self._followed or not self._has_room():
            return None
        self._followed.add(key)
        self.items += _ITEMS_PER_QUESTION
        return self.add_result(functools.partial(question, *arguments))

    def _has_room(self) -> bool:
        if self.items > _MOST_ITEMS:
            self.obstacle = "can reach more data than a call could check"
        return self.items <= _MOST_ITEMS

    def _read(self, scope: dict[str, Any], names: Set[str]) -> list[Any]:
        if not names:
            return []
        saved = self._entries.get(id(scope))
        if saved is None:
            saved = self._entries[id(scope)] = {}
            self.add_entries(scope, saved)
            self.facts.append(Fact(scope, saved, restore_entries, True))
        new = {name: scope.get(name, ABSENT) for name in names - saved.keys()}
        saved.update(new)
        return [value for value in new.values() if value is not ABSENT]

    def _once_run(self, function: types.FunctionType) -> list[Any]:
        """What counts only if the function runs. Until then it waits, and this is empty."""
        if function.__code__ not in self._has_run:
            self._waiting.setdefault(function.__code__, []).append(function)
            return []
        saved = function.__code__, function.__defaults__  # Reloading a module may replace them.
        self.add_function(function, saved)
        self.facts.append(Fact(function, saved, None))
        return [function.__closure__, function.__defaults__, function.__kwdefaults__]

    def _enter_callable(self, value: Any) -> list[Any] | None:
        if type(value) is not _LRU_CACHE:
            return super()._enter_callable(value)
        self._caches.append(value)
        return _cache_of(value)[1]

    def _enter_code(self, value: Any) -> list[Any]:
        if isinstance(value, types.FunctionType):
            return [*self._once_run(value), vars(value)]
        if isinstance(value, types.ModuleType):
            return self._enter_module(dict_of(value) or {})
        return self._enter_class(value)

    def _enter_module(self, scope: dict[str, Any]) -> list[Any]:
        name = str(scope.get("__name__"))
        if _is_constant_module(name):
            return []
        if name.partition(".")[0] != "torch":
            self.add_result(scope.__len__, scope)  # The code may ask for what is not yet there.
        self._modules.append(scope)
        return self._read(scope, scope.keys() & self._names)

    def _enter_class(self, kind: type) -> list[Any]:
        if not kind.__flags__ & _HEAP_TYPE or is_machinery(kind):
            return []
        saved = dict(vars(kind))
        saved.pop("__slotnames__", None)  # It is only a cache, which the snapshot ignores.
        self.add_class(kind, saved)
        self.facts.append(Fact(kind, saved, _restore_class))
        found = list[Any](kind.__bases__)
        for name, item in saved.items():
            if name[:2] == "__" and callable(item):  # Code uses these without naming them.
                found += self._once_run(item) if type(item) is types.FunctionType else [item]
            elif name in self._names:
                found.append(item)
            else:
                self._unnamed.setdefault(name, []).append(item)
        return found
