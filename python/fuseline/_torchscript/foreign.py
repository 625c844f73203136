"""Which of the operators that Fuseline lacks a TorchScript archive may have PyTorch run.

PyTorch has operators that reach files, so whatever is not listed here is refused.
"""

import functools
import importlib.util

from fuseline._core import schemas as known_schemas

# The operators that are allowed besides Fuseline's own and ATen's kernels on tensors.
_OPERATORS = {
    "aten": """
        Complex ComplexImplicit __round_to_zero_floordiv _get_tracing_state _infer_size
        _list_to_tensor _no_grad_fill_ _no_grad_normal_ _no_grad_uniform_ _no_grad_zero_
        _pack_sequence _size_if_not_equal _tensor_to_list _use_cudnn_rnn_flatten_weight bin can_cast
        capitalize center cpu cuda expandtabs get_autocast_dtype grad hash hex isidentifier islower
        is_non_overlapping_and_dense is_strides_like_format isprintable istitle isupper ljust modf
        oct partition popitem promote_types rindex rjust rpartition rsplit set_grad_enabled
        splitlines swapcase title tolist wait warn zfill
    """,
    "prim": """
        ConstantChunk EnumName EnumValue ModuleContainerIndex awaitable_nowait awaitable_wait grad
        id index is_ipu is_maia is_mtia is_vulkan is_xla name nbytes
    """,
    "torchvision": "box_iou_rotated deform_conv2d nms ps_roi_align ps_roi_pool roi_align roi_pool",
}

# A kernel's string could be the name of a file, unless its parameter is one of these.
_CHOICES = "UPLO activation algorithm api_name assert_msg driver mode norm p pad_mode reduce"


@functools.cache
def _known_operators() -> set[str]:
    return {schema.partition("(")[0].partition(".")[0] for schema in known_schemas()}


def foreign_schemas(operator: str) -> list[tuple[str, bool]]:
    """For a name such as `aten::add`, each overload's schema and whether it draws numbers."""
    if importlib.util.find_spec("torch") is None:
        return []
    import torch

    from fuseline import _torch_private as private

    space, _, name = operator.partition("::")
    packet = getattr(getattr(torch.ops, space), name, None) if space in _OPERATORS else None
    if not hasattr(packet, "overloads"):
        return []
    overloads = [getattr(packet, each) for each in packet.overloads()]  # type: ignore[union-attr]
    schemas = [private.schema_of(overload) for overload in overloads]
    strings = {x.name for schema in schemas for x in schema.arguments if "str" in str(x.type)}
    is_plain_kernel = (
        space == "aten"
        and any(private.has_kernel(overload.name()) for overload in overloads)
        and any("Tensor" in str(schema) for schema in schemas)
        and strings <= set(_CHOICES.split())
    )
    if not (is_plain_kernel or name in _OPERATORS[space].split() or operator in _known_operators()):
        return []
    draws = torch.Tag.nondeterministic_seeded
    return [(str(private.schema_of(overload)), draws in overload.tags) for overload in overloads]
