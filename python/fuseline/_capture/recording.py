"""One run of Python code, during which its operators go into a graph instead of running."""

import contextlib
import itertools
import re
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fuseline import _torch_private as private
from fuseline._aten import ATEN_CODES, TORCH_FOLDER, is_plain, memory_of
from fuseline._capture import numbers
from fuseline._capture.operators import Operator, operator_for
from fuseline._capture.special import SPECIAL, nested_tensor, run_higher_order
from fuseline._capture.stand_ins import StandIn, Traced
from fuseline._capture.state import OutsideState
from fuseline._capture.tensors import Resources, Tensors
from fuseline._capture.watching import FUSELINE_FOLDER, Owner, Watcher, owner_of
from fuseline._core import (
    Boxed,
    Error,
    ExecutionError,
    InvalidProgram,
    Obstacle,
    Recorded,
    Unsupported,
    call_watched,
)

_aten = torch.ops.aten
_CONSTANTS = frozenset({type(None), bool, float, str, torch.device})
_ENUMS = torch.dtype, torch.layout, torch.memory_format

_thread = threading.local()


def present_recording() -> "Recording | None":
    return getattr(_thread, "recording", None)


class NeedsData(BaseException):
    """Ends an attempt to record some operators without running any. No `except` should stop it."""


class _Mode(private.TorchDispatchMode):  # type: ignore[misc, name-defined]
    supports_higher_order_operators = True

    def __init__(self, recording: "Recording") -> None:
        self.recording = recording

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # PyTorch would import Dynamo for that.

    @private.hidden_from_dynamo
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.recording.dispatch(op, args, kwargs or {})


