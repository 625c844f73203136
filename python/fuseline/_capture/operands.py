"""The arguments of an operator, as the recorder takes them."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch

from fuseline._aten import ATEN_CODES
from fuseline._capture.stand_ins import StandIn
from fuseline._core import Boxed

if TYPE_CHECKING:
    from fuseline._capture.recording import Recording

CONSTANTS = frozenset({type(None), bool, float, complex, str, torch.device})
_ENUMS = torch.dtype, torch.layout, torch.memory_format


class Operands:
    """`values` has a value of the graph, a constant or a list of those for each argument."""

    def __init__(self, recording: "Recording", arguments: Iterable[Any]) -> None:
        self._recording = recording
        self.is_opaque = False  # Whether one of them is of use only to PyTorch.
        self.from_arguments = False  # Whether one of them depends on the call's arguments.
        self.values = [self._convert(argument) for argument in arguments]

    def _convert(self, argument: Any) -> Any:
        kind = type(argument)
        if kind in CONSTANTS or (kind is int and -(2**63) <= argument < 2**63):
            return argument
        if issubclass(kind, torch.Tensor):
            return self._convert_tensor(argument)
        if issubclass(kind, list | tuple):
            return [self._convert(item) for item in argument]
        if kind is torch.SymBool:
            return argument.node.pinned()
        if issubclass(kind, torch.SymInt | torch.SymFloat):
            return argument.node.operand
        if kind in _ENUMS and argument in ATEN_CODES:
            return ATEN_CODES[argument]
        self.is_opaque = True
        return self._recording.tensors.add_held("", Boxed(argument))

    def _convert_tensor(self, tensor: torch.Tensor) -> Any:
        tensors = self._recording.tensors
        traced = tensors.traced(tensor)
        # The parameters of a module that the code makes are no sign of a derivative.
        is_marked = type(tensor) is StandIn and tensor.requires_grad
        if is_marked and torch.is_grad_enabled() and not isinstance(tensor, torch.nn.Parameter):
            self._recording.require_autograd()
        if traced.padding is not None:
            return self._convert_tensor(self._recording.dispatch.nested_tensor(tensor))
        tensors.follow_arrays(traced)
        tensors.operands[traced.value.id] = traced
        self.from_arguments |= traced.from_arguments
        self.is_opaque |= traced.value.dtype < 0
        return traced.value
