"""The option `freeze` of `torch.compile`: weights become constants at a graph's first call."""

import ctypes
import weakref
from typing import Any, NamedTuple

import torch

from fuseline._aten import is_plain
from fuseline._dynamo.traced import Boxed, TracedGraph, picker

# A buffer up to this size, such as a norm's statistics, is frozen, and compared with its copy at
# each call. Its version would not do: batch norms, `.data` and NumPy write without changing that.
_MOST_COMPARED_BYTES = 16 << 10

# The memory that has changed, or that a graph writes. It is state, also for graphs that only read.
_state: "weakref.WeakSet[torch.UntypedStorage]" = weakref.WeakSet()
_graphs: "weakref.WeakSet[Frozen]" = weakref.WeakSet()

_address = torch.Tensor.data_ptr


def _is_parameter(value: object) -> bool:
    return isinstance(value, torch.nn.Parameter)


def _is_weight(value: object) -> bool:
    """Dynamo marks the parameters, buffers and other tensors of the modules that it meets."""
    return (
        isinstance(value, torch.Tensor)
        and is_plain(value)
        and (_is_parameter(value) or hasattr(value, "_dynamo_static_input_type"))
    )


def _may_freeze(weight: torch.Tensor) -> bool:
    is_small = 0 < weight.nbytes <= _MOST_COMPARED_BYTES and weight.is_contiguous()
    return (_is_parameter(weight) or is_small) and weight.untyped_storage() not in _state


class _Buffers:
    """What some arguments, by their places, were when they were copied."""

    def __init__(self, buffers: dict[int, torch.Tensor]) -> None:
        self._pick = picker(list(buffers))
        self._addresses = [*map(_address, buffers.values())]
        self._windows = [
            (ctypes.c_char * x.nbytes).from_address(_address(x)) for x in buffers.values()
        ]
        self._contents = b"".join(self._windows)

    def are_in(self, arguments: list[Any]) -> bool:
        # The windows may be read only once the addresses are known to be the same.
        addresses = [*map(_address, self._pick(arguments))]
        return addresses == self._addresses and b"".join(self._windows) == self._contents


class _Program(NamedTuple):
    run: Boxed
    buffers: _Buffers | None
    each_buffer: dict[int, _Buffers]

    # That of all its constants. While it is held, no other tensor can get the same address.
    memory: set[torch.UntypedStorage]
    references: list[object]


class Frozen:
    """Dynamo uses one graph for all modules of a kind, so each set of parameters gets a program.

    A module may write its buffers between its graphs, so they are constants only until then.
    """

    def __init__(self, traced: TracedGraph) -> None:
        self._traced, self._written = traced, set[int]()
        self._places: list[int] = []
        self._pick_owners = picker([])  # The parameters, or without any, the first buffer.

        # By the owners' ids. An entry goes when one of them does, since its id may then be reused.
        self._programs: dict[tuple[int, ...], _Program] = {}
        _graphs.add(self)

    def __call__(self, arguments: list[Any]) -> list[Any]:
        program = self._programs.get((*map(id, self._pick_owners(arguments)),))
        if program is None or (program.buffers and not program.buffers.are_in(arguments)):
            program = self._freeze(arguments, program)
        return program.run(arguments)

    def _freeze(self, arguments: list[Any], stale: _Program | None) -> _Program:
        if not self._places:
            self._written = self._traced.written(arguments)
            self._places = [place for place, value in enumerate(arguments) if _is_weight(value)]
            parameters = [place for place in self._places if _is_parameter(arguments[place])]
            self._pick_owners = picker(parameters or self._places[:1])
        weights = {place: arguments[place] for place in self._places}

        earlier = stale.each_buffer if stale else {}
        kept = {place for place, buffer in earlier.items() if buffer.are_in(arguments)}
        changing = self._written | (earlier.keys() - kept)
        _become_state({x.untyped_storage() for place, x in weights.items() if place in changing})

        # A buffer that is an argument stays one, also if each call gets another tensor there.
        frozen = {
            place: x
            for place, x in weights.items()
            if _may_freeze(x) and (_is_parameter(x) or place in kept or not stale)
        }
        buffers = {place: x for place, x in frozen.items() if not _is_parameter(x)}
        programs, owners = self._programs, self._pick_owners(arguments)
        key = (*map(id, owners),)
        programs[key] = program = _Program(
            self._traced.compile(frozen),
            _Buffers(buffers) if buffers else None,
            {place: _Buffers({place: x}) for place, x in buffers.items()},
            {x.untyped_storage() for x in frozen.values()},
            [weakref.ref(x, lambda _: programs.pop(key, None)) for x in owners],
        )
        return program

    def thaw(self, memory: set[torch.UntypedStorage]) -> None:
        """Drops the programs that have any of `memory` as a constant."""
        for key, program in list(self._programs.items()):
            if program.memory & memory:
                del self._programs[key]


def _become_state(memory: set[torch.UntypedStorage]) -> None:
    if new := {each for each in memory if each not in _state}:
        _state.update(new)
        for graph in _graphs:
            graph.thaw(new)