class Recording:
    def __init__(
        self,
        resources: Resources,
        state: OutsideState | None,
        *,
        is_trial: bool,
        is_strict: bool = False,
        packs_outside: bool = True,
        earlier: "Recording | None" = None,
    ) -> None:
        """A recording that `is_trial` is no call of the user's, and writes only to copies.

        With an `earlier` one of the same call it is symbolic, and runs no operator at all.
        """
        self.recorder = numbers.NumberRecorder(earlier and earlier.recorder)
        self.tensors = Tensors(self, self.recorder, resources, state if packs_outside else None)
        self.watcher = Watcher(self, state)
        self.is_trial, self.is_symbolic, self._is_strict = is_trial, earlier is not None, is_strict
        self.may_autocast = torch.is_autocast_enabled("cpu")

        self.obstacle: str | None = None  # Why the Python must run in each call.
        self.output: str | None = None  # What it prints or logs, which a graph could leave out.
        self.foreign: dict[str, str] = {}  # The operators that have run in PyTorch, with a line.
        self.written: list[torch.Tensor] = []  # The older tensors that it writes.
        self.literals: list[torch.Tensor] = []  # What `torch.tensor` and its kin have made.
        self.has_acted = False  # Whether running the whole graph now would repeat an effect.
        self.has_reshaped = False  # Whether it has changed the sizes of an older tensor.

        self._own = resources.own
        self._mode = _Mode(self)
        self._checks_before_effect: int | None = None
        self._has_pending_effect = False
        self._attempts = 0  # While positive, no operator may run.
        self._meets_autocast: bool | None = None
        self._exposed: set[object] = set()
        self._direct_call: tuple[types.FrameType, int] | None = None
        self._random_states: dict[torch.Generator, torch.Tensor] = {}
        self._rejection: tuple[Exception | None, type[Error]] = None, InvalidProgram
        self._thread_id = threading.get_ident()

    def run(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with self.active():
            watcher = self.watcher
            return call_watched(watcher.on_code, watcher.on_builtin, function, args, kwargs)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        outer, caches_casts = present_recording(), torch.is_autocast_cache_enabled()
        _thread.recording = self
        torch.set_autocast_cache_enabled(False)  # It would keep stand-ins.
        try:
            with private.without_autograd(), self.listening():
                yield
        finally:
            _thread.recording, self._direct_call = outer, None
            self.recorder.take_literal_parts()
            torch.set_autocast_cache_enabled(caches_casts)

    @property
    def checks_after_effect(self) -> bool:
        """If so, a check of data that fails would leave a call half done."""
        before = self._checks_before_effect
        return before is not None and self.recorder.late_assumptions > before

    def close(self) -> None:
        for generator, state in self._random_states.items():
            generator.set_state(state)
        self.tensors.close()
        self.written.clear()
        self.literals.clear()
        del self._mode.recording, self.watcher

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        # Entering the mode in the usual way would set flags of the whole process.
        private.push_mode(self._mode)
        try:
            yield
        finally:
            private.pop_mode(None)

    def aside(self) -> contextlib.AbstractContextManager[None]:
        """Lets operators run."""
        return private.without_mode(self._mode)

    # What the watcher and the stand-ins report.

    def needs_python(self, reason: str) -> None:
        self.obstacle = self.obstacle or f"it {reason}\n  at {self.line()}"

    def note_output(self, reason: str) -> None:
        self.output = self.output or f"it {reason}"

    def expose(self, tensor: torch.Tensor, reason: str) -> None:
        """The code is about to use the memory of `tensor`."""
        self.needs_python(reason)
        with self.aside():
            if type(tensor) is StandIn:
                self._may_run()
                self.tensors.make_real([tensor])
            self.flush()
            self._own.keep_readable(tensor)
            self._exposed.add(memory_of(tensor))
        self._exposed.discard(None)

    def hand_over(self, reason: str, frame: types.FrameType | None = None) -> None:
        """Code that cannot be recorded is about to run: another thread, or an extension's function
        that `frame` calls. It gets real tensors."""
        self.needs_python(reason)
        self._own.keep_readable()
        self.make_all_real()
        self._direct_call = frame and (frame, frame.f_lasti)

    def before_seeding(self, generator: torch.Generator, reason: str) -> None:
        self.needs_python(reason)
        with self.aside():
            self._keep_random_state(generator)
            if self._has_pending_effect:
                self.flush()

    def before_literal(self, frame: types.FrameType) -> None:
        """`torch.tensor([x])` reads a real tensor of one element without any operator."""
        self.recorder.expect_literal(frame)
        if self._has_pending_effect and any(tensor.numel() == 1 for tensor in self.written):
            self.flush()

    def _keep_random_state(self, generator: torch.Generator) -> None:
        if self.is_trial:
            self._random_states.setdefault(generator, generator.get_state())

    def _may_run(self) -> None:
        if self._attempts > 0 or self.is_symbolic:
            raise NeedsData

    def flush(self, *needed: Traced) -> None:
        self._may_run()
        self.has_acted |= self._has_pending_effect
        self._has_pending_effect = False
        with self.aside():
            self.tensors.flush(*needed)

    def make_all_real(self) -> None:
        self.flush()
        with self.aside():
            self.tensors.make_real(self.tensors.survivors())

    def _frames(self) -> Iterator[types.FrameType]:
        """Those of the recorded code, innermost first."""
        frame: types.FrameType | None = sys._getframe(2)
        while frame is not None and frame.f_code is not Recording.run.__code__:
            if not frame.f_code.co_filename.startswith(FUSELINE_FOLDER):
                yield frame
            frame = frame.f_back

    def line(self) -> str:
        return self._place()[0]

    def _place(self) -> tuple[str, str]:
        """The innermost line that is the user's, or else PyTorch's, and the innermost module."""
        line = library_line = ""
        scope = None
        for frame in self._frames():
            file = frame.f_code.co_filename
            if frame.f_code is private.MODULE_CALL and scope is None:
                scope = self._own.paths.get(id(frame.f_locals["self"]))
            elif owner_of(file) != Owner.USER:
                library_line = library_line or f"{file}:{frame.f_lineno}"
            elif not line:
                line, scope = _place_of(frame, scope)
            if line and (scope is not None or not self._own.paths):
                break
        return line or library_line, scope or ""

    # Questions.

    def rank_of(self, traced: Traced) -> int:
        return self.recorder.rank(traced.value)

    def sizes_of(self, traced: Traced, *, prefers_values: bool = False) -> list[Any]:
        if self.recorder.varies(traced.value):
            self.recorder.locate(*self._place())
        sizes = self.recorder.sizes(traced.value, prefers_values)
        return [size if type(size) is int else self.number(size) for size in sizes]

    def number(self, value: Recorded, *, varies: bool = True) -> Any:
        """What the code gets for a number of the graph."""
        node = numbers.Node(self.recorder, value if varies else None, self.recorder.example(value))
        return numbers.number_of(node) if self.is_symbolic else node.pinned()

    def ask(self, op: Any, *args: Any) -> Any:
        """For a question about strides, which may differ even where no size does."""
        with self.aside():
            return self.record(operator_for(op), args, {}, varies=True)

    def read_all(self, tensor: StandIn, positions: list[tuple[int, ...]]) -> list[Any]:
        """The elements at `positions`, with one run of the operators so far."""
        if not self.is_symbolic:
            self.flush(tensor.traced)
        item, values = operator_for(_aten.item.default), []
        with self.aside():
            real = None if self.is_symbolic else self.tensors.real(tensor.traced)
            for position in positions:
                value = self._operand(tensor)
                for index in position:
                    (value,), _ = self.recorder.infer("aten::select", [value, 0, index], 1, {})
                result = None if real is None else (real[position].item(),)
                (read,) = self.recorder.add_evaluated(item.kind, [value], 1, {}, result, True)
                values.append(self.number(read))
        return values

    # Operators.

    def dispatch_directly(self, op: Any, args: Any, kwargs: Any) -> Any:
        """For a call that has not come through the mode."""
        if threading.get_ident() == self._thread_id and present_recording() is self:
            with self.aside():
                return self.dispatch(op, args, kwargs)
        raise Unsupported(
            f"{op} is given a tensor that was made while Fuseline recorded a call, and that has "
            "no data here; return that tensor from the call"
        )

    def dispatch(self, op: Any, args: Any, kwargs: Any) -> Any:
        if self._direct_call is not None and self._is_called_directly():
            return self.run_unrecorded(op, args, kwargs)
        if special := SPECIAL.get(op):
            result = special(self, *args, **kwargs)
            if result is not NotImplemented:
                return result
        if isinstance(op, private.HigherOrderOperator):
            return run_higher_order(self, op, args, kwargs)
        operator = operator_for(op)
        if self.may_autocast and self._casts_within(operator, args, kwargs):
            with private.RestoredModes(), private.without_autograd(), self.listening():
                return private.run_composite(op, *args, **kwargs)
        return self.record(operator, args, kwargs)

    def _is_called_directly(self) -> bool:
        assert self._direct_call is not None
        frame, instruction = self._direct_call
        return next(self._frames(), None) is frame and frame.f_lasti == instruction

    def _casts_within(self, operator: Operator, args: Any, kwargs: Any) -> bool:
        """Whether eager would autocast some of the parts that `operator` is made of."""
        if operator.is_autocast and self._meets_autocast is not None:
            self._meets_autocast = True
            raise NeedsData
        if operator.is_autocast or not operator.is_composite or operator.may_alias:
            return False
        with private.RestoredModes():
            if not torch.is_autocast_enabled("cpu"):
                return False
        if self._meets_autocast is not None:
            return True
        mark, self._meets_autocast = self.tensors.mark(), False
        self.attempt(private.run_composite, operator.op, *args, **kwargs)
        self.tensors.rewind(mark)
        is_met, self._meets_autocast = self._meets_autocast, None
        return is_met

    def attempt(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Records what `function` dispatches if all of that is native, and needs no data.
        Otherwise it records nothing, and returns `NotImplemented`."""
        mark = self.tensors.mark()
        self._attempts += 1
        try:
            with self.listening():
                return function(*args, **kwargs)
        except (NeedsData, Exception):  # A decomposition may need data in many ways.
            self.tensors.rewind(mark)
            return NotImplemented
        finally:
            self._attempts -= 1

    def _operand(self, value: Any) -> Any:
        """An argument as the recorder takes it."""
        kind = type(value)
        if kind in _CONSTANTS or (kind is int and -(2**63) <= value < 2**63):
            return value
        if issubclass(kind, torch.Tensor):
            traced = self.tensors.traced(value)
            if traced.padding is not None:
                return self._operand(nested_tensor(self, value))
            self.tensors.operands[traced.value.id] = traced
            self._from_arguments |= traced.from_arguments
            self._is_opaque |= traced.value.dtype < 0
            return traced.value
        if issubclass(kind, list | tuple):
            return [self._operand(item) for item in value]
        if issubclass(kind, torch.SymInt | torch.SymFloat | torch.SymBool):
            return value.node.pinned() if kind is torch.SymBool else value.node.operand
        if kind in _ENUMS and value in ATEN_CODES:
            return ATEN_CODES[value]
        self._is_opaque = True
        return self.tensors.add_held("", Boxed(value))

    _is_opaque = _from_arguments = False  # Whether that holds for one of the present operands.

    def operands(self, values: list[Any]) -> list[Any]:
        self._is_opaque = self._from_arguments = False
        return [self._operand(value) for value in values]

    def record(self, operator: Operator, args: Any, kwargs: Any, *, varies: bool = False) -> Any:
        values = operator.in_order(args, kwargs)
        operands = self.operands(values)
        is_opaque, outcome = self._is_opaque, Obstacle.LACKING
        self.recorder.locate(*self._place())
        if operator.counts_from_storage and values[-1] is not None:
            self._require_whole_storage(operands[0])
        if operator.is_known and not is_opaque:
            outcome = self.recorder.infer(operator.kind, operands, operator.results, _settings())
        if isinstance(outcome, tuple):
            results = self._wrapped(outcome[0], values, varies)
            if outcome[1] or operator.is_random or self._exposed:
                self._note_effects(operator, values, outcome[1])
            return results[0] if operator.results == 1 else tuple(results) or None

        if operator.sees_storage and operator.is_known and not is_opaque:
            outcome = Obstacle.NEEDS_DATA  # A type does not say where a tensor starts.
        if outcome == Obstacle.LACKING and not is_opaque:
            for decomposition in operator.decompositions:
                result = self.attempt(decomposition, *args, **kwargs)
                if result is not NotImplemented:
                    return result
        if self._attempts > 0:
            raise NeedsData
        return self._evaluate(operator, args, kwargs, outcome)

    def _require_whole_storage(self, operand: Recorded) -> None:
        if id(self.tensors.root_tensor(self.recorder.root(operand))) in self._own.excerpts:
            raise Unsupported(
                "the code counts from the start of a storage, but the program has only a part of "
                f"this weight's storage; clone the weight\n  at {self.line()}"
            )

    def _wrapped(self, result: Any, given: list[Any], varies: bool = False) -> Any:
        """What the code gets for the results of an operator."""
        if not isinstance(result, Recorded):
            return result and [self._wrapped(item, given, varies) for item in result]
        if not result.is_tensor:
            return self.number(result, varies=varies or self.recorder.varies(result))
        if (traced := self.tensors.operands.get(result.id)) is not None:
            tensors = (each for each in given if isinstance(each, torch.Tensor))
            return next(each for each in tensors if self.tensors.traced(each) is traced)
        return self.tensors.stand_in(Traced(self, result, None, self._from_arguments))

    def _note_writes(self, roots: list[Recorded]) -> bool:
        """Returns whether any of them is older than the call."""
        older = [x for x in map(self.tensors.root_tensor, roots) if x is not None]
        for root in roots:
            self.tensors.make_writable(root)
        self.written += older
        return bool(older)

    def _note_effect(self) -> None:
        self._has_pending_effect = True
        if self._checks_before_effect is None:
            self._checks_before_effect = self.recorder.late_assumptions

    def _note_effects(self, operator: Operator, values: list[Any], written: list[Recorded]) -> None:
        is_older = self._note_writes(written)
        self.has_reshaped |= is_older and operator.resizes
        if is_older or operator.is_random:
            self._note_effect()
        if operator.resizes and type(values[0]) is not StandIn:
            self.needs_python(f"calls {operator.kind} on a tensor that is kept elsewhere")
            self.flush()
        elif self._exposed and self._attempts == 0:
            # Python may change or read that memory at any time, so the operator cannot wait.
            reals = (traced.real for traced in self.tensors.operands.values())
            if any(memory_of(real) in self._exposed for real in reals):
                self.flush()

    def _evaluate(self, operator: Operator, args: Any, kwargs: Any, obstacle: Obstacle) -> Any:
        """Has PyTorch run an operator whose results cannot be told from types, and records it."""
        values = operator.in_order(args, kwargs)
        is_foreign = obstacle != Obstacle.NEEDS_DATA
        written = operator.written(values)
        viewed = values[:1] if is_foreign and operator.may_alias else []
        roots = [self.recorder.root(self.tensors.traced(x).value) for x in [*written, *viewed]]
        for root in roots[len(written) :]:
            self.tensors.make_writable(root)
        has_effect = self._note_writes(roots[: len(written)]) or operator.is_random
        if is_foreign and operator.makes_tensors:
            self.foreign.setdefault(operator.op.name(), self.line())
            self.is_trial |= self._is_strict  # It is refused once all such operators are known.
        if has_effect or (is_foreign and not operator.is_aten):
            self._note_effect()

        reals = None
        if not self.is_symbolic:
            reals = self._run_in_pytorch(operator, args, kwargs, written, is_foreign=is_foreign)
            if obstacle == Obstacle.REJECTED:
                self.needs_python(f"calls {operator.kind} with arguments that only PyTorch takes")
        operands = self.operands(values)
        self.recorder.locate(*self._place())
        attributes = operator.foreign_attributes(values) if is_foreign else _settings()
        given = reals and tuple(map(_as_result, reals))
        results = self.recorder.add_evaluated(
            operator.kind,
            operands,
            operator.results,
            attributes,
            given,
            not operator.has_fixed_sizes,
        )
        made = self._with_reals(results, reals, values)
        return made[0] if operator.results == 1 else tuple(made) or None

    def _real_arguments(self, args: Any, kwargs: Any) -> Any:
        tensors = [x for x in private.pytree.tree_leaves((args, kwargs)) if torch.is_tensor(x)]
        nested = {
            id(x): nested_tensor(self, x) for x in tensors if type(x) is StandIn and x.is_nested
        }
        traced = {id(x): self.tensors.traced(nested.get(id(x), x)) for x in tensors}
        self.flush(*traced.values())
        return private.pytree.tree_map_only(
            torch.Tensor, lambda x: self.tensors.real(traced[id(x)]), (args, kwargs)
        )

    def _run_in_pytorch(
        self,
        operator: Operator,
        args: Any,
        kwargs: Any,
        written: list[torch.Tensor],
        *,
        is_foreign: bool,
    ) -> tuple[Any, ...]:
        self._real_arguments(args, kwargs)
        targets = [self.tensors.traced(tensor) for tensor in written]
        for traced in targets:
            # Fuseline's memory cannot grow, as a `resize_` may need.
            is_new = self.tensors.root_tensor(self.recorder.root(traced.value)) is None
            if is_new and operator.resizes:
                traced.real = traced.real.clone()
        real_args, real_kwargs = self._real_arguments(args, kwargs)
        if operator.is_random:
            self._keep_random_state(kwargs.get("generator") or torch.default_generator)
        layouts = [_layout(self.tensors.real(traced)) for traced in targets]
        try:
            result = operator.op(*real_args, **real_kwargs)
        except Error:
            raise
        except Exception as failure:
            self.needs_python("handles an error of an operator")
            self._rejection = failure, InvalidProgram if is_foreign else ExecutionError
            raise

        for traced, layout in zip(targets, layouts, strict=True):
            if _layout(real := self.tensors.real(traced)) != layout:
                self.needs_python(f"lets {operator.kind} change the sizes of a tensor")
                traced.value, traced.real = self.tensors.add_held("", real), real
        return (result,) if operator.results == 1 else tuple(result or ())

    def _with_reals(self, result: Any, real: Any, given: list[Any]) -> Any:
        if not isinstance(result, Recorded):
            pairs = zip(
                result or (), itertools.repeat(None) if real is None else real, strict=False
            )
            return result and [self._with_reals(*pair, given) for pair in pairs]
        if not result.is_tensor:
            return self.number(result)
        for tensor in given if real is not None else ():
            if torch.is_tensor(tensor) and self.tensors.real(self.tensors.traced(tensor)) is real:
                return tensor
        traced = Traced(self, result, real, self._from_arguments)
        if result.dtype >= 0:
            return self.tensors.stand_in(traced)
        # The code gets an opaque tensor itself, so what it asks of that cannot be checked.
        self._may_run()
        if self.recorder.varies(result) or not torch.is_tensor(real):
            self.needs_python("makes a value that only PyTorch can use, of a kind that may vary")
        self.tensors.bind(real, traced)
        return real

    def run_unrecorded(self, op: Any, args: Any, kwargs: Any) -> Any:
        """The results count as tensors from outside, so the graph is of no further use."""
        self.needs_python(f"calls {op}")
        self.foreign.setdefault(op.name(), self.line())
        self.has_acted = True
        real_args, real_kwargs = self._real_arguments(args, kwargs)
        return op(*real_args, **real_kwargs)

    def as_error(self, failure: Exception) -> Exception:
        """An error of PyTorch's becomes one of Fuseline's. The code's own stays what it is."""
        traceback: Any = failure.__traceback__
        while traceback.tb_next is not None:
            traceback = traceback.tb_next
        is_from_torch = traceback.tb_frame.f_code.co_filename.startswith(TORCH_FOLDER)
        rejection, kind = self._rejection
        if isinstance(failure, Error) or not (is_from_torch or failure is rejection):
            return failure
        error = (kind if failure is rejection else InvalidProgram)(
            f"PyTorch rejects this call: {failure}"
        )
        error.__cause__ = failure
        return error


def _place_of(frame: types.FrameType, scope: str | None) -> tuple[str, str | None]:
    """A traced graph knows where its nodes came from."""
    node = private.node_of_frame(frame) if frame.f_code.co_filename.startswith("<eval") else None
    if node is None or not node.meta.get("stack_trace"):
        return f"{frame.f_code.co_filename}:{frame.f_lineno}", scope
    lines = re.findall(r'File "(.*)", line (\d+)', node.meta["stack_trace"])
    own = [line for line in lines if not line[0].startswith(TORCH_FOLDER)] or lines
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    return ":".join(own[-1]) if own else "", paths[-1] if paths else scope


def _settings() -> dict[str, int]:
    dtype = torch.get_default_dtype()
    return {} if dtype == torch.float32 else {"default_dtype": ATEN_CODES[dtype]}


def _layout(tensor: torch.Tensor) -> object:
    return is_plain(tensor) and (tensor.shape, tensor.stride(), tensor.data_ptr())


def _as_result(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_as_result(item) for item in value]
    is_plain_tensor = torch.is_tensor(value) and is_plain(value) and not value.is_neg()
    return value if is_plain_tensor or type(value) in (*_CONSTANTS, int) else Boxed(value)
