"""What happens to a call of Python code that no capture stands for.

The call is recorded. If its Python could be skipped the next time, the recording becomes a capture,
which the dispatcher replays from then on. Otherwise the Python runs in each call, and what it
dispatches is compiled piece by piece.
"""

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from fuseline import _torch_private as private
from fuseline._capture.arguments import Call, as_arrays, parts_of
from fuseline._capture.captures import Capture, Family, generalize
from fuseline._capture.misses import log_miss
from fuseline._capture.outside_weights import OutsideWeights
from fuseline._capture.recorded_call import RecordedCall
from fuseline._capture.recording import present_recording
from fuseline._capture.results import map_containers
from fuseline._capture.source import Source
from fuseline._capture.standalone import standalone_graph
from fuseline._capture.tensors import Resources
from fuseline._collector import without_collection
from fuseline._core import (
    Boxed,
    Compiled,
    Error,
    Graph,
    InvalidProgram,
    ProgramCache,
    Unsupported,
    Weight,
    is_logging,
    log,
    with_weights,
)
from fuseline._program import derivatives
from fuseline._program.build import Standalone
from fuseline._program.fallback import Fallback

if TYPE_CHECKING:
    from fuseline._program import Program
    from fuseline._program.options import Options

# Calls that keep needing their Python are watched this many times, and then once in so many calls.
_FIRST_WATCHED, _CALLS_BETWEEN_WATCHED = 4, 64

# Each capture that a call's data fails costs a run up to that check.
_MOST_DATA_MISSES = 8

_MOST_FAMILIES = 1024

# A program, with inputs for it.
Prepared = tuple[Compiled, tuple[Any, ...]]


