"""The operators that a recording does not simply add to its graph.

Each function takes the recording and the operator's arguments. One that returns `NotImplemented`
leaves the operator to the usual way.
"""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from fuseline import _torch_private as private
from fuseline._aten import is_plain
from fuseline._capture.frames import present_line
from fuseline._capture.number_nodes import Node
from fuseline._capture.numbers import number_of
from fuseline._capture.operators import operator_for
from fuseline._capture.stand_ins import StandIn, Traced
from fuseline._core import Unsupported, Weight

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


@_question(_aten.sym_storage_offset.default, _aten.storage_offset.default)
def _storage_offset(recording: "Recording", x: Any) -> Any:
    """Autograd asks this only to relate a view to its base, which needs no data."""
    offset = recording.recorder.offset(x.traced.value) if recording.has_autograd else None
    return x.storage_offset() if offset is None else offset


@_handles(private.has_same_storage_size)
def _has_same_storage_size(*_: Any) -> bool:
    return (
        True  # Forward mode asks so that `as_strided` finds as much in a tangent as in its primal.
    )


@_question(
    _aten.is_contiguous.default, _aten.is_contiguous.memory_format, _aten.sym_is_contiguous.default
)
def _is_contiguous(recording: "Recording", x: Any, memory_format: Any = None) -> Any:
    form = memory_format or torch.contiguous_format
    return recording.dispatch.ask(_aten.is_contiguous.memory_format, x, form)


def _answer_on_layout(op: Any, _: "Recording", x: Any, *args: Any) -> Any:
    return op(torch.empty_strided(_plain(x.shape), _plain(x.stride()), device="meta"), *args)


for _op in _aten.is_strides_like_format.default, _aten.is_non_overlapping_and_dense.default:
    _question(_op)(functools.partial(_answer_on_layout, _op))


@_handles(_aten.detach_.default)
def _detach_in_place(_: "Recording", x: Any) -> Any:
    return x  # Only autograd has anything to do.


@_handles(private.zero_tensor)
def _zero_tensor(recording: "Recording", *args: Any, **kwargs: Any) -> Any:
    """Autograd's zeros, which have no memory, are ordinary ones in a graph."""
    return recording.dispatch.record(operator_for(_aten.zeros.default), args, kwargs)


@_handles(private.assert_metadata)
def _assert_metadata(*_: Any, **__: Any) -> None:
    """Export adds these for its own sake."""


@_handles(private.may_assign_data)
def _assign_data(_: "Recording", target: Any, source: Any) -> bool:
    if target is source:  # `Module.to` does this to the weights that it need not convert.
        return True
    raise Unsupported(
        "the code replaces the `.data` of a tensor, as converting a module and the first call of a "
        "lazy one do; do that before compiling, or write `x.data.copy_(y)` instead"
        f"\n  at {present_line()}"
    )


for _op in private.enter_profiled_range, private.exit_profiled_range:
    SPECIAL[_op] = lambda _, *args, op=_op: op(*args)  # A graph has no need of these.


@_handles(_aten.lift_fresh.default)
def _literal(recording: "Recording", x: Any) -> Any:
    """`torch.tensor` and the like make a real tensor. Each call of the graph gets a copy of it."""
    if type(x) is StandIn:
        return x
    if not is_plain(x):
        return recording.dispatch.record(operator_for(_aten.clone.default), (x,), {})
    if not x.untyped_storage().resizable():  # It has the memory of an array.
        recording.tensors.add_array(x)
        return x
    parts = recording.recorder.take_literal_parts()
    recording.literals.append(x)
    literal = recording.recorder.add_weight("", Weight(x))
    (copied,), _ = recording.recorder.infer("aten::clone", [literal, None], 1, {})
    made = recording.tensors.stand_in(Traced(recording, copied))
    if parts:
        _fill_in(recording, made, x.reshape(-1).tolist(), parts)
    return made


def _fill_in(recording: "Recording", made: StandIn, elements: list[Any], parts: list[Node]) -> None:
    """Writes the dynamic numbers `parts` into a literal that has been made from their values."""
    hints = [part.hint for part in parts]
    places = [place for place, element in enumerate(elements) if element in hints]
    if [elements[place] for place in places] != hints:  # A constant has the value of one of them.
        for part in parts:
            part.pinned()
        return
    mark = recording.recorder.mark()
    with recording.listening():
        for place, part in zip(places, parts, strict=True):
            made.view(-1)[place].fill_(number_of(part))
    recording.recorder.forget_fingerprint(mark)
