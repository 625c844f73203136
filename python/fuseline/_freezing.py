"""The option `freeze` of `torch.compile`: weights are constants for as long as they stay so."""

import ctypes
import operator
import weakref
from typing import Any, NamedTuple

import torch

from fuseline._importer import is_plain
from fuseline._traced import Boxed, Traced, picker

# A buffer up to this size, such as a norm's statistics, is compared with its copy at each call.
_MOST_COMPARED_BYTES = 16 << 10

# The memory that has changed, or that a graph writes. It is state, also for graphs that only read.
_state: "weakref.WeakSet[torch.UntypedStorage]" = weakref.WeakSet()
_graphs: "weakref.WeakSet[Frozen]" = weakref.WeakSet()

_address, _version = torch.Tensor.data_ptr, operator.attrgetter("_version")


def _is_parameter(value: object) -> bool:
    return isinstance(value, torch.nn.Parameter)


def _is_weight(value: object) -> bool:
    """Dynamo marks the parameters, buffers and other tensors of the modules that it meets."""
    return (
        isinstance(value, torch.Tensor)
        and is_plain(value)
        and (_is_parameter(value) or hasattr(value, "_dynamo_static_input_type"))
    )


def _is_compared(weight: torch.Tensor) -> bool:
    """Batch norms, `.data` and NumPy write buffers without changing their versions."""
    is_small = 0 < weight.nbytes <= _MOST_COMPARED_BYTES
    return is_small and weight.is_contiguous() and not _is_parameter(weight)


def _may_freeze(weight: torch.Tensor) -> bool:
    """A tensor from `torch.inference_mode` has no version."""
    is_followed = _is_compared(weight) or not weight.is_inference()
    return (is_followed or _is_parameter(weight)) and weight.untyped_storage() not in _state


class _Constants:
    """What the frozen arguments were when they were copied."""

    def __init__(self, weights: dict[int, torch.Tensor]) -> None:
        compared = [x for x in weights.values() if _is_compared(x)]
        counted = {p: x for p, x in weights.items() if not (_is_compared(x) or x.is_inference())}
        self._pick_all, self._pick_counted = picker(list(weights)), picker(list(counted))
        self._addresses = [*map(_address, weights.values())]
        self._versions = [*map(_version, counted.values())]
        self._windows = [(ctypes.c_char * x.nbytes).from_address(_address(x)) for x in compared]
        self._contents = b"".join(self._windows)

        # While this holds their memory, no other tensor can get the same address.
        self.memory = {x.untyped_storage() for x in weights.values()}

    def hold_for(self, arguments: list[Any]) -> bool:
        # The windows may be read only once the addresses are known to be the same.
        return (
            [*map(_address, self._pick_all(arguments))] == self._addresses
            and [*map(_version, self._pick_counted(arguments))] == self._versions
            and b"".join(self._windows) == self._contents
        )


class _Program(NamedTuple):
    run: Boxed
    constants: _Constants
    each_constant: dict[int, _Constants]  # By their places.
    owner: object  # A weak reference to the weight that is the program's key.


class Frozen:
    """Dynamo uses one graph for all modules of a kind, so each module gets a program."""

    def __init__(self, traced: Traced) -> None:
        self._traced, self._written = traced, traced.written()
        self._places: list[int] = []  # Of the weights, with the parameters first.

        # By the first weight's id. An entry goes with that weight, since its id may then be reused.
        self._programs: dict[int, _Program] = {}
        _graphs.add(self)

    def __call__(self, arguments: list[Any]) -> list[Any]:
        program = self._programs.get(id(arguments[self._places[0]]) if self._places else 0)
        if program is None or not program.constants.hold_for(arguments):
            program = self._freeze(arguments, program)
        return program.run(arguments)

    def _freeze(self, arguments: list[Any], stale: _Program | None) -> _Program:
        places = self._places or [p for p, value in enumerate(arguments) if _is_weight(value)]
        self._places = sorted(places, key=lambda p: not _is_parameter(arguments[p]))
        weights = {place: arguments[place] for place in self._places}

        known = stale.each_constant if stale else {}
        changed = {place for place, constant in known.items() if not constant.hold_for(arguments)}
        changing = {x.untyped_storage() for p, x in weights.items() if p in changed | self._written}
        if changing := {memory for memory in changing if memory not in _state}:
            _state.update(changing)
            for graph in _graphs:
                graph._thaw(changing)

        # What has once been an argument of a module's program stays one.
        frozen = {p: x for p, x in weights.items() if _may_freeze(x) and (p in known or not stale)}
        programs, first = self._programs, next(iter(weights.values()), None)
        key = 0 if first is None else id(first)
        programs[key] = program = _Program(
            self._traced.compile(frozen),
            _Constants(frozen),
            {place: _Constants({place: x}) for place, x in frozen.items()},
            None if first is None else weakref.ref(first, lambda _: programs.pop(key, None)),
        )
        return program

    def _thaw(self, memory: set[torch.UntypedStorage]) -> None:
        for key, program in list(self._programs.items()):
            if program.constants.memory & memory:
                del self._programs[key]
