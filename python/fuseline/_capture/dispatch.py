"""Takes each operator that recorded code dispatches, and adds it to the graph."""

from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from fuseline import _torch_private as private
from fuseline._aten import memory_of
from fuseline._capture import padding
from fuseline._capture.control_flow import run_higher_order
from fuseline._capture.evaluation import evaluate, run_unrecorded
from fuseline._capture.frames import CallSite, present_line, recorded_frames
from fuseline._capture.operands import Operands
from fuseline._capture.operators import Operator, node_settings, operator_for
from fuseline._capture.special import SPECIAL
from fuseline._capture.stand_ins import NeedsData, StandIn, Traced
from fuseline._core import Obstacle, Recorded, Unsupported, call_unwatched

if TYPE_CHECKING:
    from fuseline._capture.recording import Recording

_HANDLERS = {**SPECIAL, **padding.HANDLERS}


class DirectCall(NamedTuple):
    """A call of a function of C, whose operators must give real results."""

    site: CallSite
    is_reported: bool  # Whether those operators count as fallbacks.
    is_whole_frame: bool = False  # Whether the same goes for all else that the caller does.

    @staticmethod
    def of_method(caller: FrameType) -> "DirectCall":
        """Copying a real tensor takes its memory, and then needs real results until it is done."""
        copying = (x for x in recorded_frames() if x.f_code is torch.Tensor.__deepcopy__.__code__)
        frame = next(copying, None)
        return DirectCall(CallSite.of(frame or caller), False, frame is not None)

    def is_running(self) -> bool:
        if self.is_whole_frame:
            return any(map(self.site.is_in, recorded_frames()))
        innermost = next(recorded_frames(), None)
        return innermost is not None and CallSite.of(innermost) == self.site


