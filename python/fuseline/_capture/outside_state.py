"""What code reads outside its own module: globals, closures and the attributes of classes."""

import functools
import gc
import logging
import sys
import threading
import types
from collections.abc import Set
from typing import Any

import torch

from fuseline._capture.names import Names, imported_modules
from fuseline._capture.objects import dict_of, is_machinery
from fuseline._capture.state import Fact, State, restore_entries
from fuseline._core import ABSENT

_HEAP_TYPE = 1 << 9  # The flag of a class that can be changed.
_LRU_CACHE = type(functools.cache(int))

# The modules of Python's library whose contents count as state.
_STATEFUL_LIBRARY = {"os", "random"}

# Checking more items than this would cost more than running the code. Asking a tensor a question
# costs as much as many items do.
_MOST_ITEMS = 200_000
_ITEMS_PER_QUESTION = 200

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


def _type_of(tensor: torch.Tensor) -> object:
    return tensor.dtype, tensor.is_nested or tuple(tensor.shape)


class OutsideState(State):
    """It grows as the code runs. Of a module or a class it enters only what that code has names
    for, and a function's closure only if the function runs."""

    def __init__(self, known: Any) -> None:
        super().__init__(known)
        self._names: set[str] = set()
        self._namespaces: list[tuple[dict[str, Any], bool]] = []  # With whether it is a module's.
        self._entries: dict[int, dict[str, Any]] = {}  # By the id of a module's dict.
        self._has_run: set[types.CodeType] = set()
        self._waiting: dict[types.CodeType, list[types.FunctionType]] = {}
        self._caches: list[Any] = []

    def add_code(self, code: types.CodeType, scope: dict[str, Any], names: Names) -> None:
        """`code` is about to run, with the globals `scope`."""
        self._has_run.add(code)
        found = self._read(scope, names.globals)
        if names.imports:
            modules = imported_modules(names, scope.get("__package__"))
            found += self._read(sys.modules, {x for x in modules if not _is_constant_module(x)})
        for function in self._waiting.pop(code, ()):
            found += self._captured_by(function)
        self.add_attribute_names(names.attributes)
        self.add(*found)

    def add_attribute_names(self, names: Set[str]) -> None:
        if new := names - self._names:
            self._names |= new
            found = [self._named(*namespace, new) for namespace in self._namespaces]
            self.add(*(value for values in found for value in values))

    def finish(self, shared: list[Any], used: set[int]) -> None:
        """The code has run. Its module has the objects `shared`, which cannot be copied. Operators
        have taken the tensors whose ids are `used`, and so each call checks the types of those."""
        for function in self._caches:
            table, results = _cache_of(function)
            self.add_entries(table, saved := dict(table))  # Other code may add to it.
            self._checks.append((table, saved))
            self.facts.append(Fact(None, None, None))
            self.items += len(saved)
            self.add(*results)
        for value in *self.opaque, *shared:
            if isinstance(value, threading.Event):
                self.add_result(value.is_set)
            elif isinstance(value, logging.Logger):
                self.add_result(value.getEffectiveLevel)
        attributes = [name for name in _AUTOGRAD_ATTRIBUTES if name in self._names]
        for tensor in self.tensors:
            questions = [functools.partial(getattr, tensor, name) for name in attributes]
            if id(tensor) not in used:
                questions.append(functools.partial(_type_of, tensor))
            self.items += _ITEMS_PER_QUESTION * len(questions)
            for question in questions if tensor.is_leaf and self._has_room() else ():
                self.add_result(question)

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

    def _named(self, attributes: dict[str, Any], is_module: bool, names: Set[str]) -> list[Any]:
        present = attributes.keys() & names
        return self._read(attributes, present) if is_module else [attributes[x] for x in present]

    @staticmethod
    def _captured_by(function: types.FunctionType) -> list[Any]:
        return [function.__closure__, function.__defaults__, function.__kwdefaults__]

    def _enter_callable(self, value: Any) -> list[Any] | None:
        if type(value) is not _LRU_CACHE:
            return super()._enter_callable(value)
        self._caches.append(value)
        return _cache_of(value)[1]

    def _enter_code(self, value: Any) -> list[Any]:
        if isinstance(value, types.FunctionType):
            return self._enter_function(value)
        if isinstance(value, types.ModuleType):
            return self._enter_module(dict_of(value) or {})
        return self._enter_class(value)

    def _enter_function(self, function: types.FunctionType) -> list[Any]:
        saved = function.__code__, function.__defaults__  # Reloading a module may replace them.
        self.add_function(function, saved)
        self.facts.append(Fact(function, saved, None))
        if function.__code__ in self._has_run:
            return [*self._captured_by(function), vars(function)]
        self._waiting.setdefault(function.__code__, []).append(function)
        return [vars(function)]

    def _enter_module(self, scope: dict[str, Any]) -> list[Any]:
        name = str(scope.get("__name__"))
        if _is_constant_module(name):
            return []
        if name.partition(".")[0] != "torch":
            self.add_result(scope.__len__, scope)  # The code may ask for what is not yet there.
        self._namespaces.append((scope, True))
        return self._named(scope, True, self._names)

    def _enter_class(self, kind: type) -> list[Any]:
        if not kind.__flags__ & _HEAP_TYPE or is_machinery(kind):
            return []
        saved = dict(vars(kind))
        self.add_class(kind, saved)
        self.facts.append(Fact(kind, saved, _restore_class))
        self._namespaces.append((saved, False))
        special = [item for name, item in saved.items() if name[:2] == "__" and callable(item)]
        return [*self._named(saved, False, self._names), *special, *kind.__bases__]
