"""`nn.TransformerEncoder` leaves out padded positions by making a nested tensor.

In a recording, that is the padded tensor and its mask, which compile. The handlers follow the
rules of `special`.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from fuseline import _torch_private as private
from fuseline._capture.operators import operator_for
from fuseline._capture.stand_ins import StandIn, Traced

if TYPE_CHECKING:
    from fuseline._capture.recording import Recording


def _with_padding(recording: "Recording", x: Any, padding: torch.Tensor) -> Any:
    with recording.listening():
        made = x.masked_fill(padding[..., None], 0)
    made.traced.padding = padding
    return made


def _padded(recording: "Recording", x: StandIn) -> StandIn:
    """The elements of `x` as an ordinary tensor."""
    traced = Traced(recording, x.traced.value, x.traced.real, x.traced.from_arguments)
    return recording.tensors.stand_in(traced)


def _padding_of(x: Any) -> Any:
    return x.traced.padding if type(x) is StandIn else None


def nested_tensor(recording: "Recording", x: StandIn) -> Any:
    """The real nested tensor, for any operator that has no handler here."""
    with recording.listening():
        mask = _padding_of(x).logical_not()
    make = operator_for(private.nested_from_mask)
    return recording.dispatch.record(make, (_padded(recording, x), mask, False), {})


def _is_left_aligned(recording: "Recording", x: Any, mask: Any) -> bool:
    with recording.listening():
        return bool((mask[:, 1:] <= mask[:, :-1]).all())


def _nest(recording: "Recording", x: Any, mask: Any, mask_check: bool = True) -> Any:
    if mask_check or mask.dtype != torch.bool or x.dim() != 3 or mask.shape != x.shape[:2]:
        return NotImplemented
    with recording.listening():
        padding = mask.logical_not().cumsum(1) > 0
    return _with_padding(recording, x, padding)


def _encoder_layer(recording: "Recording", x: Any, *args: Any, **kwargs: Any) -> Any:
    layer, padding = operator_for(private.encoder_layer), _padding_of(x)
    _, *weights, mask, _ = layer.in_order((x, *args), kwargs)
    if padding is None or mask is not None:
        return NotImplemented
    key_padding_mask = 1  # ATen's number for that kind of mask.
    arguments = _padded(recording, x), *weights, padding, key_padding_mask
    return _with_padding(recording, recording.dispatch.record(layer, arguments, {}), padding)


def _unnest(recording: "Recording", x: Any, padding: float, output_size: Any = None) -> Any:
    if _padding_of(x) is None or padding != 0 or list(output_size or ()) != list(x.shape):
        return NotImplemented
    return _padded(recording, x)


HANDLERS: dict[Any, Callable[..., Any]] = {
    private.is_mask_left_aligned: _is_left_aligned,
    private.nested_from_mask: _nest,
    private.encoder_layer: _encoder_layer,
    torch.ops.aten.to_padded_tensor.default: _unnest,
}
