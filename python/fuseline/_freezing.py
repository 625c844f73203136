"""The option `freeze` of `torch.compile`: weights are constants for as long as they stay so."""

import ctypes
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from fuseline._importer import is_plain
from fuseline._traced import Boxed, Traced, picker

# Comparing this many bytes takes about as long as reading a tensor's version and address.
_MOST_COMPARED_BYTES = 16 << 10

# The memory that has changed, or that a graph writes. It is state, also for graphs that only read.
_state: "weakref.WeakSet[torch.UntypedStorage]" = weakref.WeakSet()
_graphs: "weakref.WeakSet[Frozen]" = weakref.WeakSet()

_version = operator.attrgetter("_version")


def _is_weight(value: object) -> bool:
    """Dynamo marks the parameters, buffers and other tensors of the modules that it meets."""
    return (
        isinstance(value, torch.Tensor)
        and is_plain(value)
        and (isinstance(value, torch.nn.Parameter) or hasattr(value, "_dynamo_static_input_type"))
    )


def _is_compared(weight: torch.Tensor) -> bool:
    """Batch norms, `.data` and NumPy write buffers without changing their versions."""
    is_small = 0 < weight.nbytes <= _MOST_COMPARED_BYTES
    return is_small and weight.is_contiguous() and not isinstance(weight, torch.nn.Parameter)


def _may_freeze(weight: torch.Tensor) -> bool:
    """A tensor from `torch.inference_mode` has no version."""
    is_followed = _is_compared(weight) or not weight.is_inference()
    is_parameter = isinstance(weight, torch.nn.Parameter)
    return (is_followed or is_parameter) and weight.untyped_storage() not in _state


def _watcher(weights: dict[int, torch.Tensor]) -> Callable[[Sequence[Any]], bool]:
    """A function that tells whether the arguments at these places are still as they are now."""
    compared = [x for x in weights.values() if _is_compared(x)]
    counted = {p: x for p, x in weights.items() if not (_is_compared(x) or x.is_inference())}
    pick_all, pick_counted = picker(list(weights)), picker(list(counted))
    address = torch.Tensor.data_ptr
    addresses, versions = [*map(address, weights.values())], [*map(_version, counted.values())]
    windows = [(ctypes.c_char * x.nbytes).from_address(x.data_ptr()) for x in compared]
    contents = b"".join(windows)

    def is_unchanged(arguments: Sequence[Any]) -> bool:
        # The windows may be read only once the addresses are known to be the same.
        return (
            [*map(address, pick_all(arguments))] == addresses
            and [*map(_version, pick_counted(arguments))] == versions
            and b"".join(windows) == contents
        )

    return is_unchanged


class _Program(NamedTuple):
    run: Boxed
    is_unchanged: Callable[[Sequence[Any]], bool]
    watchers: dict[int, Callable[[Sequence[Any]], bool]]  # One for each constant, by its place.
    weights: list["weakref.ref[torch.Tensor]"]


class Frozen:
    """Dynamo uses one graph for all modules of a kind, so each set of weights gets a program."""

    def __init__(self, traced: Traced) -> None:
        self._traced, self._written = traced, traced.written()
        self._places: list[int] | None = None
        self._pick = picker([])

        # By the weights' ids. An entry goes when one of them does, since its id may then be reused.
        self._programs: dict[tuple[int, ...], _Program] = {}
        _graphs.add(self)

    def __call__(self, arguments: list[Any]) -> list[Any]:
        program = self._programs.get((*map(id, self._pick(arguments)),))
        if program is None or not program.is_unchanged(arguments):
            program = self._freeze(arguments, program)
        return program.run(arguments)

    def _freeze(self, arguments: list[Any], stale: _Program | None) -> _Program:
        if self._places is None:
            self._places = [place for place, value in enumerate(arguments) if _is_weight(value)]
            self._pick = picker(self._places)
        weights = {place: arguments[place] for place in self._places}
        watchers = stale.watchers if stale else {}
        changed = {place for place, is_unchanged in watchers.items() if not is_unchanged(arguments)}
        changing = {x.untyped_storage() for p, x in weights.items() if p in changed | self._written}
        if changing := {memory for memory in changing if memory not in _state}:
            _state.update(changing)
            for graph in _graphs:
                graph._thaw(changing)

        frozen = {place: x for place, x in weights.items() if _may_freeze(x)}
        programs, key = self._programs, (*map(id, weights.values()),)
        programs[key] = program = _Program(
            self._traced.compile(frozen),
            _watcher(frozen),
            {place: _watcher({place: x}) for place, x in frozen.items()},
            [weakref.ref(x, lambda _: programs.pop(key, None)) for x in weights.values()],
        )
        return program

    def _thaw(self, memory: set[torch.UntypedStorage]) -> None:
        for key, program in list(self._programs.items()):
            weights = (reference() for reference in program.weights)
            if any(x is not None and x.untyped_storage() in memory for x in weights):
                del self._programs[key]
