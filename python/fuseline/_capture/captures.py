"""Turns a recorded call into the most general capture that is known to agree with it.

The call is first recorded with its own sizes. If some are to be dynamic, it is recorded again with
symbolic ones. Where nobody has declared those, the second recording must do what the first did.
"""

import contextlib
import dataclasses
import warnings
from typing import Any

from fuseline._capture.arguments import as_tensor
from fuseline._capture.declarations import Size, Sizes, size_name
from fuseline._capture.recorded_call import RecordedCall
from fuseline._capture.stand_ins import NeedsData
from fuseline._capture.tensors import Resources
from fuseline._core import Compiled, Graph, Snapshot, Variation, log

_MOST_REFUSALS = 3


@dataclasses.dataclass(eq=False)
class Family:
    """What is known of calls that differ only in sizes, strides and values that are no tensors."""

    variation: Variation = dataclasses.field(default_factory=Variation)
    refusals: int = 0  # How often sizes could not be made dynamic.
    data_misses: int = 0  # How often a call has had other data than the code of a capture read.
    calls_with_python: int = 0  # How many calls in a row could not become a capture.


@dataclasses.dataclass(eq=False)
class Capture:
    """The dispatcher reads the first seven fields. See `bindings/dispatcher.cpp`."""

    compiled: Compiled
    held: tuple[Any, ...]  # The program's inputs after those from the arguments.
    state: Snapshot  # It must hold.
    rebuild: Any  # Makes the result from the outputs. With None, they are the result.
    rerun: Any  # Runs the Python of a call whose operators have failed on their data.
    is_symbolic: bool
    integer_positions: list[int]  # For each int among the arguments, its place as an input or -1.

    family: Family
    places: list[int]  # Which of a call's leaves are inputs.
    facts: dict[str, str]
    reads_data: bool
    has_outside_weights: bool

    def inputs(self, leaves: list[Any]) -> tuple[Any, ...]:
        return *(as_tensor(leaves[place]) for place in self.places), *self.held


def generalize(
    concrete: RecordedCall,
    graph: Graph,
    family: Family,
    resources: Resources,
    rerun: Any,
    *,
    warns: bool,
    expected: Sizes | None = None,
) -> Capture:
    """`graph` is that of `concrete`. If it `warns`, it names the declared sizes that stay fixed.
    The sizes that are `expected` to vary count as if they had."""
    source, call = concrete.source, concrete.call
    declared = source.declared_sizes(call)
    with contextlib.ExitStack() as stack:
        best, is_symbolic = concrete, False
        for sizes, must_agree in _tries(concrete, declared, expected or {}, family):
            trial = RecordedCall(source, resources, call, is_trial=True, earlier=concrete)
            general = _symbolic_graph(stack.enter_context(trial), concrete, sizes, must_agree)
            if general is not None:
                best, graph, is_symbolic = trial, general, bool(sizes)
                break
            family.refusals += 1
        if warns:
            _warn_of_fixed_sizes(best, declared)

        keeps_types = is_symbolic or any(size.is_fixed for size in declared.values())
        compiled, constants = resources.programs.find(graph, keeps_types)
        places, template, recording = best.inputs.places, best.template, best.recording
        return Capture(
            compiled,
            (*recording.tensors.held, *constants),
            best.state,
            None if template is None or template.is_plain else template,
            None if source.is_trusted or recording.effects.written else rerun,
            is_symbolic,
            [places.index(place) if place in places else -1 for place in call.integers],
            family,
            places,
            call.facts(),
            recording.recorder.late_assumptions > 0,
            recording.tensors.has_outside_weights(),
        )


def _tries(
    concrete: RecordedCall, declared: Sizes, expected: Sizes, family: Family
) -> list[tuple[Sizes, bool]]:
    """The sets of sizes to make dynamic, best first, each with whether it needs evidence."""
    call, varied = concrete.call, Sizes()
    if not concrete.source.is_trusted:  # Otherwise Dynamo decides.
        names: dict[int, str] = {}  # Sizes that have always been equal are in one group.
        measures = family.variation.observe(tuple(map(as_tensor, call.leaves)))
        for place, dim, group in sorted(measures, key=lambda each: each[0] in call.integers):
            name = names.setdefault(group, size_name(call.names[place], dim))
            if (place, dim) not in declared:
                varied[place, dim] = Size(name)
    varied.update(expected)
    stated = {key: size for key, size in declared.items() if not size.is_fixed}

    # Ints steer Python code more often than sizes do, so they are given up first. Even with no
    # dynamic size, a symbolic recording keeps the numbers that are read from tensors dynamic.
    without_ints = {key: size for key, size in varied.items() if key[0] in call.tensors}
    tries = [{**stated, **varied}, {**stated, **without_ints}, stated]
    if expected:  # At a size of 1, eager leaves out copies that a symbolic recording makes.
        present = call.measures()
        tries.insert(1, {key: size for key, size in varied.items() if present[key] != 1})
    reads_numbers = concrete.recording.recorder.late_numbers > 0
    return [
        (sizes, sizes != stated or not stated)
        for index, sizes in enumerate(tries)
        if (sizes or reads_numbers)
        and sizes not in tries[index + 1 :]
        and family.refusals < _MOST_REFUSALS * (1 + index)
    ]


def _symbolic_graph(
    trial: RecordedCall, concrete: RecordedCall, sizes: Sizes, must_agree: bool
) -> Graph | None:
    try:
        trial.run(sizes)
        graph = trial.graph()
    except (Exception, NeedsData) as failure:
        log(f"some sizes stay fixed, because of {type(failure).__name__}: {failure}")
        return None
    finally:
        trial.undo()
    if graph is None or (must_agree and not trial.agrees_with(concrete)):
        reason = trial.recording.obstacle or "the code tells them from ints"
        log(f"some sizes stay fixed, because {reason}")
        return None
    return graph


def _warn_of_fixed_sizes(recorded: RecordedCall, declared: Sizes) -> None:
    recording, measures = recorded.recording, recorded.call.measures()
    names = {
        size.name
        for key, size in declared.items()
        if size.must_vary and measures[key] > 1
        if not recording.is_symbolic or size.name in recording.recorder.fixed_sizes
    }
    if names:
        warnings.warn(
            f"Fuseline compiles for each value of {', '.join(sorted(names))}, because the code "
            "depends on its value",
            stacklevel=2,
        )
