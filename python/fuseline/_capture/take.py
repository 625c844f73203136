"""One recording of a call, from its arguments to its graph or its result."""

import gc
import pickle
import weakref
from typing import Any

import numpy as np
import torch

from fuseline._aten import is_plain
from fuseline._capture.arguments import Call, as_tensor, map_leaves
from fuseline._capture.changes import Change, changes_in, time_of_other_threads
from fuseline._capture.declarations import Sizes, add_inputs
from fuseline._capture.recording import Recording
from fuseline._capture.results import Template, computed_in, form_of
from fuseline._capture.source import Source
from fuseline._capture.stand_ins import StandIn, Traced
from fuseline._capture.state import OutsideState, State
from fuseline._capture.tensors import Resources
from fuseline._core import ABSENT, Error, Graph, InvalidProgram, Recorded, Unsupported


class Take:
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
        earlier: "Take | None" = None,
    ) -> None:
        """A take that is not watched cannot become a graph. One that `is_standalone` is for a graph
        that leaves the process, whose inputs need not be like the example's objects."""
        self.source, self.call, self._own = source, call, source.own
        self.is_watched = is_watched
        self._is_standalone = is_standalone
        self._own_state = self._own.state if is_watched and not source.is_trusted else State()
        self.state = OutsideState(self._own_state.seen)
        self._arguments_state = State()
        self.recording = Recording(
            resources,
            self.state if is_watched and not source.is_trusted else None,
            is_trial=is_trial,
            is_strict=is_strict,
            packs_outside=not is_standalone,
            earlier=earlier and earlier.recording,
        )
        self.result: Any = None
        self.form: object = None
        self.places: list[int] = []  # Those of the call's leaves that are inputs of the graph.
        self.template: Template | None = None
        self.marked: list[Change] = []  # Changes that are known to be this take's own.
        self._holes: list[Any] = []
        self._inputs: list[Traced] = []
        self._used: list[int] = []
        self._other_threads = time_of_other_threads() if is_trial or is_strict else {}

    def __enter__(self) -> "Take":
        return self

    def __exit__(self, *_: object) -> None:
        self.recording.close()
        self.result = None

    @property
    def obstacle(self) -> str | None:
        return self.recording.obstacle

    # Running.

    def run(self, sizes: Sizes) -> None:
        recording = self.recording
        args, kwargs = self._arguments(sizes)
        if self.is_watched and not self.source.is_trusted:
            self.state.add(
                self.source.function, *self._own_state.borders.values(), *self.call.identities
            )
            self._arguments_state.add(*args, *kwargs.values())
        try:
            self.result = recording.run(self.source.function, args, kwargs)
        except BaseException as failure:
            if recording.is_trial:
                self.undo()
            elif isinstance(failure, Exception) and not isinstance(failure, Error):
                recording.make_all_real()  # What the code has done so far stays done.
            if not isinstance(failure, Exception):
                raise
            raise recording.as_error(failure)  # noqa: B904
        recording.watcher.finish()

    def _arguments(self, sizes: Sizes) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The code gets stand-ins. But a real call must be able to change the objects that it is
        passed, so the tensors within those stay."""
        call, recording, tensors = self.call, self.recording, self.recording.tensors
        leaves = [*map(as_tensor, call.leaves)]
        self.places = sorted({*call.tensors, *(place for place, _ in sizes)})
        values = add_inputs(
            recording.recorder, call, sizes, self.places, [leaves[place] for place in self.places]
        )
        if values is None:
            raise Unsupported("the sizes of a tensor that only PyTorch can use cannot be open")

        tells_twins = not (self._is_standalone or self.source.is_trusted)
        keeps_objects = not recording.is_trial
        staying = {id(leaves[place]) for place in call.enclosed} if keeps_objects else set()
        made: dict[int, Any] = {}
        for place, value in zip(self.places, values, strict=True):
            real, key = leaves[place], id(call.leaves[place]) if tells_twins else place
            if place in call.integers:
                leaves[place] = recording.number(value)
                continue
            if key not in made:
                traced = tensors.add_argument(value, real)
                self._inputs.append(traced)
                stays = value.dtype < 0 or id(call.leaves[place]) in staying
                made[key] = real if stays else tensors.stand_in(traced)
                if stays:
                    tensors.bind(real, traced)
            leaves[place] = made[key]
        self._relate_integers(sizes, leaves)
        return call.with_leaves(leaves, copies=not keeps_objects)

    def _relate_integers(self, sizes: Sizes, leaves: list[Any]) -> None:
        """An int that has the name of a size becomes that size, so a plan knows them to be one."""
        named = {
            size.name: (leaves[place], dim, size)
            for (place, dim), size in reversed(sizes.items())
            if place in self.call.tensors
        }
        for place in self.call.integers:
            if (place, 0) in sizes and sizes[place, 0].name in named:
                own, (tensor, dim, size) = sizes[place, 0], named[sizes[place, 0].name]
                is_same = (own.factor, own.offset) == (size.factor, size.offset)
                if is_same and leaves[place] == tensor.size(dim):
                    leaves[place] = tensor.size(dim)

    # Becoming a graph.

    def changes(self) -> tuple[list[Change], list[Change]]:
        """Those of the program's own module, and those outside it."""
        return changes_in(self._own_state), changes_in(self.state)

    def graph(self) -> Graph | None:
        """None if the Python must run in each call, and `obstacle` then says why."""
        recording = self.recording
        own, outside = self.changes()
        assignments = self.assignments(own)
        if recording.output and not self._is_standalone:
            recording.obstacle = recording.obstacle or recording.output
        rest = [each for each in own if not any(each is other for other in assignments)]
        self.find_obstacle([*rest, *outside])
        if recording.obstacle is None:
            self.form = form_of(self.result, [], set())
            try:
                self.template = Template(self.result, self.call, self._is_older)
            except (pickle.PicklingError, TypeError, AttributeError) as failure:
                recording.obstacle = f"it returns what cannot be copied ({failure})"
        if self.template is None:
            return None

        outputs = self.write_back(assignments, self.template.holes)
        self._holes = [*map(self._weakened, self.template.holes)]
        self.template.holes = []
        self.result = ABSENT
        del own, assignments
        self._used = recording.tensors.used()
        self._arguments_state = State()
        if self.has_survivors():
            recording.obstacle = "it keeps a tensor where Fuseline cannot see it"
            return None
        return recording.recorder.finish(outputs)

    def find_obstacle(self, changes: list[Change]) -> None:
        changes = [*changes, *changes_in(self._arguments_state)]
        recording, states = self.recording, (self._own_state, self.state, self._arguments_state)
        enclosed = {id(self.call.leaves[place]) for place in self.call.enclosed}
        reasons = {
            "is not watched": not self.is_watched,
            **{str(change): True for change in changes[:1]},
            **{state.obstacle: True for state in states if state.obstacle},
            "draws random numbers in Python": any(state.has_drawn() for state in states),
            "reads a tensor after a write or a random draw": recording.checks_after_effect
            and not self._is_standalone,
            "is passed a tensor that it also holds": not recording.is_trial
            and any(id(x) in enclosed for x in (*self._own_state.tensors, *self.state.tensors)),
            "may make a literal from a tensor": self._reads_scalar(),
            "reshapes an argument in place": recording.has_acted
            and recording.has_reshaped
            and not self._is_standalone,
        }
        reason = next((reason for reason, holds in reasons.items() if holds), None)
        recording.obstacle = recording.obstacle or (reason and f"it {reason}")

    def _reads_scalar(self) -> bool:
        """`torch.tensor([x])` reads a real `x` unseen. Its value then shows in the literal."""
        if not (self.recording.watcher.makes_literals and self.recording.literals):
            return False
        own = [x for x in self._own_state.tensors if id(x) not in self._own.weights]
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
            self._own.keep_readable()
        return id(value) in self._own_state.seen or id(value) in self.state.seen

    def assignments(self, changes: list[Change]) -> list[Change]:
        """Those of `changes` that a graph can make too, by writing the old tensor."""
        recorder, tensors, roots = self.recording.recorder, self.recording.tensors, set()

        def is_write(change: Change) -> bool:
            old, new = change.old, change.new
            if not (change.assigns_tensor and torch.is_tensor(old)) or new.is_nested:
                return False
            if change.is_recomputed:
                return True
            root = recorder.root(new.traced.value)
            source = tensors.root_tensor(root)
            is_other = source is not None and source is not old and not new.traced.from_arguments
            is_own = id(old) in self._own.private and self._own.is_held_once(old)
            is_new = root.id not in roots and not roots.add(root.id)  # type: ignore[func-returns-value]
            is_free = is_own or (self._is_standalone and id(old) not in self._own_state.seen)
            return (
                is_free
                and is_new
                and not is_other
                and (old.dtype, old.shape) == (new.dtype, new.shape)
            )

        return [change for change in changes if is_write(change)]

    def write_back(self, assignments: list[Change], results: list[Any]) -> list[Any]:
        """Turns `assignments` into writes. Returns the graph's outputs for `results`, with copies
        of the program's own tensors."""
        recording = self.recording
        writes = [change for change in assignments if not change.is_recomputed]
        for change in assignments:
            change.undo()
        with recording.active():
            for change in writes:
                recording.tensors.make_writable(self._root_of(change.old))
            copied = [each.clone() if self._is_state(each) else each for each in results]
            values = [each.new.clone() if self._is_state(each.new) else each.new for each in writes]
            for change, value in zip(writes, values, strict=True):
                change.old.copy_(value)
        results[:] = copied
        with recording.aside():
            return recording.operands(results)

    def _root_of(self, tensor: torch.Tensor) -> Recorded:
        return self.recording.recorder.root(self.recording.tensors.traced(tensor).value)

    def _is_state(self, value: object) -> bool:
        if not isinstance(value, torch.Tensor):
            return False
        root = self._root_of(value)
        tensor = self.recording.tensors.root_tensor(root)
        is_held = any(tensor is each for each in self.recording.tensors.held)
        return is_held and (self._is_standalone or id(tensor) in self._own_state.seen)

    def _weakened(self, value: Any) -> Any:
        if type(value) is StandIn:
            return weakref.ref(value), value.traced
        return value if isinstance(value, torch.Tensor) else value.node.hint

    def has_survivors(self) -> bool:
        """Whether a stand-in has been stored somewhere. A cycle of garbage may hold one too."""
        for generation in 1, 2:
            if self.recording.tensors.survivors():
                gc.collect(generation)
        return bool(self.recording.tensors.survivors())

    def agrees_with(self, other: "Take") -> bool:
        """Whether both have done the same at the present sizes. Each must have become a graph."""
        ours, theirs = self.recording.recorder, other.recording.recorder
        return (ours.fingerprint, self._used, self.form) == (
            theirs.fingerprint,
            other._used,
            other.form,
        )

    def whole_graph(self) -> Graph:
        """The graph of this very call, even if the next call may do something else."""
        outputs = [*computed_in(self._present_result()), *self.recording.tensors.survivors()]
        with self.recording.aside():
            return self.recording.recorder.finish(self.recording.operands(outputs))

    def inputs(self) -> tuple[Any, ...]:
        given = (as_tensor(self.call.leaves[place]) for place in self.places)
        return *given, *self.recording.tensors.held

    # Ending.

    def _present_result(self) -> Any:
        if self.result is ABSENT and self.template is not None:
            tensors = self.recording.tensors
            values = [
                hole
                if type(hole) is not tuple
                else _alive(hole[0]()) or [tensors.stand_in(hole[1])]
                for hole in self._holes
            ]
            values = [each[0] if type(each) is list else each for each in values]
            self.result = self.template(values, self.call.args, self.call.kwargs)
        return self.result

    def complete(self) -> Any:
        """Runs what is left, and returns the result."""
        result, recording = self._present_result(), self.recording
        for place in self.call.tensors:
            leaf = self.call.leaves[place]
            if isinstance(leaf, np.ndarray) and not leaf.flags.writeable and recording.written:
                start = leaf.__array_interface__["data"][0]
                if any(tensor.data_ptr() == start for tensor in recording.written):
                    raise InvalidProgram(
                        f"the code writes {self.call.names[place]}, which is read-only"
                    )

        # An argument that comes back is the caller's own object.
        def original(leaf: Any) -> Any:
            is_argument = type(leaf) is StandIn and any(leaf.traced is x for x in self._inputs)
            return leaf.traced.real if is_argument and not recording.is_trial else leaf

        result = map_containers(result, original)
        recording.make_all_real()
        return result

    def undo(self) -> None:
        """Takes back what a trial has done to Python's objects. If another thread has run in the
        meantime, a change outside the module may be that thread's, and stays if it could be."""
        own, outside = self.changes()
        is_alone = time_of_other_threads() == self._other_threads
        ours = [each for each in outside if is_alone or each.holds_stand_in()]
        for change in [*own, *ours, *self.marked]:
            change.undo()
        self.marked = []
        self._own_state.restore_generators()
        if is_alone:
            self.state.restore_generators()


def _alive(stand_in: Any) -> list[Any]:
    return [] if stand_in is None else [stand_in]


def map_containers(value: Any, change: Any) -> Any:
    """Like `map_leaves`, but it enters only tuples, lists and dicts."""
    if type(value) in (tuple, list):
        items = [map_containers(item, change) for item in value]
        return (
            value if all(a is b for a, b in zip(items, value, strict=True)) else type(value)(items)
        )
    if type(value) is dict:
        entries = {key: map_containers(item, change) for key, item in value.items()}
        return value if all(entries[key] is item for key, item in value.items()) else entries
    return change(value) if isinstance(value, torch.Tensor) else value


def as_arrays(result: Any) -> Any:
    return map_leaves(result, lambda x: x.detach().numpy() if isinstance(x, torch.Tensor) else x)
