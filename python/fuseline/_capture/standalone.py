"""The graph of `fuseline.capture` and `Program.build`, which cannot go back to its Python code."""

import contextlib
import itertools
from typing import Any, NamedTuple

import torch

from fuseline._aten import is_plain
from fuseline._capture.arguments import Call, as_tensor
from fuseline._capture.changes import Change
from fuseline._capture.copies import overlapping
from fuseline._capture.declarations import Sizes
from fuseline._capture.recorded_call import RecordedCall
from fuseline._capture.results import computed_in, form_of
from fuseline._capture.source import Source
from fuseline._capture.stand_ins import NeedsData
from fuseline._capture.tensors import Resources
from fuseline._core import (
    Graph,
    InvalidProgram,
    Unsupported,
    Weight,
    objection,
    with_variant,
    with_weights,
)
from fuseline._program.build import Standalone

# With more names than this, only one at a time is tried at 0 and 1.
_MOST_COMBINED = 4


class _Recorded(NamedTuple):
    graph: Graph
    places: list[int]
    form: object
    fixed_sizes: list[str]


def _refusal(reason: str | None) -> Unsupported:
    return Unsupported(
        f"a graph cannot stand for this code, since {reason}\n"
        "  fuseline.compile can run it; or move that step out of the code that is captured"
    )


def _result_tree(form: Any) -> dict[str, Any] | None:
    """A result's form as `Model::calling` in C++ has it."""
    if isinstance(form, tuple):
        keys = [key if isinstance(key, str) and not key.isdigit() else None for key, _ in form[1]]
        return {"keys": keys, "items": [_result_tree(part) for _, part in form[1]]}
    return None if isinstance(form, type) else {}