class Dispatch(private.DispatchMode):
    def __init__(self, recording: "Recording") -> None:
        self._recording = recording
        self.attempts = 0  # While it is positive, no operator may run.
        self.may_autocast = torch.is_autocast_enabled("cpu")
        self.direct_call: DirectCall | None = None

        # While a composite operator is tried out, whether a part of it has been one that autocasts.
        self._meets_autocast: bool | None = None

    @private.hidden_from_dynamo
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(op, private.HigherOrderOperator) and not self._recording.is_closed:
            return run_higher_order(self._recording, op, args, kwargs or {})
        return call_unwatched(self._take, op, args, kwargs or {})

    def _take(self, op: Any, args: Any, kwargs: Any) -> Any:
        recording = self._recording
        if recording.is_closed:  # An interrupt has left this mode on PyTorch's stack.
            return op(*args, **kwargs)
        if self.direct_call is not None and self.direct_call.is_running():
            return run_unrecorded(recording, op, args, kwargs, self.direct_call.is_reported)
        if handler := _HANDLERS.get(op):
            result = handler(recording, *args, **kwargs)
            if result is not NotImplemented:
                return result
        operator = operator_for(op)
        if self.may_autocast and self._casts_within(operator, args, kwargs):
            with private.RestoredModes(), private.without_autograd(), recording.listening():
                return private.run_composite(op, *args, **kwargs)
        return self.record(operator, args, kwargs)

    def directly(self, op: Any, args: Any, kwargs: Any) -> Any:
        """For a call that PyTorch has not passed to this mode."""
        self._recording.require_open()
        if not self._recording.is_active:
            raise Unsupported(
                f"{op} is given a tensor that was made while Fuseline recorded a call, and that "
                "has no data here; return that tensor from the call"
            )
        with self._recording.aside():
            return self.__torch_dispatch__(op, (), args, kwargs)

    def ask(self, op: Any, *args: Any) -> Any:
        """For a question about strides, which may differ even where no size does."""
        with self._recording.aside():
            return self.record(operator_for(op), args, {}, varies=True)

    def nested_tensor(self, padded: Any) -> Any:
        return padding.nested_tensor(self._recording, padded)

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
        tensors = self._recording.tensors
        mark, self._meets_autocast = tensors.mark(), False
        self.attempt(private.run_composite, operator.op, *args, **kwargs)
        tensors.rewind(mark)
        is_met, self._meets_autocast = self._meets_autocast, None
        return is_met

    def attempt(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Records what `function` dispatches if all of that is native, and needs no data.
        Otherwise it records nothing, and returns `NotImplemented`."""
        mark = self._recording.tensors.mark()
        self.attempts += 1
        try:
            with self._recording.listening():
                return function(*args, **kwargs)
        except (NeedsData, Exception):  # A decomposition may need data in many ways.
            self._recording.tensors.rewind(mark)
            return NotImplemented
        finally:
            self.attempts -= 1

    def record(self, operator: Operator, args: Any, kwargs: Any, *, varies: bool = False) -> Any:
        """The table's own operator comes first, then a decomposition, and then PyTorch."""
        recording, given = self._recording, operator.in_order(args, kwargs)
        if recording.is_eager:
            return evaluate(recording, operator, args, kwargs, Obstacle.NEEDS_DATA)
        operands = Operands(recording, given)
        recording.locate()
        if operator.counts_from_storage and given[-1] is not None:
            self._require_whole_storage(operands.values[0])

        obstacle = Obstacle.LACKING
        is_left = recording.has_fallback and operator.prefers_lapack(given)
        if operator.is_known and not (operands.is_opaque or is_left):
            outcome = recording.recorder.infer(
                operator.kind, operands.values, operator.results, node_settings()
            )
            if not isinstance(outcome, Obstacle):
                results, written = outcome
                made = self._wrapped(results, given, operands.from_arguments, varies)
                if written or operator.is_random or recording.exposed:
                    self._note_effects(operator, given, written)
                return operator.as_result(made)
            # A type does not say where a tensor starts in its storage.
            obstacle = Obstacle.NEEDS_DATA if operator.sees_storage else outcome

        if obstacle == Obstacle.LACKING and not operands.is_opaque:
            for decomposition in operator.decompositions:
                result = self.attempt(decomposition, *args, **kwargs)
                if result is not NotImplemented:
                    return result
        if self.attempts > 0:
            raise NeedsData
        return evaluate(recording, operator, args, kwargs, obstacle)

    def _require_whole_storage(self, operand: Recorded) -> None:
        recording = self._recording
        root = recording.tensors.root_tensor(recording.recorder.root(operand))
        if id(root) in recording.own.excerpts:
            raise Unsupported(
                "the code counts from the start of a storage, but the program has only a part of "
                f"this weight's storage; clone the weight\n  at {present_line()}"
            )

    def _wrapped(self, result: Any, given: list[Any], from_arguments: bool, varies: bool) -> Any:
        """What the code gets for a result, or for a list of them."""
        recording, tensors = self._recording, self._recording.tensors
        if result is None:
            return None
        if isinstance(result, list):
            return [self._wrapped(item, given, from_arguments, varies) for item in result]
        if not result.is_tensor:
            return recording.number(result, varies=varies or recording.recorder.varies(result))
        if (traced := tensors.operands.get(result.id)) is not None:  # As `add_` returns `self`.
            return next(x for x in given if torch.is_tensor(x) and tensors.traced(x) is traced)
        return tensors.stand_in(Traced(recording, result, None, from_arguments))

    def _note_effects(self, operator: Operator, given: list[Any], written: list[Recorded]) -> None:
        recording = self._recording
        if operator.draws(given):
            recording.refuse_if_cautious("draws random numbers")
        writes_older = recording.tensors.note_writes(written)
        recording.effects.has_reshaped |= writes_older and operator.resizes
        if writes_older or operator.is_random:
            recording.effects.note()
        if operator.resizes and type(given[0]) is not StandIn:
            recording.needs_python(f"calls {operator.kind} on a tensor that is kept elsewhere")
            recording.flush()
        elif recording.exposed and self.attempts == 0:
            # Python may change or read that memory at any time, so the operator cannot wait.
            reals = (traced.real for traced in recording.tensors.operands.values())
            if any(memory_of(real) in recording.exposed for real in reals):
                recording.flush()
