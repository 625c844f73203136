"""A program computes no derivatives. This makes asking for one an error, so that none is lost."""

from typing import Any

import torch
from torch.autograd import forward_ad

from fuseline import _torch_private as private
from fuseline._capture.arguments import map_leaves
from fuseline._core import Unsupported

_ADVICE = 'use torch.compile(model, backend="fuseline"), or detach the inputs'


class _Refusal(torch.autograd.Function):
    """Makes a tensor depend on `sources`, by a step that cannot be differentiated."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, is_written: bool, *sources: Any) -> torch.Tensor:
        if not is_written:
            return tensor.detach()
        ctx.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> None:
        raise Unsupported(f"a program of fuseline.compile has no gradient; {_ADVICE}")


def _is_differentiable(value: object) -> bool:
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())


def refuse_tangents(arguments: Any) -> None:
    for tensor in filter(_is_differentiable, private.pytree.tree_leaves(arguments)):
        if (
            private.is_differentiating_forward()
            and forward_ad.unpack_dual(tensor).tangent is not None
        ):
            raise Unsupported("a program of fuseline.compile has no forward-mode derivative")


def guard(result: Any, arguments: Any, written: list[torch.Tensor]) -> Any:
    """`result`, whose tensors raise an error if a gradient should flow through them. So do the
    arguments that the call has `written`."""
    refuse_tangents(arguments)
    inputs = [leaf for leaf in private.pytree.tree_leaves(arguments) if _is_differentiable(leaf)]
    sources = [tensor for tensor in inputs if tensor.requires_grad]
    if not (sources and torch.is_grad_enabled()):
        return result

    for tensor in filter(_is_differentiable, written):
        base = private.base_of(tensor)
        if not (base.is_leaf and base.requires_grad):
            _Refusal.apply(tensor, True, *sources)

    def attach(value: Any) -> Any:
        is_new = _is_differentiable(value) and all(value is not tensor for tensor in inputs)
        return _Refusal.apply(value.detach(), False, *sources) if is_new else value

    return map_leaves(result, attach)