class _Capturer:
    def __init__(self, source: Source, resources: Resources, call: Call, sizes: Sizes) -> None:
        self._source, self._resources, self._call, self._sizes = source, resources, call, sizes
        self._weights: dict[int, tuple[torch.Tensor, str, Weight]] = {}
        self._stashed: dict[int, Change] = {}  # Results of a first run, by their ids.

    def record(self, call: Call) -> _Recorded:
        with contextlib.ExitStack() as stack:

            def run(sizes: Sizes, earlier: RecordedCall | None = None) -> RecordedCall:
                trial = RecordedCall(
                    self._source,
                    self._resources,
                    call,
                    is_trial=True,
                    is_standalone=True,
                    earlier=earlier,
                )
                stack.enter_context(trial)
                stack.callback(trial.undo)
                trial.run(sizes)
                return trial

            concrete = run({})
            if concrete.assignments.split(concrete.changes())[1]:
                self._settle(concrete)
                concrete = run({})
            recorded = self._finished(concrete)
            if not (self._sizes or concrete.recording.recorder.late_numbers):
                return recorded
            try:
                return self._finished(run(self._sizes, concrete))
            except (Exception, NeedsData) as failure:
                if not self._sizes:
                    return recorded
                reason = str(failure) or "it needs the data of a tensor"
                raise Unsupported(f"the declared sizes cannot stay dynamic: {reason}") from failure

    def _settle(self, trial: RecordedCall) -> None:
        """The first call may fill a cache. It is then recorded again, with that in place."""
        changes = trial.changes()
        for change in trial.assignments.split(changes)[0]:
            change.undo()
        for tensor in trial.recording.tensors.survivors():
            if tensor.traced.from_arguments:
                holders = (change for change in changes if change.new is tensor)
                self._stashed[id(tensor)] = next(holders, changes[0])
        trial.complete()
        self._source.own.has_changed()

    def _finished(self, trial: RecordedCall) -> _Recorded:
        """A tensor that the call assigns is state if the code reads it, and otherwise left out."""
        recording, results = trial.recording, computed_in(trial.result)
        used = {*recording.tensors.used(), *map(id, results)}
        for key in used & self._stashed.keys():
            raise _refusal(f"it {self._stashed[key]}, and reads that in its next call")
        for change in trial.changes():
            is_unread = change.assigns_tensor and id(change.old) not in used
            if is_unread and (id(change.old) in self._stashed or change.is_recomputed):
                change.undo()
        writes, others = trial.assignments.split(trial.changes())
        trial.find_obstacle(others)
        if recording.obstacle:
            raise _refusal(recording.obstacle)

        form = form_of(trial.result, [], set(), with_numbers=False)
        outputs = recording.values_of(trial.assignments.write_back(writes, results))
        graph = with_weights(recording.recorder.finish(outputs), self._weights_of(trial))
        return _Recorded(graph, trial.inputs.places, form, recording.recorder.fixed_sizes)

    def _weights_of(self, trial: RecordedCall) -> list[tuple[str, Weight]]:
        held = trial.recording.tensors.held
        if not all(torch.is_tensor(each) and is_plain(each) for each in held):
            raise _refusal("it uses a tensor or an object that only PyTorch can")
        shared = overlapping([each for each in held if each.numel() > 0])
        if any(id(tensor) in shared for tensor in trial.recording.effects.written):
            raise _refusal("it writes a tensor that shares its memory with another weight")
        for tensor in held:
            if id(tensor) not in self._weights:
                name = self._source.own.paths.get(id(tensor)) or f"tensor_{len(self._weights)}"
                self._weights[id(tensor)] = tensor, name, Weight(tensor.detach())
        return [self._weights[id(tensor)][1:] for tensor in held]

    def call_at(self, point: dict[str, int]) -> Call:
        """The example, cut or repeated so that the names have these values."""
        leaves = [*map(as_tensor, self._call.leaves)]
        for (place, dim), size in self._sizes.items():
            if size.name not in point or place in self._call.integers:
                continue
            tensor, wanted = leaves[place], size.at(point[size.name])
            if tensor.size(dim) == 0:
                leaves[place] = tensor.new_zeros(
                    *tensor.shape[:dim], wanted, *tensor.shape[dim + 1 :]
                )
            elif tensor.size(dim) != wanted:
                leaves[place] = tensor.detach().index_select(
                    dim, torch.arange(wanted) % tensor.size(dim)
                )
        return self._source.call(*self._call.with_leaves(leaves, copies=False))

    def allows(self, name: str, value: int) -> bool:
        return all(
            (size.low or 0) <= value <= (value if size.high is None else size.high)
            and size.at(value) >= 0
            for size in self._sizes.values()
            if size.name == name
        )

    def with_small_sizes(self, point: dict[str, int], names: list[str]) -> _Recorded:
        """The graph for `point`, with a variant where it would refuse some of `names` at 0 or 1."""
        general = self.record(self.call_at(point))
        graph, tried = general.graph, set[tuple[str, int]]()
        for count in range(1, len(names) + 1 if len(names) <= _MOST_COMBINED else 2):
            for chosen, values in itertools.product(
                itertools.combinations(names, count), itertools.product((1, 0), repeat=count)
            ):
                pairs = list(zip(chosen, values, strict=True))
                if tried.intersection(pairs) or not all(itertools.starmap(self.allows, pairs)):
                    continue
                call = self.call_at({**point, **dict(pairs)})
                inputs = tuple(as_tensor(call.leaves[place]) for place in general.places)
                if "was captured for" in (objection(general.graph, inputs) or ""):
                    tried.add(pairs[0])
                    graph = self._with_variant(graph, general, point, names, *pairs[0])
        return general._replace(graph=graph)

    def _with_variant(
        self,
        graph: Graph,
        general: _Recorded,
        point: dict[str, int],
        names: list[str],
        name: str,
        value: int,
    ) -> Graph:
        """Where the code fails or returns something else, the graph goes on refusing the size."""
        try:
            variant = self.with_small_sizes({**point, name: value}, [x for x in names if x != name])
        except Exception:
            return graph
        if variant.form != general.form:
            return graph
        (place, dim), size = next(
            (key, size)
            for key, size in self._sizes.items()
            if size.name == name and key[0] in self._call.tensors
        )
        return with_variant(graph, variant.graph, general.places.index(place), dim, size.at(value))


def standalone_graph(source: Source, resources: Resources, call: Call) -> Standalone:
    """Serves all calls of the declared sizes, or says what it assumes."""
    sizes = {key: size for key, size in source.declared_sizes(call).items() if not size.is_fixed}
    standalone, measures = _Capturer(source, resources, call, sizes), call.measures()

    # The general case is recorded where no size is special.
    point = {
        size.name: size.root(measures[key]) for key, size in sizes.items() if key[0] in call.tensors
    }
    typical = {
        name: next((x for x in (value, 2, 3) if x >= 2 and standalone.allows(name, x)), value)
        for name, value in point.items()
    }
    try:
        recorded = standalone.with_small_sizes(typical, list(point))
    except Exception:
        if typical == point:
            raise
        recorded = standalone.with_small_sizes(typical := point, list(point))
    for key, size in sizes.items():
        if size.must_vary and size.name in recorded.fixed_sizes and typical.get(size.name, 2) > 1:
            raise InvalidProgram(
                f"the size {size.name} must vary, but is {measures[key]}: the code fixes it"
            )
    inputs = (as_tensor(call.leaves[place]) for place in recorded.places)
    names = [value.name for value in recorded.graph.inputs]
    examples = dict(zip(names, inputs, strict=True))
    return Standalone(recorded.graph, examples, {"result": _result_tree(recorded.form)})
