"""Keeps nearest interpolation whole while AOTAutograd traces it.

PyTorch would take it apart there, into steps that do not always pick eager's elements. So each call
is traced as an operator that PyTorch knows nothing about, and gets its ATen name back afterwards.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.nn import functional

from fuseline import _torch_private as private

_NAMES = {"nearest": "upsample_nearest{}d", "nearest-exact": "_upsample_nearest_exact{}d"}

_library = torch.library.Library("fuseline", "FRAGMENT")


def _disguised(name: str) -> Any:
    """An operator with the schema, the results and the gradient of ATen's `name`."""
    original = getattr(torch.ops.aten, name).default
    gradient = getattr(torch.ops.aten, f"{name}_backward").default

    def save(ctx: Any, inputs: Sequence[Any], output: torch.Tensor) -> None:
        x, sizes, *factors = inputs
        ctx.arguments = sizes, x.shape, *factors

    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
        return gradient(grad, *ctx.arguments), *[None] * (len(ctx.arguments) - 1)

    _library.define(str(private.schema_of(original)).removeprefix("aten::"))
    _library.impl(name, original, "CPU")
    disguised = getattr(torch.ops.fuseline, name).default
    torch.library.register_fake(disguised, lambda *args: original(*args), lib=_library)
    torch.library.register_autograd(disguised, backward, setup_context=save, lib=_library)
    return disguised


_DISGUISED = {
    name: _disguised(name)
    for name in (pattern.format(count) for pattern in _NAMES.values() for count in (1, 2, 3))
}

ORIGINALS = {op: getattr(torch.ops.aten, name).default for name, op in _DISGUISED.items()}
"""ATen's operator for each that stands for it during the trace."""


def _interpolate(
    input: torch.Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> torch.Tensor:
    # This checks the arguments and gives the sizes. The trace drops it if its values go unused.
    usual: torch.Tensor = functional.interpolate(
        input, size, scale_factor, mode, align_corners, recompute_scale_factor, antialias
    )
    is_transformed = private.are_transforms_active() or private.is_differentiating_forward()
    if mode not in _NAMES or is_transformed or private.is_wrapper_subclass(input):
        return usual

    count = input.dim() - 2
    factors = None if recompute_scale_factor else scale_factor
    each = factors if isinstance(factors, list | tuple) else [factors] * count
    scales = [None if factor is None else float(factor) for factor in each]
    result: torch.Tensor = _DISGUISED[_NAMES[mode].format(count)](input, usual.shape[2:], *scales)
    return result


def disguise_nearest(nodes: list[fx.Node]) -> None:
    """Redirects the calls of `interpolate` among the `nodes` of a graph from Dynamo."""
    for node in nodes:
        if node.target is functional.interpolate:
            node.target = _interpolate
