"""The option `freeze` of `torch.compile`: weights become constants at a graph's first call."""

import weakref
from typing import Any

import torch

from fuseline._importer import is_plain
from fuseline._traced import Boxed, Traced

# The memory that one of the graphs writes. It is state, also for a graph that only reads it.
_state: "weakref.WeakSet[torch.UntypedStorage]" = weakref.WeakSet()
_graphs: "weakref.WeakSet[Frozen]" = weakref.WeakSet()


def _is_weight(value: object) -> bool:
    """Dynamo marks the parameters, buffers and other tensors of the modules that it meets."""
    return (
        isinstance(value, torch.Tensor)
        and is_plain(value)
        and (isinstance(value, torch.nn.Parameter) or hasattr(value, "_dynamo_static_input_type"))
    )


class Frozen:
    """Dynamo uses one graph for all modules of a kind, so each set of weights gets a program."""

    def __init__(self, traced: Traced) -> None:
        self._traced, self._written = traced, traced.written()
        self._places: list[int] | None = None

        # By the weights' ids. An entry goes when one of them does, since its id may then be reused.
        self._programs: dict[tuple[int, ...], tuple[Boxed, list[weakref.ref[torch.Tensor]]]] = {}
        _graphs.add(self)

    def __call__(self, arguments: list[Any]) -> list[Any]:
        if self._places is None:
            self._places = [place for place, value in enumerate(arguments) if _is_weight(value)]
        key = tuple([id(arguments[place]) for place in self._places])
        run, _ = self._programs.get(key) or self._freeze(key, self._places, arguments)
        return run(arguments)

    def _freeze(self, key: tuple[int, ...], places: list[int], arguments: list[Any]) -> Any:
        written = {arguments[p].untyped_storage() for p in places if p in self._written}
        if written := {memory for memory in written if memory not in _state}:
            _state.update(written)
            for graph in _graphs:
                graph._thaw(written)

        weights = {place: arguments[place] for place in places}
        frozen = {p: x for p, x in weights.items() if x.untyped_storage() not in _state}
        programs = self._programs
        watched = [weakref.ref(x, lambda _: programs.pop(key, None)) for x in weights.values()]
        programs[key] = self._traced.compile(frozen), watched
        return programs[key]

    def _thaw(self, memory: set[torch.UntypedStorage]) -> None:
        for key, (_, watched) in list(self._programs.items()):
            weights = (reference() for reference in watched)
            if any(x is not None and x.untyped_storage() in memory for x in weights):
                del self._programs[key]
