"""What code reads outside its own module: globals, closures and the attributes of classes."""

import sys
import types
from typing import Any

from fuseline._capture.objects import dict_of, is_machinery
from fuseline._capture.state import Fact, State, restore_entries
from fuseline._core import ABSENT

_HEAP_TYPE = 1 << 9  # The flag of a class that can be changed.

# The modules of Python's library whose contents count as state.
_STATEFUL_LIBRARY = {"os", "random"}

# Checking more items than this would cost more than running the code.
_MOST_ITEMS = 200_000


def _restore_class(subject: type, saved: dict[str, Any]) -> None:
    for name in vars(subject).keys() - saved.keys():
        delattr(subject, name)
    for name, value in saved.items():
        if vars(subject).get(name, ABSENT) is not value:
            setattr(subject, name, value)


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

    def add_code(
        self, code: types.CodeType, scope: dict[str, Any], globals: set[str], names: set[str]
    ) -> None:
        """`code` is about to run. It names `globals` of `scope`, and the attributes `names`."""
        self._has_run.add(code)
        new, found = names - self._names, self._read(scope, globals)
        self._names |= new
        if new:
            for attributes, is_module in self._namespaces:
                found += self._named(attributes, is_module, new)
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
            self.facts.append(Fact(scope, saved, restore_entries, True))
        new = {name: scope.get(name, ABSENT) for name in names - saved.keys()}
        saved.update(new)
        return [value for value in new.values() if value is not ABSENT]

    def _named(self, attributes: dict[str, Any], is_module: bool, names: set[str]) -> list[Any]:
        present = names & attributes.keys()
        return self._read(attributes, present) if is_module else [attributes[x] for x in present]

    @staticmethod
    def _captured_by(function: types.FunctionType) -> list[Any]:
        return [function.__closure__, function.__defaults__, function.__kwdefaults__]

    def _enter_code(self, value: Any) -> list[Any]:
        if isinstance(value, types.FunctionType):
            return self._enter_function(value)
        if isinstance(value, types.ModuleType):
            return self._enter_module(dict_of(value) or {})
        return self._enter_class(value)

    def _enter_function(self, function: types.FunctionType) -> list[Any]:
        attributes = [vars(function)] if vars(function) else []
        if function.__code__ in self._has_run:
            return [*self._captured_by(function), *attributes]
        self._waiting.setdefault(function.__code__, []).append(function)
        return attributes

    def _enter_module(self, scope: dict[str, Any]) -> list[Any]:
        name = str(scope.get("__name__"))
        package = name.partition(".")[0]
        is_python = package in sys.stdlib_module_names and package not in _STATEFUL_LIBRARY
        if is_python or package == "fuseline" or (package == "torch" and "._" in name):
            return []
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
