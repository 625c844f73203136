"""What happens to a call of Python code that no capture stands for.

The call is recorded. If its Python could be skipped the next time, the recording becomes a capture,
which the dispatcher replays from then on. Otherwise the Python runs in each call, and what it
dispatches is compiled piece by piece.
"""

import contextlib
import dataclasses
import os
import threading
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from fuseline import _torch_private as private
from fuseline._capture.arguments import Call, as_tensor, parts_of
from fuseline._capture.copies import OutsideWeights
from fuseline._capture.declarations import Size, Sizes, size_name
from fuseline._capture.recording import NeedsData, present_recording
from fuseline._capture.source import Source
from fuseline._capture.standalone import standalone_graph
from fuseline._capture.take import Take, as_arrays, map_containers
from fuseline._capture.tensors import Resources
from fuseline._core import (
    Boxed,
    Compiled,
    Graph,
    InvalidProgram,
    ProgramCache,
    Snapshot,
    Unsupported,
    Variation,
    Weight,
    is_logging,
    log,
    objection,
    source_of,
    with_weights,
)
from fuseline._program import derivatives
from fuseline._program.fallback import Fallback

if TYPE_CHECKING:
    from fuseline._program import Options, Program

# Calls that keep needing their Python are watched this many times, and then once in so many calls.
_FIRST_WATCHED, _CALLS_BETWEEN_WATCHED = 4, 64

# Each capture that a call's data fails costs a run up to that check.
_MOST_DATA_MISSES = 8

_MOST_REFUSALS = 3
_MOST_FAMILIES = 1024


@dataclasses.dataclass(eq=False)
class Family:
    """What is known of calls that differ only in sizes, strides and values that are no tensors."""

    variation: Variation = dataclasses.field(default_factory=Variation)
    refusals: int = 0  # How often sizes could not be left open.
    data_misses: int = 0
    calls_with_python: int = 0  # In a row.


@dataclasses.dataclass(eq=False)
class Capture:
    """The dispatcher reads the first six fields. See `bindings/dispatcher.cpp`."""

    compiled: Compiled
    held: tuple[Any, ...]  # The program's inputs after those from the arguments.
    state: Snapshot  # It must hold.
    rebuild: Any
    is_symbolic: bool
    integer_positions: list[int]  # For each int among the arguments, its place as an input or -1.

    family: Family
    places: list[int]
    facts: dict[str, str]
    reads_data: bool
    has_outside_weights: bool