class CodeRunner:
    def __init__(self, program: "Program", source: Source, options: "Options") -> None:
        self.source, self._is_strict = source, options.strict
        self.fallback = Fallback()
        self.programs = ProgramCache(options, None if options.strict else self.fallback)
        self._resources = Resources(source.own, OutsideWeights(), self.programs)
        self._families: dict[object, Family] = {}
        self._state_count = 0
        self._lock, self._process = threading.RLock(), os.getpid()
        self._example: Any = None  # For `build`.
        self.pieces: list[Compiled] = []  # What the last call ran, if its Python ran too.
        self._whole: Compiled | None = None  # The capture that such a call has become.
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

    # Calls.

    @private.hidden_from_dynamo
    def call(self, program: "Program", args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        outer, own = present_recording(), self.source.own
        with contextlib.ExitStack() as stack:
            if outer is not None:
                outer.hand_over("calls another program")
                stack.enter_context(outer.aside())
            has_waited = stack.enter_context(self.exclusively())
            if outer is not None and outer.is_trial:
                return self._try_call(program, self.source.call(args, kwargs))
            if (has_waited or outer) and (replayed := program._replay(args, kwargs)):
                return replayed[0]
            call = self.source.call(args, kwargs)
            derivatives.refuse_tangents(call.leaves)
            result = self._record_call(program, call)
            return map_containers(
                result, lambda x: x.detach().clone() if id(x) in own.weights else x
            )

    def _record_call(self, program: "Program", call: Call) -> Any:
        family = self._family_of(call)
        self._count_data_miss(program, call, family)
        count = family.calls_with_python
        is_due = count < _FIRST_WATCHED or count % _CALLS_BETWEEN_WATCHED == 0
        is_watched = is_due and family.data_misses < _MOST_DATA_MISSES
        with self._recorded(program, call, is_trial=False, is_watched=is_watched) as recorded:
            capture = self._capture(program, recorded) if is_watched else None
            family.calls_with_python = 0 if capture else count + 1

            # The graph is compiled in any case, so it makes this call too if it safely can.
            recording = recorded.recording
            if capture and not recording.effects.have_happened:
                if replayed := program._replay(call.args, call.kwargs):
                    return replayed[0]
                program._drop_capture(capture)
            if is_watched and not capture:
                changes = (each for each in recorded.own_changes() if each.assigns_tensor)
                self.source.own.assigned = [(each.fact.subject, each.key) for each in changes]
            result = recorded.complete()
            program._last, self.pieces = None, recording.tensors.pieces
            self._whole = capture.compiled if capture else None
            result = derivatives.guard(result, call.leaves, recording.effects.written)
            return as_arrays(result) if call.gives_arrays else result

    def _rerun(self, program: Any, args: Any, kwargs: Any) -> tuple[Any] | None:
        """Gives the code the error of its operator where eager would raise it, so that it can
        handle that. None if it does not."""
        own, call = self.source.own, self.source.call(args, kwargs)
        with self.exclusively(), contextlib.suppress(Error):
            leases = own.leases()
            with self._recorded(program, call, is_trial=False, is_eager=True) as recorded:
                result = recorded.complete()
            own.keep_readable()  # The code may now hold views of its weights.
            del leases
            result = derivatives.guard(result, call.leaves, [])
            return (as_arrays(result) if call.gives_arrays else result,)
        return None

    def _try_call(self, program: "Program", call: Call) -> Any:
        """Gives the result of a call, without any of its effects."""
        with self._recorded(program, call, is_trial=True) as recorded:
            try:
                return recorded.complete()
            finally:
                recorded.undo()

    @private.hidden_from_dynamo
    def prepare(
        self, program: "Program", args: tuple[Any, ...], kwargs: dict[str, Any], *, whole: bool
    ) -> Prepared | None:
        """Compiles for a call, without any of its effects. If the caller wants the call as a
        `whole`, it gets one program for that."""
        with self.exclusively(), contextlib.ExitStack() as stack:
            stack.callback(self.source.own.settle)
            prepared: Prepared | None
            found = program._find_capture(args, kwargs)
            if found is not None and not (whole and found[0].reads_data):
                prepared = found[0].compiled, found[1]
            else:
                call = self.source.call(args, kwargs)
                recorded = stack.enter_context(self._recorded(program, call, is_trial=True))
                stack.callback(recorded.undo)
                prepared = self._prepare_recorded(program, recorded, whole)
            if prepared is not None:
                prepared[0].prepare(prepared[1], True)
                program._last = prepared[0]
            return prepared

    def _prepare_recorded(
        self, program: "Program", recorded: RecordedCall, whole: bool
    ) -> Prepared | None:
        if capture := self._capture(program, recorded):
            return capture.compiled, capture.inputs(recorded.call.leaves)
        prepared = None
        if whole:
            compiled, constants = self.programs.find(recorded.whole_graph(), False)
            prepared = compiled, (*recorded.graph_inputs(), *constants)
        recorded.complete()  # The pieces are compiled by running them.
        self.pieces = recorded.recording.tensors.pieces
        return prepared

    @contextlib.contextmanager
    def _recorded(
        self,
        program: "Program",
        call: Call,
        *,
        is_trial: bool,
        is_watched: bool = True,
        is_eager: bool = False,
    ) -> Iterator[RecordedCall]:
        """A concrete recording that has run. Afterwards no capture is left that it made wrong."""
        own = self.source.own
        if is_watched:
            self.source.declared_sizes(call)
            self._example = self._example or call.outline(keeps_data=False)
            if is_logging():
                log_miss(program._captures, call, self._family_of(call))
            self._drop_stale(program, is_own_changed=own.make_private())
        # A collection would be slow, and would upset the count of references.
        with without_collection() if is_watched else contextlib.nullcontext():
            recorded = RecordedCall(
                self.source,
                self._resources,
                call,
                is_trial=is_trial,
                is_watched=is_watched,
                is_strict=self._is_strict,
            )
            references = own.count_references()
            try:
                with recorded:
                    recorded.recording.is_eager = is_eager
                    recorded.run({})
                    self._report_fallbacks(recorded)
                    yield recorded
                own.keep_readable_if_let_out(references)
            finally:
                self._drop_stale(program, is_own_changed=own.root is not None and own.has_changed())

    def _report_fallbacks(self, recorded: RecordedCall) -> None:
        foreign = recorded.recording.foreign
        if foreign and self._is_strict:
            recorded.undo()
            names, line = ", ".join(sorted(foreign)), next(iter(foreign.values()))
            raise Unsupported(f"unknown or unsupported operators: {names}\n  at {line}")
        self.fallback.report(name.partition(".")[0] for name in foreign)

    # The set of captures.

    def _capture(self, program: "Program", recorded: RecordedCall) -> Capture | None:
        """Adds a capture for the call, unless its Python must run each time."""
        call, graph, is_first = recorded.call, recorded.graph(), not program._captures
        if graph is None:
            log(f"the Python of this call cannot be skipped, since {recorded.recording.obstacle}")
            return None
        if is_first and recorded.recording.recorder.late_assumptions > 0:
            self._example = call.outline(keeps_data=True)
        self._drop_stale(program)
        family = self._family_of(call)
        rerun = functools.partial(self._rerun, weakref.proxy(program))
        capture = generalize(recorded, graph, family, self._resources, rerun, warns=is_first)
        program._add_capture(capture, call.args, call.kwargs)
        return capture

    def _family_of(self, call: Call) -> Family:
        key = call.family()
        if key not in self._families:
            if len(self._families) >= _MOST_FAMILIES:
                self._families.clear()
            self._families[key] = Family()
        return self._families[key]

    def _count_data_miss(self, program: "Program", call: Call, family: Family) -> None:
        """A capture that admits a call and yet has not made it must have failed on its data."""
        if not program._captures or program._find_capture(call.args, call.kwargs) is None:
            return
        family.data_misses += 1
        if family.data_misses == _MOST_DATA_MISSES:
            for capture in program._captures:
                if capture.family is family and capture.reads_data:
                    program._drop_capture(capture)

    def _drop_stale(self, program: "Program", *, is_own_changed: bool = False) -> None:
        """Captures do not check the program's own module, which only a recording can change."""
        has_new_state = self._state_count != self.source.own.state_count
        self._state_count = self.source.own.state_count
        has_old_weights = has_new_state
        for capture in program._captures:
            is_outdated = capture.has_outside_weights and not capture.state.holds()
            if is_own_changed or has_new_state or is_outdated:
                has_old_weights |= capture.has_outside_weights
                program._drop_capture(capture)
        if has_old_weights:
            self.programs.clear()

    # Graphs for the user.

    def last_graph(self, program: "Program") -> Graph:
        """The tensors that the code holds are among its weights, as they are now."""
        compiled = program._last or self._whole or self.pieces[-1]
        graph = compiled.graph
        held = next((each.held for each in program._captures if each.compiled is compiled), ())
        if any(isinstance(each, Boxed) for each in held):
            return graph
        inputs = graph.inputs[len(graph.inputs) - len(held) :]
        copies = (Weight(each.detach()) if torch.is_tensor(each) else each for each in held)
        names = (value.name or f"literal_{index}" for index, value in enumerate(inputs))
        return with_weights(graph, list(zip(names, copies, strict=True)))

    def standalone(self, program: "Program", example: Any) -> Standalone:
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
