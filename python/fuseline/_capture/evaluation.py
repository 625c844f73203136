"""Has PyTorch run an operator during a recording, where its results cannot be told from types.

The operator either is one that Fuseline lacks, or has results whose sizes depend on data.
"""

import itertools
from typing import TYPE_CHECKING, Any

import torch

from fuseline._aten import is_plain
from fuseline._capture.frames import present_line
from fuseline._capture.operands import CONSTANTS, Operands
from fuseline._capture.operators import Operator, node_settings, tensors_in
from fuseline._capture.stand_ins import StandIn, Traced
from fuseline._core import Boxed, Error, ExecutionError, InvalidProgram, Obstacle

if TYPE_CHECKING:
    from fuseline._capture.recording import Recording


def evaluate(
    recording: "Recording", operator: Operator, args: Any, kwargs: Any, obstacle: Obstacle
) -> Any:
    """Adds the operator to the graph too. A symbolic recording takes the earlier one's results."""
    given, is_foreign = operator.in_order(args, kwargs), obstacle != Obstacle.NEEDS_DATA
    lack = "Fuseline lacks" if is_foreign else "needs the values of tensors"
    recording.refuse_if_cautious(f"calls {operator.kind}, which {lack}")
    _note_effects(recording, operator, given, is_foreign)
    reals = None
    if not recording.is_symbolic:
        reals = _run(recording, operator, args, kwargs, is_foreign)
        if obstacle == Obstacle.REJECTED:
            recording.needs_python(f"calls {operator.kind} with arguments that only PyTorch takes")

    operands = Operands(recording, given)
    recording.locate()
    results = recording.recorder.add_evaluated(
        operator.kind,
        operands.values,
        operator.results,
        operator.foreign_attributes(given) if is_foreign else node_settings(),
        None if reals is None else tuple(map(_for_recorder, reals)),
        not operator.has_fixed_sizes,
    )
    return operator.as_result(_wrapped(recording, results, reals, given, operands.from_arguments))


def run_unrecorded(
    recording: "Recording", op: Any, args: Any, kwargs: Any, is_reported: bool
) -> Any:
    """The results count as tensors from outside, so the graph is of no further use."""
    recording.needs_python(f"calls {op}")
    if is_reported:
        recording.foreign.setdefault(op.name(), present_line())
    recording.effects.have_happened = True
    real_args, real_kwargs = _real_arguments(recording, args, kwargs)
    return op(*real_args, **real_kwargs)


def _note_effects(
    recording: "Recording", operator: Operator, given: list[Any], is_foreign: bool
) -> None:
    tensors = recording.tensors
    if is_foreign and operator.may_alias and torch.is_tensor(given[0]):
        tensors.make_writable(tensors.root_of(given[0]))  # The view may be written later.
    writes_older = tensors.note_writes([tensors.root_of(x) for x in operator.written(given)])
    if writes_older or operator.is_random or (is_foreign and not operator.is_aten):
        recording.effects.note()
    if is_foreign and operator.makes_tensors:
        recording.foreign.setdefault(operator.op.name(), present_line())
        recording.is_trial |= recording.is_strict  # The call is refused once all such are known.


def _real_arguments(recording: "Recording", args: Any, kwargs: Any) -> Any:
    traced = {}
    for tensor in tensors_in([*args, *kwargs.values()]):
        is_padded = type(tensor) is StandIn and tensor.is_nested
        meant = recording.dispatch.nested_tensor(tensor) if is_padded else tensor
        traced[id(tensor)] = recording.tensors.traced(meant)
    recording.flush(*traced.values())

    def real(value: Any) -> Any:
        if isinstance(value, list | tuple) and tensors_in(value):
            return type(value)(map(real, value))
        return recording.tensors.real(traced[id(value)]) if id(value) in traced else value

    return real(args), {name: real(value) for name, value in kwargs.items()}


def _run(
    recording: "Recording", operator: Operator, args: Any, kwargs: Any, is_foreign: bool
) -> tuple[Any, ...]:
    tensors = recording.tensors
    written = operator.written(operator.in_order(args, kwargs))
    targets = [tensors.traced(tensor) for tensor in written]
    if operator.resizes:
        recording.flush(*targets)
        for tensor, traced in zip(written, targets, strict=True):
            if tensors.root_tensor(tensors.root_of(tensor)) is None:
                traced.real = traced.real.clone()  # Fuseline's own memory cannot grow.
    real_args, real_kwargs = _real_arguments(recording, args, kwargs)
    if operator.is_random and recording.is_trial:
        recording.effects.keep_state(kwargs.get("generator") or torch.default_generator)

    layouts = [_layout(tensors.real(traced)) for traced in targets]
    try:
        result = operator.run(*real_args, **real_kwargs)
    except Error:
        raise
    except Exception as failure:
        recording.needs_python("handles an error of an operator")
        recording.rejection = failure, InvalidProgram if is_foreign else ExecutionError
        raise
    for traced, layout in zip(targets, layouts, strict=True):
        if _layout(real := tensors.real(traced)) != layout:
            recording.needs_python(f"lets {operator.kind} change the sizes of a tensor")
            traced.value, traced.real = tensors.add_held("", real), real
    return (result,) if operator.results == 1 else tuple(result or ())


def _layout(tensor: torch.Tensor) -> object:
    return is_plain(tensor) and (tensor.shape, tensor.stride(), tensor.data_ptr())


def _for_recorder(real: Any) -> Any:
    if isinstance(real, list | tuple):
        return [_for_recorder(item) for item in real]
    is_plain_tensor = torch.is_tensor(real) and is_plain(real) and not real.is_neg()
    is_constant = type(real) in (*CONSTANTS, int) and type(real) is not complex
    return real if is_plain_tensor or is_constant else Boxed(real)


def _wrapped(
    recording: "Recording", result: Any, real: Any, given: list[Any], from_arguments: bool
) -> Any:
    """What the code gets for a result, or for a list of them. `real` is PyTorch's, if it ran."""
    tensors = recording.tensors
    if result is None:
        return None
    if isinstance(result, list):
        pairs = zip(result, itertools.repeat(None) if real is None else real, strict=False)
        return [_wrapped(recording, *pair, given, from_arguments) for pair in pairs]
    if not result.is_tensor:
        return recording.number(result)
    for tensor in filter(torch.is_tensor, given) if real is not None else ():
        if tensors.real(tensors.traced(tensor)) is real:
            return tensor
    traced = Traced(recording, result, real, from_arguments)
    if result.dtype >= 0:
        return tensors.stand_in(traced)

    # The code gets an opaque tensor itself, so what it asks of that cannot be checked.
    recording.require_data()
    if recording.recorder.varies(result) or not torch.is_tensor(real):
        recording.needs_python("makes a value that only PyTorch can use, of a kind that may vary")
    tensors.bind(real, traced)
    return real