class CodeRunner:
    def __init__(self, program: "Program", source: Source, options: "Options") -> None:
        self.source, self._is_strict = source, options.strict
        self.fallback = Fallback()
        self.programs = ProgramCache(
            options.threads, options.exact, None if options.strict else self.fallback
        )
        self._resources = Resources(source.own, OutsideWeights(options.threads), self.programs)
        self._families: dict[object, Family] = {}
        self._state_count = 0
        self._lock, self._process = threading.RLock(), os.getpid()
        self._example: Any = None  # For `build`.
        self.pieces: list[Compiled] = []  # Those of the last call, if its Python has run.
        self.whole: Compiled | None = None  # The capture that such a call has become.
        program._serve_code(parts_of, not source.is_trusted)

    @contextlib.contextmanager
    def exclusively(self) -> Iterator[bool]:
        """Recordings take turns, since they share the module. Yields whether it had to wait."""
        if self._process != os.getpid():  # The thread that held the lock was not forked.
            self._lock, self._process = threading.RLock(), os.getpid()
        lock = self._lock
        has_waited = not lock.acquire(blocking=False) and lock.acquire()
        try:
            yield has_waited
        finally:
            lock.release()

    @private.hidden_from_dynamo
    def call(self, program: "Program", args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        outer = present_recording()
        with contextlib.ExitStack() as stack:
            if outer is not None:
                outer.hand_over("calls another program")
                stack.enter_context(outer.aside())
            has_waited = stack.enter_context(self.exclusively())
            if (has_waited or outer) and (replayed := program._replay(args, kwargs)):
                return replayed[0]
            call = self.source.call(args, kwargs)
            derivatives.refuse_tangents(call.leaves)
            references = self.source.own.count_references()
            result = self._record_call(program, call)
            if self.source.own.count_references() > references:
                result = self._without_weights(result)
            return result

    def _record_call(self, program: "Program", call: Call) -> Any:
        family = self._family_of(program, call)
        count = family.calls_with_python
        is_watched = count < _FIRST_WATCHED or count % _CALLS_BETWEEN_WATCHED == 0
        is_watched &= family.data_misses < _MOST_DATA_MISSES
        with self._take(program, call, is_trial=False, is_watched=is_watched) as take:
            capture = self._capture(program, take, family)
            family.calls_with_python = 0 if capture else count + 1

            # The graph is compiled in any case, so it makes this call too if it safely can.
            recording = take.recording
            if capture and not recording.has_acted:
                if replayed := program._replay(call.args, call.kwargs):
                    return replayed[0]
                program._drop_capture(capture)
            if is_watched and not capture:
                slots = (change for change in take.changes()[0] if change.assigns_tensor)
                self.source.own.assigned = [(each.fact.subject, each.key) for each in slots]
            result = take.complete()
            program._last, self.pieces = None, recording.tensors.pieces
            self.whole = capture and capture.compiled
            result = derivatives.guard(result, call.leaves, recording.written)
            return as_arrays(result) if call.gives_arrays else result

    def _without_weights(self, result: Any) -> Any:
        """The call has let out a part of the module. A result that is a weight becomes a copy."""
        own = self.source.own
        own.keep_readable()
        return map_containers(result, lambda x: x.detach().clone() if id(x) in own.weights else x)

    @private.hidden_from_dynamo
    def prepare(
        self, program: "Program", args: tuple[Any, ...], kwargs: dict[str, Any], *, whole: bool
    ) -> tuple[Compiled, tuple[Any, ...]] | None:
        """Compiles for a call, without any of its effects. If the caller wants the call as a
        `whole`, it gets a program for that, and the inputs."""
        with self.exclusively(), contextlib.ExitStack() as stack:
            stack.callback(self.source.own.settle)
            found = program._find_capture(args, kwargs)
            if found is None or (whole and found[0].reads_data):
                call = self.source.call(args, kwargs)
                family = self._family_of(program, call, counts=False)
                with self._take(program, call, is_trial=True) as take:
                    try:
                        found = self._prepare_take(program, take, family, whole)
                    finally:
                        take.undo()
            else:
                found = found[0].compiled, found[1]
            if found is not None:
                found[0].prepare(found[1], True)
                program._last = found[0]
            return found  # type: ignore[no-any-return]

    def _prepare_take(self, program: "Program", take: Take, family: Family, whole: bool) -> Any:
        if capture := self._capture(program, take, family):
            leaves = [as_tensor(take.call.leaves[place]) for place in capture.places]
            return capture.compiled, (*leaves, *capture.held)
        if whole:
            compiled, constants = self.programs.find(take.whole_graph(), False)
            found = compiled, (*take.inputs(), *constants)
        # The pieces are compiled by running them, on copies.
        _, outside = take.changes()
        take.marked = [change for change in outside if change.holds_stand_in()]
        take.complete()
        self.pieces = take.recording.tensors.pieces
        return found if whole else None

    def last_graph(self, program: "Program") -> Graph:
        """The tensors that the code holds are among its weights, as they are now."""
        compiled = program._last or self.whole or self.pieces[-1]
        graph = compiled.graph
        held = next((each.held for each in program._captures if each.compiled is compiled), ())
        if any(isinstance(each, Boxed) for each in held):
            return graph
        inputs = graph.inputs[len(graph.inputs) - len(held) :]
        copies = (Weight(each.detach()) if torch.is_tensor(each) else each for each in held)
        names = (value.name or f"literal_{index}" for index, value in enumerate(inputs))
        return with_weights(graph, list(zip(names, copies, strict=True)))

    def standalone(self, program: "Program", example: Any) -> tuple[Graph, dict[str, Any]]:
        """A graph that serves all calls like `example`, and a value for each input by its name."""
        example = example or self._example
        if example is None:
            raise InvalidProgram("building needs example_inputs, or an earlier call")
        call = self.source.call(*example)
        leaves = [
            torch.zeros_like(leaf, device="cpu") if getattr(leaf, "is_meta", False) else leaf
            for leaf in call.leaves
        ]
        with self.exclusively():
            call = self.source.call(*call.with_leaves(leaves, copies=False))
            return standalone_graph(self.source, self._resources, call)

    def _family_of(self, program: "Program", call: Call, *, counts: bool = True) -> Family:
        if len(self._families) >= _MOST_FAMILIES:
            self._families.clear()
        family = self._families.setdefault(call.family(), Family())
        if counts and program._find_capture(call.args, call.kwargs) is not None:
            family.data_misses += 1
        for capture in program._captures if family.data_misses == _MOST_DATA_MISSES else ():
            if capture.family is family and capture.reads_data:
                program._drop_capture(capture)
        return family

    @contextlib.contextmanager
    def _take(
        self, program: "Program", call: Call, *, is_trial: bool, is_watched: bool = True
    ) -> Iterator[Take]:
        """A concrete recording that has run. Afterwards no capture is left that it made wrong."""
        own = self.source.own
        if is_watched:
            self.source.declared_sizes(call)
            self._example = self._example or _outline(call, keeps_data=False)
            self._log_miss(program, call)
            self._drop_stale(program, is_own_changed=own.make_private())
        options = {"is_trial": is_trial, "is_watched": is_watched, "is_strict": self._is_strict}
        try:
            with Take(self.source, self._resources, call, **options) as take:
                take.run({})
                self._report_fallbacks(take)
                yield take
        finally:
            self._drop_stale(program, is_own_changed=own.root is not None and own.has_changed())

    def _drop_stale(self, program: "Program", *, is_own_changed: bool = False) -> None:
        """Captures do not check the program's own module, which only a recording can change."""
        has_new_state = self._state_count != self.source.own.state_count
        self._state_count = self.source.own.state_count
        stale = [
            capture
            for capture in program._captures
            if is_own_changed
            or has_new_state
            or (capture.has_outside_weights and not capture.state.holds())
        ]
        for capture in stale:
            program._drop_capture(capture)
        if has_new_state or any(capture.has_outside_weights for capture in stale):
            del stale[:]
            self.programs.clear()

    def _report_fallbacks(self, take: Take) -> None:
        foreign = take.recording.foreign
        if foreign and self._is_strict:
            take.undo()
            names, line = ", ".join(sorted(foreign)), next(iter(foreign.values()))
            raise Unsupported(f"unknown or unsupported operators: {names}\n  at {line}")
        self.fallback.report(name.partition(".")[0] for name in foreign)

    def _capture(self, program: "Program", take: Take, family: Family) -> Capture | None:
        """Adds the most general capture that is known to agree with `take`, if there is one."""
        call = take.call
        graph = take.graph() if take.is_watched else None
        if not program._captures and graph and take.recording.recorder.late_assumptions > 0:
            self._example = _outline(call, keeps_data=True)
        if graph is None:
            if take.is_watched:
                log(f"the Python of this call cannot be skipped, since {take.obstacle}")
            return None

        declared = self.source.declared_sizes(call)
        self._drop_stale(program)
        with contextlib.ExitStack() as stack:
            best, is_symbolic = take, False
            for sizes, must_agree in self._tries(take, declared, family):
                trial = Take(self.source, self._resources, call, is_trial=True, earlier=take)
                general = self._symbolic_graph(stack.enter_context(trial), take, sizes, must_agree)
                if general is not None:
                    best, graph, is_symbolic = trial, general, bool(sizes)
                    break
                family.refusals += 1
            self._warn_of_fixed_sizes(program, best, declared)

            keeps_types = is_symbolic or any(size.is_fixed for size in declared.values())
            compiled, constants = self.programs.find(graph, keeps_types)
            assert best.template is not None
            capture = Capture(
                compiled,
                (*best.recording.tensors.held, *constants),
                best.state,
                None if best.template.is_plain else best.template,
                is_symbolic,
                [
                    best.places.index(place) if place in best.places else -1
                    for place in call.integers
                ],
                family,
                best.places,
                call.facts(),
                best.recording.recorder.late_assumptions > 0,
                best.recording.tensors.has_outside_weights(),
            )
        program._add_capture(capture, call.args, call.kwargs)
        return capture

    def _tries(self, take: Take, declared: Sizes, family: Family) -> list[tuple[Sizes, bool]]:
        """The sets of sizes to leave open, best first, each with whether it needs evidence."""
        call, varied, names = take.call, Sizes(), dict[int, str]()
        measures = family.variation.observe(tuple(map(as_tensor, call.leaves)))
        for place, dim, group in sorted(measures, key=lambda each: each[0] in call.integers):
            varied[place, dim] = Size(names.setdefault(group, size_name(call.names[place], dim)))
        varied = {key: size for key, size in varied.items() if key not in declared}
        if self.source.is_trusted:
            varied.clear()  # Dynamo decides.
        stated = {key: size for key, size in declared.items() if not size.is_fixed}

        # Ints steer Python code more often than sizes do, so they are given up first.
        without_ints = {key: size for key, size in varied.items() if key[0] in call.tensors}
        tries = [{**stated, **varied}, {**stated, **without_ints}, stated]
        reads_numbers = take.recording.recorder.late_numbers > 0
        return [
            (sizes, sizes != stated or not stated)
            for index, sizes in enumerate(tries)
            if (sizes or reads_numbers)
            and sizes not in tries[index + 1 :]
            and family.refusals < _MOST_REFUSALS * (1 + index)
        ]

    @staticmethod
    def _symbolic_graph(trial: Take, take: Take, sizes: Sizes, must_agree: bool) -> Graph | None:
        try:
            trial.run(sizes)
            graph = trial.graph()
        except (Exception, NeedsData) as failure:
            log(f"some sizes stay fixed, because of {type(failure).__name__}: {failure}")
            return None
        finally:
            trial.undo()
        if graph is None or (must_agree and not trial.agrees_with(take)):
            log(
                f"some sizes stay fixed, because {trial.obstacle or 'the code tells them from ints'}"
            )
            return None
        return graph

    def _warn_of_fixed_sizes(self, program: "Program", take: Take, declared: Sizes) -> None:
        recording, measures = take.recording, take.call.measures()
        names = {
            size.name
            for key, size in declared.items()
            if size.must_vary and measures[key] > 1
            if not recording.is_symbolic or size.name in recording.recorder.fixed_sizes
        }
        if names and not program._captures:
            warnings.warn(
                f"Fuseline compiles for each value of {', '.join(sorted(names))}, because the code "
                "depends on its value",
                stacklevel=2,
            )

    def _log_miss(self, program: "Program", call: Call) -> None:
        if not is_logging():
            return
        facts, lines = call.facts(), ["capturing a call"]
        for capture in program._captures[-4:]:
            reason = "; ".join(
                f"{name} is {facts.get(name, 'absent')}, not {capture.facts.get(name, 'absent')}"
                for name in {**facts, **capture.facts}
                if facts.get(name) != capture.facts.get(name)
            )
            if not capture.state.holds():
                reason = "a global, a closure or a class that its code reads has changed"
            elif capture.is_symbolic and capture.family is self._families.get(call.family()):
                inputs = (
                    *(as_tensor(call.leaves[place]) for place in capture.places),
                    *capture.held,
                )
                reason = objection(source_of(capture.compiled), inputs) or reason
            lines.append(f"a capture misses: {reason or 'the arguments or their data differ'}")
        log("\n  ".join(lines))


def _outline(call: Call, *, keeps_data: bool) -> Any:
    """Arguments like those of `call`. They keep no memory alive, unless the code reads it."""

    def outlined(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor) or leaf.layout != torch.strided or leaf.is_nested:
            return leaf
        if keeps_data:
            return leaf.detach().clone()
        return torch.empty(leaf.shape, dtype=leaf.dtype, device="meta")

    return call.with_leaves([outlined(as_tensor(leaf)) for leaf in call.leaves], copies=True)
