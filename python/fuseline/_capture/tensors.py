"""The tensors of one recording: where each comes from, and how it gets its elements.

Operators are only noted at first. When the code needs data, all that have been noted since the last
time run as one compiled piece.
"""

import copy
import weakref
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from fuseline._aten import is_plain, memory_of
from fuseline._capture.copies import OwnCopy
from fuseline._capture.outside_weights import OutsideWeights
from fuseline._capture.stand_ins import StandIn, Traced, make_real, stand_in_for
from fuseline._capture.state import State
from fuseline._core import (
    Boxed,
    Compiled,
    Mark,
    ProgramCache,
    Recorded,
    Recorder,
    Weight,
    share,
)

if TYPE_CHECKING:
    from fuseline._capture.recording import Recording


class Resources(NamedTuple):
    """What all recordings of one program share."""

    own: OwnCopy
    outside: OutsideWeights
    programs: ProgramCache


class Tensors:
    def __init__(
        self, recording: "Recording", recorder: Recorder, resources: Resources, state: State | None
    ) -> None:
        """Only with a `state` to check them can tensors outside the module be constants."""
        self._recording, self._recorder, self._state = recording, recorder, state
        self._own, self._outside, self._programs = resources
        self.held: list[Any] = []  # The graph's inputs after the arguments.
        self.pieces: list[Compiled] = []  # The parts of the graph that have already run.

        # The real tensors that the code has used, by their ids, and those inputs and constants
        # again by the ids of their values.
        self._by_object: dict[int, tuple[Any, Traced]] = {}
        self._roots: dict[int, Traced] = {}
        self._weights: dict[int, tuple[torch.Tensor, Weight]] = {}

        self.operands: dict[int, Traced] = {}  # The operands of operators that have not yet run.
        self._unknown: list[weakref.ref[Traced]] = []
        self._stand_ins: list[weakref.ref[StandIn]] = []
        self._trial_copies: dict[Any, Any] = {}

        # The tensors that the code has made on the memory of arrays, by their ids.
        self._arrays: dict[int, torch.Tensor] = {}

    def close(self) -> None:
        tables = self._by_object, self._roots, self._weights, self._trial_copies, self._arrays
        for table in *tables, self.operands:
            table.clear()

    def mark(self) -> tuple[Mark, int, int]:
        return self._recorder.mark(), len(self._unknown), len(self._stand_ins)

    def rewind(self, mark: tuple[Mark, int, int]) -> None:
        """Forgets the operators since `mark`, none of which has run."""
        self._recorder.rewind(mark[0])
        self.forget_stand_ins(mark)

    def forget_stand_ins(self, mark: tuple[Mark, int, int]) -> None:
        del self._unknown[mark[1] :], self._stand_ins[mark[2] :]

    # Where tensors come from.

    def add_argument(self, value: Recorded, real: torch.Tensor) -> Traced:
        traced = self._roots[value.id] = Traced(self._recording, value, real, True)
        return traced

    def bind(self, tensor: torch.Tensor, traced: Traced) -> None:
        """The code holds the real `tensor` for `traced`."""
        self._by_object[id(tensor)] = tensor, traced

    def stand_in(self, traced: Traced) -> StandIn:
        made: StandIn = stand_in_for(traced)
        self._stand_ins.append(weakref.ref(made))
        if traced.real is None:
            self._unknown.append(weakref.ref(traced))
        return made

    def traced(self, tensor: Any) -> Traced:
        if type(tensor) is StandIn:
            if tensor.traced.recording is self._recording:
                return tensor.traced
            tensor.traced.recording.expose(tensor, "another program")
        if id(tensor) not in self._by_object:
            self.bind(tensor, self._add_root(tensor))
        return self._by_object[id(tensor)][1]

    def _add_root(self, tensor: torch.Tensor) -> Traced:
        name = self._own.paths.get(id(tensor)) or f"tensor_{len(self._roots)}"
        _, weight = self._own.weights.get(id(tensor), (None, None))
        if id(tensor) in self._arrays:
            name, weight = "", Weight(tensor)  # Programs compare such literals by their elements.
        elif weight is None and self._state is not None and id(tensor) in self._state.seen:
            weight = self._outside.weight_of(tensor, self._state)
        if weight is None:
            value = self.add_held(name, tensor if is_plain(tensor) else Boxed(tensor))
        else:
            twins = (key for key, (_, other) in self._weights.items() if other is weight)
            if id(tensor) not in self._own.private and (twin := next(twins, None)) is not None:
                return self._roots[twin]
            value = self._recorder.add_weight(name, weight)
            self._weights[value.id] = tensor, weight
        traced = self._roots[value.id] = Traced(self._recording, value, tensor)
        return traced

    def add_held(self, name: str, value: object) -> Recorded:
        self.held.append(value)
        return self._recorder.add_input(name, value)

    def root_tensor(self, root: Recorded) -> torch.Tensor | None:
        """The argument, weight or other older tensor that `root` is; None if the call makes it."""
        traced = self._roots.get(root.id)
        return traced.real if traced else None

    def root_of(self, tensor: torch.Tensor) -> Recorded:
        """The value that `tensor` is, or is a view of."""
        return self._recorder.root(self.traced(tensor).value)

    def note_writes(self, roots: list[Recorded]) -> bool:
        """Returns whether any of them is older than the call."""
        older = [tensor for tensor in map(self.root_tensor, roots) if tensor is not None]
        for root in roots:
            self.make_writable(root)
        self._recording.effects.written += older
        return bool(older)

    def make_writable(self, root: Recorded) -> None:
        """A constant becomes an input, here and in all later graphs."""
        if root.id not in self._weights:
            return
        tensor, weight = self._weights.pop(root.id)
        if id(tensor) in self._own.weights:
            self._own.make_state(weight)
        elif id(tensor) in self._arrays:
            self._recording.needs_python("changes an array that a tensor has the memory of")
            self._recording.exposed.add(memory_of(tensor))
        else:
            self._outside.make_input(tensor)
        traced = self._roots[root.id]
        traced.value = self._recorder.make_input(root)
        self._roots[traced.value.id] = traced
        self.held.append(tensor)

    def used(self) -> list[int]:
        """The ids of the real tensors that operators have taken, but for the arguments."""
        return [
            key
            for key, (_, traced) in self._by_object.items()
            if not traced.from_arguments and key not in self._arrays
        ]

    def has_outside_weights(self) -> bool:
        ids = (id(tensor) for tensor, _ in self._weights.values())
        return any(key not in self._own.weights and key not in self._arrays for key in ids)

    def add_array(self, tensor: torch.Tensor) -> None:
        """Until an operator writes it, it is a constant, with the elements of its first use."""
        if self._recording.obstacle is None:
            self._arrays[id(tensor)] = tensor
        else:
            self._recording.exposed.add(memory_of(tensor))

    def follow_arrays(self, used: Traced | None = None) -> None:
        """An array that has changed since it became a constant is an input from here on. This
        looks at the one that `used` views, or at all."""
        if not self._arrays:
            return
        only = None if used is None else self._recorder.root(used.value).id
        for key, (tensor, weight) in list(self._weights.items()):
            if id(tensor) in self._arrays and only in (None, key):
                with self._recording.aside():
                    has_changed = share(weight).numpy().tobytes() != tensor.numpy().tobytes()
                if has_changed:
                    self._recording.flush()
                    self.make_writable(self._roots[key].value)

    # How they get their elements.

    def real(self, traced: Traced) -> Any:
        """The tensor, which has been computed. A trial gets a copy of one that is older than it."""
        if traced.value.id in self._weights:
            tensor, weight = self._weights[traced.value.id]
            is_evictable = id(tensor) in self._own.weights and not self._recording.is_eager
            return share(weight) if is_evictable else tensor
        if not self._recording.is_trial or self._roots.get(traced.value.id) is not traced:
            return traced.real
        key = "tensor", traced.value.id
        if key not in self._trial_copies:
            self._trial_copies[key] = self._trial_copy(traced.real)
        return self._trial_copies[key]

    def _trial_copy(self, tensor: torch.Tensor) -> torch.Tensor:
        """Tensors that share their memory still do afterwards."""
        if not is_plain(tensor) or tensor.is_neg():
            return copy.deepcopy(tensor.detach())
        memory: Any = memory_of(tensor)
        if memory not in self._trial_copies:
            self._trial_copies[memory] = memory.clone()
        window = tensor.storage_offset(), tensor.shape, tensor.stride()
        return torch.empty(0, dtype=tensor.dtype).set_(self._trial_copies[memory], *window)

    def flush(self, *needed: Traced) -> None:
        """Runs the operators so far. All tensors that the code still holds then have elements, but
        for views of weights, which later pieces would rather make themselves."""
        alive = [traced for reference in self._unknown if (traced := reference())]
        self._unknown = []
        wanted = {traced.value.id: traced for traced in needed if traced.real is None}
        for traced in alive:
            if self._recorder.views_weight(traced.value):
                self._unknown.append(weakref.ref(traced))
            elif traced.real is None or traced.value.id not in self._roots:
                wanted[traced.value.id] = traced
        if not (wanted or self._recorder.has_pending):
            return

        graph, inputs = self._recorder.cut([traced.value for traced in wanted.values()])
        operands, self.operands = {**self._roots, **self.operands}, {}
        if not (graph.nodes[1:] or wanted):
            return
        compiled, constants = self._programs.find(graph, False)
        arguments = (*(self.real(operands[value.id]) for value in inputs), *constants)
        self.pieces.append(compiled)
        for traced, real in zip(
            wanted.values(), compiled.run(arguments, self._recording.is_trial), strict=True
        ):
            traced.real = real

    def survivors(self) -> list[StandIn]:
        """The stand-ins that something still holds."""
        alive = (reference() for reference in self._stand_ins)
        return [each for each in alive if type(each) is StandIn]

    def make_real(self, stand_ins: list[StandIn]) -> None:
        """Turns them into ordinary tensors, which the recording goes on to know."""
        self.flush(*(each.traced for each in stand_ins))
        for each in stand_ins:
            traced = each.traced
            make_real(each, self.real(traced))
            self.bind(each, traced)
            if traced.value.id not in self._roots:
                traced.real = each
