"""One run of Python code, during which its operators go into a graph instead of running.

This is what the parts of a recording share. `dispatch` adds the operators, `tensors` knows where
each tensor comes from, and `watching` follows the Python in between.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch

from fuseline import _torch_private as private
from fuseline._aten import TORCH_FOLDER, memory_of
from fuseline._capture.dispatch import DirectCall, Dispatch
from fuseline._capture.effects import CallEffects
from fuseline._capture.frames import CallSite, call_recorded, present_line, present_place
from fuseline._capture.number_nodes import Node, NumberRecorder
from fuseline._capture.numbers import number_of
from fuseline._capture.operands import Operands
from fuseline._capture.outside_state import OutsideState
from fuseline._capture.stand_ins import NeedsData, StandIn, Traced
from fuseline._capture.tensors import Resources, Tensors
from fuseline._capture.watching import Watcher
from fuseline._core import Error, ExecutionError, InvalidProgram, Recorded

_READING_METHODS = {"tolist", "__repr__", "__format__", "__reduce_ex__", "__deepcopy__"}

# A cautious recording compiles at most this many pieces in order to read their results.
_MOST_CAUTIOUS_PIECES = 2

_thread = threading.local()


class Refused(BaseException):
    """Ends a cautious recording, and says why. No `except` of the recorded code should stop it."""


class NeedsAutograd(BaseException):
    """Ends a recording of code that turns out to take a derivative, so that it can start again."""


def present_recording() -> "Recording | None":
    recording: Recording | None = getattr(_thread, "recording", None)
    return None if recording is None or recording.is_closed else recording


def _present_modes() -> tuple[torch.dtype, bool, bool]:
    return torch.get_default_dtype(), torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")


def _set_modes(default_dtype: torch.dtype, has_gradients: bool, autocasts: bool) -> None:
    torch.set_default_dtype(default_dtype)
    torch.set_grad_enabled(has_gradients)
    torch.set_autocast_enabled("cpu", autocasts)


class Recording:
    def __init__(
        self,
        resources: Resources,
        state: OutsideState | None,
        *,
        is_trial: bool,
        is_strict: bool = False,
        is_standalone: bool = False,
        earlier: "Recording | None" = None,
    ) -> None:
        """A recording that `is_trial` is no call of the user's, and writes only to copies.

        With an `earlier` one of the same call it is symbolic, and runs no operator at all.
        """
        self.is_trial, self.is_symbolic, self.is_strict = is_trial, earlier is not None, is_strict
        self.has_fallback = not (is_strict or is_standalone)
        self.own = resources.own
        self.recorder: NumberRecorder = NumberRecorder(earlier.recorder if earlier else None)
        self.tensors = Tensors(self, self.recorder, resources, None if is_standalone else state)
        self.effects = CallEffects(self.recorder)
        self.dispatch = Dispatch(self)
        self.watcher = Watcher(self, state)

        self.is_closed = False
        self.has_autograd = False  # If so, the operators of its gradients are recorded too.
        self.is_eager = False  # If so, PyTorch runs each operator at once, on leased weights.
        self.is_cautious = False  # If so, it ends before the code does what only PyTorch should.

        self.obstacle: str | None = None  # Why the Python must run in each call.
        self.output: str | None = None  # What it prints or logs, which a graph could leave out.
        self.foreign: dict[str, str] = {}  # The operators that have run in PyTorch, with a line.
        self.literals: list[torch.Tensor] = []  # What `torch.tensor` and the like have made.
        self.exposed: set[object] = set()  # The storages that Python can read and write directly.

        # The last error of an operator that ran in PyTorch, and the class to report it as.
        self.rejection: tuple[Exception | None, type[Error]] = None, InvalidProgram

    def run(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        modes = _present_modes()
        try:
            with self.active():
                result = call_recorded(self.watcher, function, args, kwargs)
        finally:
            if _present_modes() != modes:
                self.obstacle = self.obstacle or "it leaves a mode of PyTorch's changed"
                if self.is_trial:
                    _set_modes(*modes)
        self.tensors.follow_arrays()
        self.watcher.finish()
        return result

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        outer, caches_casts = present_recording(), torch.is_autocast_cache_enabled()
        _thread.recording = self
        torch.set_autocast_cache_enabled(False)  # It would keep stand-ins.
        try:
            with self.autograd_mode(), self.listening():
                yield
        finally:
            _thread.recording, self.dispatch.direct_call = outer, None
            self.recorder.take_literal_parts()
            torch.set_autocast_cache_enabled(caches_casts)

    def autograd_mode(self) -> contextlib.AbstractContextManager[Any]:
        """Autograd is off if it can be, since it splits operators such as `linear` into parts."""
        return contextlib.nullcontext() if self.has_autograd else private.without_autograd()

    @property
    def is_active(self) -> bool:
        return present_recording() is self

    def listening(self) -> contextlib.AbstractContextManager[None]:
        """Records operators."""
        return private.WithMode(self.dispatch)

    def aside(self) -> contextlib.AbstractContextManager[None]:
        """Lets operators run."""
        return private.WithoutMode(self.dispatch)

    def close(self) -> None:
        """Lets go of all tensors at once, without waiting for the garbage collector."""
        self.is_closed = True
        private.drop_mode(self.dispatch)
        self.effects.close()
        self.tensors.close()
        self.literals.clear()
        self.exposed.clear()
        del self.watcher

    def as_error(self, failure: Exception) -> Exception:
        """An error of PyTorch's becomes one of Fuseline's. The code's own stays what it is."""
        traceback: Any = failure.__traceback__
        while traceback.tb_next is not None:
            traceback = traceback.tb_next
        is_from_torch = traceback.tb_frame.f_code.co_filename.startswith(TORCH_FOLDER)
        rejection, kind = self.rejection
        if isinstance(failure, Error) or not (is_from_torch or failure is rejection):
            return failure
        kind = kind if failure is rejection else InvalidProgram
        error = kind(f"PyTorch rejects this call: {failure}")
        error.__cause__ = failure
        return error

    # What the Python between the operators does.

    def refuse_if_cautious(self, reason: str) -> None:
        if self.is_cautious:
            raise Refused(f"it {reason}\n  at {present_line()}")

    def require_autograd(self) -> None:
        self.refuse_if_cautious("takes a derivative")
        if not self.has_autograd:
            raise NeedsAutograd

    def needs_python(self, reason: str) -> None:
        self.refuse_if_cautious(reason)
        self.obstacle = self.obstacle or f"it {reason}\n  at {present_line()}"

    def note_output(self, reason: str) -> None:
        self.output = self.output or f"it {reason}"
        self.refuse_if_cautious(reason)

    def expose(self, tensor: torch.Tensor, method: str, frame: FrameType | None = None) -> None:
        """The code is about to use the memory of `tensor`, by a method that `frame` calls."""
        self.require_open()
        self.needs_python(f"calls {method}")
        with self.aside():
            if method not in _READING_METHODS:
                self.tensors.make_writable(self.tensors.root_of(tensor))
            if type(tensor) is StandIn:
                self.require_data()
                self.tensors.make_real([tensor])
            self.flush()
            self.own.keep_readable(tensor)
            self.exposed.add(memory_of(tensor))
        self.exposed.discard(None)
        self.dispatch.direct_call = DirectCall.of_method(frame) if frame else None

    def hand_over(self, reason: str, frame: FrameType | None = None) -> None:
        """Code that cannot be recorded is about to run: another thread, or an extension's function
        that `frame` calls. It gets real tensors."""
        self.needs_python(reason)
        self.own.keep_readable()
        self.make_all_real()
        self.dispatch.direct_call = DirectCall(CallSite.of(frame), True) if frame else None

    def before_seeding(self, generator: torch.Generator, reason: str) -> None:
        self.needs_python(reason)
        with self.aside():
            if self.is_trial:
                self.effects.keep_state(generator)
            if self.effects.are_pending:
                self.flush()

    def before_literal(self, frame: FrameType) -> None:
        """`torch.tensor([x])` reads a real tensor of one element without any operator."""
        self.recorder.expect_literal(frame)
        if self.effects.are_pending and any(x.numel() == 1 for x in self.effects.written):
            self.flush()

    # Running what has been recorded.

    def require_open(self) -> None:
        if self.is_closed:
            raise ExecutionError("a tensor has no data, since the call that made it has failed")

    def require_data(self) -> None:
        if self.dispatch.attempts > 0 or self.is_symbolic:
            raise NeedsData

    def flush(self, *needed: Traced) -> None:
        self.require_data()
        if len(self.tensors.pieces) >= _MOST_CAUTIOUS_PIECES:
            self.refuse_if_cautious("keeps reading the values of tensors")
        self.effects.note_flush()
        # The transforms have already been applied to what was recorded.
        with self.aside(), private.without_transforms():
            self.tensors.flush(*needed)

    def make_all_real(self) -> None:
        self.flush()
        with self.aside():
            self.tensors.make_real(self.tensors.survivors())

    # What the code asks about its tensors.

    def locate(self) -> None:
        """The nodes that follow come from the line that is running."""
        line, scope = present_place(self.own.paths)
        self.recorder.locate(line, scope or self.own.scope)

    def values_of(self, results: Any) -> list[Any]:
        """The graph's values for tensors and numbers of the code."""
        with self.aside():
            return Operands(self, results).values

    def sizes_of(self, traced: Traced, *, prefers_values: bool = False) -> list[Any]:
        if self.recorder.varies(traced.value):
            self.locate()
        sizes = self.recorder.sizes(traced.value, prefers_values)
        return [size if isinstance(size, int) else self.number(size) for size in sizes]

    def number(self, value: Recorded, *, varies: bool = True) -> Any:
        """What the code gets for a number of the graph."""
        node = Node(self.recorder, value if varies else None, self.recorder.example(value))
        return number_of(node) if self.is_symbolic else node.pinned()

    def read_all(self, tensor: StandIn, positions: list[tuple[int, ...]]) -> list[Any]:
        """The elements at `positions`, with one run of the operators so far."""
        if not self.is_symbolic:
            self.flush(tensor.traced)
        numbers = []
        with self.aside():
            real = None if self.is_symbolic else self.tensors.real(tensor.traced)
            for position in positions:
                (value,) = self.values_of([tensor])
                for index in position:
                    (value,), _ = self.recorder.infer("aten::select", [value, 0, index], 1, {})
                result = None if real is None else (real[position].item(),)
                (read,) = self.recorder.add_evaluated("aten::item", [value], 1, {}, result, True)
                numbers.append(self.number(read))
        return numbers
