"""One recording of a call, from its arguments to its graph or its result."""

import contextlib
import functools
import gc
import pickle
import weakref
from typing import Any, NamedTuple

import numpy as np
import torch

from fuseline._aten import is_plain
from fuseline._capture.arguments import Call, as_tensor
from fuseline._capture.assignments import Assignments
from fuseline._capture.changes import Change, changes_in, time_of_other_threads
from fuseline._capture.declarations import Sizes
from fuseline._capture.inputs import Inputs
from fuseline._capture.outside_state import OutsideState
from fuseline._capture.recording import NeedsAutograd, Recording
from fuseline._capture.results import Template, computed_in, form_of, map_containers
from fuseline._capture.source import Source
from fuseline._capture.stand_ins import StandIn, Traced
from fuseline._capture.state import State
from fuseline._capture.tensors import Resources
from fuseline._core import Error, Graph, InvalidProgram, Unsupported


class _Released(NamedTuple):
    """A stand-in of the result, which is let go of to find out whether the code has kept it."""

    stand_in: "weakref.ref[StandIn]"
    traced: Traced


class RecordedCall:
    """Use it as a context. After `run`, `graph` says whether later calls could skip the Python.
    Then `complete` gives the result of a real call, or `undo` takes back what a trial has done."""

    def __init__(
        self,
        source: Source,
        resources: Resources,
        call: Call,
        *,
        is_trial: bool,
        is_watched: bool = True,
        is_strict: bool = False,
        is_standalone: bool = False,
        earlier: "RecordedCall | None" = None,
    ) -> None:
        """A call that is not watched cannot become a graph. One that `is_standalone` is for a graph
        that leaves the process, whose inputs need not be like the example's objects."""
        self.source, self.call, self.is_watched = source, call, is_watched
        self._is_standalone = is_standalone
        self._follows_state = is_watched and not source.is_trusted
        self._own_state = State() if source.is_trusted else source.own.state
        self.state: OutsideState = (
            earlier.state if earlier else OutsideState(set(self._own_state.seen))
        )
        self._arguments_state = State()
        self._new_recording = functools.partial(
            Recording,
            resources,
            self.state if self._follows_state else None,
            is_trial=is_trial,
            is_strict=is_strict,
            is_standalone=is_standalone,
            earlier=earlier.recording if earlier else None,
        )
        self.recording: Recording = self._new_recording()
        self.assignments = Assignments(self.recording, self._own_state, is_standalone)
        self.result: Any = None
        self.template: Template | None = None  # Once it is set, it stands for the result.
        self._holes: list[Any] = []
        self._outline: object = None  # What must be equal for another recording to agree.
        self._own_changes: list[Change] = []  # Changes that cannot be another thread's.
        self._other_threads = time_of_other_threads() if is_trial or is_strict else {}

    def __enter__(self) -> "RecordedCall":
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self.result, self._arguments_state = None, State()
        recording = self.recording
        with contextlib.closing(recording):
            if recording.is_trial and not recording.is_symbolic and self._has_survivors():
                with contextlib.suppress(Error):
                    recording.make_all_real()  # A cache that cannot be taken back holds some.
            elif failure and not recording.is_trial:
                for change in self.changes():
                    if change.holds_stand_in():  # That tensor will never have any data.
                        change.undo()

    def run(self, sizes: Sizes) -> None:
        try:
            self._run(sizes)
        except NeedsAutograd:
            self.source.takes_derivatives = True
        else:
            return
        self._start_again()
        self._run(sizes)

    def _start_again(self) -> None:
        self.undo()
        ended = self.recording
        has_had_effects = ended.effects.have_happened or ended.output or ended.obstacle
        if not ended.is_trial and (has_had_effects or self.changes()):
            raise Unsupported(
                "the code takes a derivative after it has had effects, which a first call cannot "
                "take back; give fuseline.compile example inputs"
            )
        ended.close()
        self.recording, self._arguments_state = self._new_recording(), State()
        self.recording.is_eager = ended.is_eager
        self.assignments = Assignments(self.recording, self._own_state, self._is_standalone)

    def _run(self, sizes: Sizes) -> None:
        recording, function = self.recording, self.source.function
        recording.has_autograd = self.source.takes_derivatives
        tells_twins = not (self._is_standalone or self.source.is_trusted)
        self.inputs = Inputs(recording, self.call, sizes, tells_twins)
        args, kwargs = self.inputs.take_arguments()
        if self._follows_state:
            self.state.add(function, *self._own_state.borders.values(), *self.call.identities)
            self._arguments_state.add(*args, *kwargs.values())
        try:
            self.result = recording.run(function, args, kwargs)
        except BaseException as failure:
            if recording.is_trial:
                self.undo()
            elif not isinstance(failure, Error | NeedsAutograd):
                recording.make_all_real()  # What the code has done so far stays done.
            if not isinstance(failure, Exception):
                raise
            raise recording.as_error(failure)  # noqa: B904
        self._undo_idle_changes()

    def _undo_idle_changes(self) -> None:
        """`self.items = [x.to(dtype) for x in self.items]` usually changes nothing that shows."""
        changes, own = self.own_changes(), self.source.own
        renewed = [each for each in changes if each.renews_list and own.is_held_once(each.old)]
        if not renewed:
            return
        # Nothing else may have got one of the new lists.
        others = State()
        others.add(self.result, *(each.new for each in self.changes() if not each.renews_list))
        fresh = (
            {id(each.new) for each in renewed}
            - others.seen.keys()
            - self._own_state.seen.keys()
            - self.state.seen.keys()
        )
        if len(fresh) == len(renewed):
            for change in renewed:
                change.undo()

    # Becoming a graph.

    def own_changes(self) -> list[Change]:
        """What the call has changed in the program's own module."""
        return changes_in(self._own_state)

    def changes(self) -> list[Change]:
        return [*self.own_changes(), *changes_in(self.state)]

    def graph(self) -> Graph | None:
        """None if the Python must run in each call. The recording's `obstacle` then says why."""
        recording = self.recording
        outputs = self._outputs()
        if outputs is None:
            return None
        self._arguments_state = State()
        if self._has_survivors():
            recording.obstacle = "it keeps a tensor where Fuseline cannot see it"
            return None
        return recording.recorder.finish(outputs)

    def _outputs(self) -> list[Any] | None:
        """Makes the template, and lets go of the result."""
        recording = self.recording
        writes, others = self.assignments.split(self.own_changes())
        recording.obstacle = recording.obstacle or recording.output
        self.find_obstacle([*others, *changes_in(self.state)])
        if recording.obstacle is not None:
            return None
        try:
            template = Template(self.result, self.call, self._is_older)
        except (pickle.PicklingError, TypeError, AttributeError) as failure:
            recording.obstacle = f"it returns what cannot be copied ({failure})"
            return None
        holes = template.take_holes()
        if any(type(x) is StandIn and x.has_attributes for x in holes):
            recording.obstacle = "it gives attributes to a tensor that it returns"
            return None
        holes = self.assignments.write_back(writes, holes)
        outputs = recording.values_of(holes)
        self._outline = form_of(self.result, [], set()), recording.tensors.used()
        self._holes = [*map(_released, holes)]
        self.template, self.result = template, None
        return outputs

    def find_obstacle(self, changes: list[Change]) -> None:
        """`changes` are those that a graph would not make."""
        if self.recording.obstacle is None and (reason := self._obstacle(changes)):
            self.recording.obstacle = f"it {reason}"

    def _obstacle(self, changes: list[Change]) -> str | None:
        effects, states = (
            self.recording.effects,
            (self._own_state, self.state, self._arguments_state),
        )
        if changes := changes or changes_in(self._arguments_state):
            return str(changes[0])
        for state in states:
            if state.obstacle or state.has_drawn():
                return state.obstacle or "draws random numbers in Python"
        if not self._is_standalone and effects.precede_a_check:
            return "reads a tensor after a write or a random draw"
        if not self._is_standalone and effects.have_happened and effects.has_reshaped:
            return "reshapes an argument in place"
        enclosed = {id(self.call.leaves[place]) for place in self.call.enclosed}
        held = map(id, (*self._own_state.tensors, *self.state.tensors))
        if not self.recording.is_trial and not enclosed.isdisjoint(held):
            return "is passed a tensor that it also holds"
        return "may make a literal from a tensor" if self._reads_scalar() else None

    def _reads_scalar(self) -> bool:
        """`torch.tensor([x])` reads a real `x` unseen. Its value then shows in the literal."""
        if not (self.recording.watcher.makes_literals and self.recording.literals):
            return False
        own = [x for x in self._own_state.tensors if id(x) not in self.source.own.weights]
        real = [x for x in self._arguments_state.tensors if type(x) is not StandIn]
        outside = [] if self._is_standalone else self.state.tensors
        scalars = [x for x in (*own, *real, *outside) if is_plain(x) and x.numel() == 1]
        return any(
            (literal == scalar.detach().reshape(()).to(literal.dtype)).any()
            for scalar in scalars
            for literal in self.recording.literals
        )

    def _is_older(self, value: object) -> bool:
        if id(value) in self._own_state.seen:
            self.source.own.keep_readable()
        return id(value) in self._own_state.seen or id(value) in self.state.seen

    def _has_survivors(self) -> bool:
        """Whether a stand-in has been stored somewhere. A cycle of garbage may hold one too."""
        for generation in 1, 2:
            if self.recording.tensors.survivors():
                gc.collect(generation)
        return bool(self.recording.tensors.survivors())

    def agrees_with(self, other: "RecordedCall") -> bool:
        """Whether both have done the same at the present sizes. Each must have become a graph."""
        ours, theirs = self.recording.recorder, other.recording.recorder
        return ours.fingerprint == theirs.fingerprint and self._outline == other._outline

    def whole_graph(self) -> Graph:
        """The graph of this very call, even if the next call may do something else."""
        recording = self.recording
        outputs = [*computed_in(self._present_result()), *recording.tensors.survivors()]
        return recording.recorder.finish(recording.values_of(outputs))

    def graph_inputs(self) -> tuple[Any, ...]:
        given = (as_tensor(self.call.leaves[place]) for place in self.inputs.places)
        return *given, *self.recording.tensors.held

    # Ending.

    def _present_result(self) -> Any:
        if self.template is not None and self.result is None:
            values = [*map(self._taken_back, self._holes)]
            self.result = self.template(values, self.call.args, self.call.kwargs)
        return self.result

    def _taken_back(self, hole: Any) -> Any:
        if type(hole) is not _Released:
            return hole
        kept = hole.stand_in()
        return self.recording.tensors.stand_in(hole.traced) if kept is None else kept

    def complete(self) -> Any:
        """Runs what is left, and returns the result. A trial runs it on copies."""
        result, recording = self._present_result(), self.recording
        self._refuse_read_only()
        if recording.is_trial:
            self._own_changes = [each for each in self.changes() if each.holds_stand_in()]
        else:
            result = map_containers(result, self.inputs.original)
        recording.make_all_real()
        return result

    def _refuse_read_only(self) -> None:
        written = self.recording.effects.written
        for name, leaf in zip(self.call.names, self.call.leaves, strict=True):
            if isinstance(leaf, np.ndarray) and not leaf.flags.writeable:
                start = leaf.__array_interface__["data"][0]
                if any(tensor.data_ptr() == start for tensor in written):
                    raise InvalidProgram(f"the code writes {name}, which is read-only")

    def undo(self) -> None:
        """Takes back what a trial has done to Python's objects. If another thread has run in the
        meantime, a change outside the module may be that thread's, and stays if it could be."""
        is_alone = time_of_other_threads() == self._other_threads
        outside = [each for each in changes_in(self.state) if is_alone or each.holds_stand_in()]
        for change in [*self.own_changes(), *outside, *self._own_changes]:
            change.undo()
        self._own_changes = []
        self._own_state.restore_generators()
        if is_alone:
            self.state.restore_generators()


def _released(hole: Any) -> Any:
    if type(hole) is StandIn:
        return _Released(weakref.ref(hole), hole.traced)
    return hole if isinstance(hole, torch.Tensor) else hole.node.hint
