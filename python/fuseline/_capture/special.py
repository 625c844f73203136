"""The operators that a recording does not simply add to its graph.

Each function takes the recording and the operator's arguments. One that returns `NotImplemented`
leaves the operator to the usual way.
"""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from fuseline._aten import is_plain
from fuseline._capture.numbers import number_of
from fuseline._capture.operators import operator_for
from fuseline._capture.stand_ins import StandIn, Traced
from fuseline._core import Recorded, Unsupported, Weight

if TYPE_CHECKING:
    from fuseline._capture.recording import Recording

_aten = torch.ops.aten

SPECIAL: dict[Any, Callable[..., Any]] = {}


def _handles(*ops: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        SPECIAL.update(dict.fromkeys(ops, function))
        return function

    return register


def _question(*ops: Any) -> Callable[[Callable[..., Any]], None]:
    """PyTorch's C++ asks these of a stand-in."""

    def register(answer: Callable[..., Any]) -> None:
        def handle(op: Any, recording: "Recording", x: Any, *args: Any, **kwargs: Any) -> Any:
            if type(x) is not StandIn:
                return op(x, *args, **kwargs)
            return answer(recording, x, *args, **kwargs)

        SPECIAL.update({op: functools.partial(handle, op) for op in ops})

    return register


def _plain(numbers: Any) -> list[int]:
    return [int(number) for number in numbers]


_question(_aten.dim.default)(lambda _, x: x.ndim)
_question(_aten.sym_size.default)(
    lambda recording, x: tuple(recording.sizes_of(x.traced, prefers_values=True))
)
_question(_aten.size.default)(lambda _, x: _plain(x.shape))
_question(_aten.sym_size.int, _aten.size.int)(lambda _, x, dim: x.size(dim))
_question(_aten.sym_numel.default)(lambda _, x: x.numel())
_question(_aten.numel.default)(lambda _, x: int(x.numel()))
_question(_aten.sym_stride.default)(lambda _, x: x.stride())
_question(_aten.stride.default)(lambda _, x: _plain(x.stride()))
_question(_aten.sym_stride.int, _aten.stride.int)(lambda _, x, dim: x.stride(dim))
_question(_aten.sym_storage_offset.default, _aten.storage_offset.default)(
    lambda recording, x: recording.ask(_aten.storage_offset.default, x)
)


@_question(
    _aten.is_contiguous.default, _aten.is_contiguous.memory_format, _aten.sym_is_contiguous.default
)
def _is_contiguous(recording: "Recording", x: Any, memory_format: Any = None) -> Any:
    form = memory_format or torch.contiguous_format
    return recording.ask(_aten.is_contiguous.memory_format, x, form)


def _answer_on_layout(op: Any, _: "Recording", x: Any, *args: Any) -> Any:
    return op(torch.empty_strided(_plain(x.shape), _plain(x.stride()), device="meta"), *args)


for _op in _aten.is_strides_like_format.default, _aten.is_non_overlapping_and_dense.default:
    _question(_op)(functools.partial(_answer_on_layout, _op))


@_handles(_aten.detach_.default)
def _detach_in_place(_: "Recording", x: Any) -> Any:
    return x  # There is no autograd.


@_handles(_aten._assert_tensor_metadata.default)
def _assert_metadata(*_: Any, **__: Any) -> None:
    """Export adds these for its own sake."""


@_handles(_aten._has_compatible_shallow_copy_type.default)
def _assign_data(recording: "Recording", *_: Any) -> Any:
    raise Unsupported(
        "the code assigns the `.data` of a tensor; write `x.data.copy_(y)` instead"
        f"\n  at {recording.line()}"
    )


@_handles(_aten.lift_fresh.default)
def _literal(recording: "Recording", x: Any) -> Any:
    """`torch.tensor` and its kin make a real tensor. Each call of the graph gets a copy of it."""
    if type(x) is StandIn:
        return x
    if not is_plain(x):
        return recording.record(operator_for(_aten.clone.default), (x,), {})
    recorder = recording.recorder
    parts = recorder.take_literal_parts()
    if parts and x.dim() <= 1 and x.reshape(-1).tolist() == [part.hint for part in parts]:
        with recording.listening():
            each = [torch.full((), number_of(part), dtype=x.dtype) for part in parts]
            return torch.stack(each) if x.dim() else each[0]
    for part in parts:
        part.pinned()
    recording.literals.append(x)
    literal = recorder.add_weight("", Weight(x))
    (copied,), _ = recorder.infer("aten::clone", [literal, None], 1, {})
    return recording.tensors.stand_in(Traced(recording, copied))


# `nn.TransformerEncoder` leaves out padded positions by making a nested tensor. Here that is the
# padded tensor and its mask, which compile.


def _with_padding(recording: "Recording", x: Any, padding: torch.Tensor) -> Any:
    with recording.listening():
        made = x.masked_fill(padding[..., None], 0)
    made.traced.padding = padding
    return made


def _padded(recording: "Recording", x: StandIn) -> StandIn:
    traced = Traced(recording, x.traced.value, x.traced.real, x.traced.from_arguments)
    return recording.tensors.stand_in(traced)


def _padding_of(x: Any) -> Any:
    return x.traced.padding if type(x) is StandIn else None


def nested_tensor(recording: "Recording", x: StandIn) -> Any:
    """The real nested tensor, for any other operator."""
    with recording.listening():
        mask = _padding_of(x).logical_not()
    make = operator_for(_aten._nested_tensor_from_mask.default)
    return recording.record(make, (_padded(recording, x), mask, False), {})


@_handles(_aten._nested_tensor_from_mask_left_aligned.default)
def _is_left_aligned(recording: "Recording", x: Any, mask: Any) -> bool:
    with recording.listening():
        return bool((mask[:, 1:] <= mask[:, :-1]).all())


@_handles(_aten._nested_tensor_from_mask.default)
def _nest(recording: "Recording", x: Any, mask: Any, mask_check: bool = True) -> Any:
    if mask_check or mask.dtype != torch.bool or x.dim() != 3 or mask.shape != x.shape[:2]:
        return NotImplemented
    with recording.listening():
        padding = mask.logical_not().cumsum(1) > 0
    return _with_padding(recording, x, padding)


@_handles(_aten._transformer_encoder_layer_fwd.default)
def _encoder_layer(recording: "Recording", x: Any, *args: Any, **kwargs: Any) -> Any:
    layer = operator_for(_aten._transformer_encoder_layer_fwd.default)
    *values, mask, _ = layer.in_order((x, *args), kwargs)
    if (padding := _padding_of(x)) is None or mask is not None:
        return NotImplemented
    result = recording.record(layer, (_padded(recording, x), *values[1:], padding, 1), {})
    return _with_padding(recording, result, padding)


@_handles(_aten.to_padded_tensor.default)
def _unnest(recording: "Recording", x: Any, padding: float, output_size: Any = None) -> Any:
    if _padding_of(x) is None or padding != 0 or list(output_size or ()) != list(x.shape):
        return NotImplemented
    return _padded(recording, x)


# Control flow.


def _stand_ins(recording: "Recording", values: list[Recorded]) -> tuple[Any, ...]:
    return tuple(recording.tensors.stand_in(Traced(recording, x, None, True)) for x in values)


def _as_body(recording: "Recording", function: Callable[..., Any], others: Any) -> Any:
    def body(carried: list[Recorded]) -> list[Any]:
        results = function(*_stand_ins(recording, carried), *others)
        body.is_single = not isinstance(results, tuple | list)  # type: ignore[attr-defined]
        with recording.aside():
            return recording.operands([results] if body.is_single else results)  # type: ignore[attr-defined]

    return body


def _cond(recording: "Recording", condition: Any, *sides: Any) -> Any:
    *functions, operands = sides

    def as_node() -> Any:
        bodies = [_as_body(recording, function, operands) for function in functions]
        (value,) = recording.operands([condition])
        results = _stand_ins(recording, recording.recorder.branch(value, *bodies))
        return results[0] if bodies[0].is_single else results

    result = recording.attempt(as_node) if torch.is_tensor(condition) else NotImplemented
    if result is NotImplemented:
        with recording.listening():
            return functions[0 if condition else 1](*operands)
    return result


def _while_loop(recording: "Recording", goes_on: Any, step: Any, carried: Any, others: Any) -> Any:
    def as_node() -> Any:
        bodies = [_as_body(recording, function, others) for function in (goes_on, step)]
        first = recording.operands([value.clone() for value in carried])
        return _stand_ins(recording, recording.recorder.loop(first, *bodies))

    result = recording.attempt(as_node)
    if result is NotImplemented:
        with recording.listening():
            while goes_on(*carried, *others):
                carried = step(*carried, *others)
        return tuple(carried)
    return result


def run_higher_order(recording: "Recording", op: Any, args: Any, kwargs: Any) -> Any:
    """Where a branch or a loop cannot be a node, it is Python's."""
    if op.name() == "cond":
        return _cond(recording, *args)
    if op.name() == "while_loop":
        return _while_loop(recording, *args)
    recording.hand_over(f"calls {op.name()}")
    return recording.run_unrecorded(op, args, kwargs)
