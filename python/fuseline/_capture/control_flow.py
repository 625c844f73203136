"""`torch.cond` and `while_loop`. Where one cannot be a node of the graph, it is Python's."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from fuseline._capture.evaluation import run_unrecorded
from fuseline._capture.stand_ins import Traced
from fuseline._core import Recorded

if TYPE_CHECKING:
    from fuseline._capture.recording import Recording


def _stand_ins(recording: "Recording", values: list[Recorded]) -> tuple[Any, ...]:
    return tuple(recording.tensors.stand_in(Traced(recording, x, None, True)) for x in values)


class _Body:
    """The recorder calls it to fill a block. `function` takes the carried values and `others`."""

    def __init__(self, recording: "Recording", function: Callable[..., Any], others: Any) -> None:
        self._recording, self._function, self._others = recording, function, others
        self.is_single = False  # Whether the function has returned one value, and no tuple.

    def __call__(self, carried: list[Recorded]) -> list[Any]:
        mark = self._recording.tensors.mark()
        results = self._function(*_stand_ins(self._recording, carried), *self._others)
        self._recording.tensors.forget_stand_ins(mark)  # Their values exist only in the block.
        self.is_single = not isinstance(results, tuple | list)
        return self._recording.values_of([results] if self.is_single else results)


def _cond(recording: "Recording", condition: Any, if_true: Any, if_false: Any, others: Any) -> Any:
    def as_node() -> Any:
        first, second = _Body(recording, if_true, others), _Body(recording, if_false, others)
        (value,) = recording.values_of([condition])
        results = _stand_ins(recording, recording.recorder.branch(value, first, second))
        return results[0] if first.is_single else results

    result = recording.dispatch.attempt(as_node) if torch.is_tensor(condition) else NotImplemented
    if result is not NotImplemented:
        return result
    with recording.listening():
        return if_true(*others) if condition else if_false(*others)


def _while_loop(recording: "Recording", goes_on: Any, step: Any, carried: Any, others: Any) -> Any:
    def as_node() -> Any:
        first = recording.values_of([value.clone() for value in carried])
        bodies = _Body(recording, goes_on, others), _Body(recording, step, others)
        return _stand_ins(recording, recording.recorder.loop(first, *bodies))

    result = recording.dispatch.attempt(as_node)
    if result is not NotImplemented:
        return result
    with recording.listening():
        while goes_on(*carried, *others):
            carried = step(*carried, *others)
    return tuple(carried)


def run_higher_order(recording: "Recording", op: Any, args: Any, kwargs: Any) -> Any:
    if op.name() == "cond":
        return _cond(recording, *args)
    if op.name() == "while_loop":
        return _while_loop(recording, *args)
    recording.hand_over(f"calls {op.name()}")
    return run_unrecorded(recording, op, args, kwargs, is_reported=True)
