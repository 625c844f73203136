"""Records torchvision's `batched_nms` as one operator.

Its Python branches on the number of boxes and loops over their classes, so no graph of what it does
in one call would serve the next. Here it is given no boxes, and the empty result that it then
returns comes to stand for the operator's.
"""

from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch

from fuseline._capture.operators import Operator
from fuseline._capture.stand_ins import StandIn

if TYPE_CHECKING:
    from fuseline._capture.recording import Recording

_PARAMETERS = "boxes", "scores", "idxs", "iou_threshold"


class _BatchedNms(Operator):
    """It is like `nms`, but for its name and its parameters."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(torch.ops.torchvision.nms.default)
        self.run, self.kind = function, "torchvision::batched_nms"
        self._parameters = [(name, None) for name in _PARAMETERS]


def is_running_in(frame: FrameType) -> bool:
    code, module = frame.f_code, frame.f_globals.get("__name__")
    is_named = (module, code.co_name) == ("torchvision.ops.boxes", "batched_nms")
    return is_named and code.co_varnames[: code.co_argcount] == _PARAMETERS


def replace(recording: "Recording", frame: FrameType) -> Callable[[Any], None] | None:
    """Takes over a call that starts. The function that it returns takes the call's result."""
    variables = frame.f_locals
    boxes, scores, classes, threshold = given = tuple(variables[name] for name in _PARAMETERS)
    is_usual = (
        all(type(tensor) is StandIn for tensor in (boxes, scores, classes))
        and boxes.dtype == scores.dtype in (torch.float32, torch.float64)
        and (boxes.ndim, scores.ndim, classes.ndim) == (2, 1, 1)
        and isinstance(threshold, float)
    )
    if not is_usual or recording.is_eager:
        return None
    with recording.aside():
        kept = recording.dispatch.record(_BatchedNms(frame.f_globals["batched_nms"]), given, {})
        no_boxes = torch.empty(0, 4)

    def finish(result: StandIn) -> None:
        result.__dict__["traced"] = kept.traced

    variables["boxes"] = no_boxes
    return finish
