"""PyTorch's dtypes, tensors and operators as a graph has them."""

import os
from typing import Any

import torch

from fuseline._core import DTYPES, has_overload

TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep

# The name of each dtype in a graph's text.
_NAMES = {getattr(torch, name): text for name, text, _ in DTYPES}

# ATen's number for each dtype, layout and memory format that Fuseline has.
ATEN_CODES: dict[object, int] = {
    **{getattr(torch, name): code for name, _, code in DTYPES},
    torch.strided: 0,
    torch.contiguous_format: 0,
    torch.preserve_format: 1,
    torch.channels_last: 2,
    torch.channels_last_3d: 3,
}
DTYPE_OF_CODE: dict[int, torch.dtype] = {code: getattr(torch, name) for name, _, code in DTYPES}

_NUMBERS = {
    "bool": (bool, torch.SymBool),
    "int": (int, torch.SymInt),
    "float": (float, torch.SymFloat),
}


def is_known(overload: str) -> bool:
    """Whether the table has an overload such as `aten::add.Tensor`."""
    name, _, form = overload.partition(".")
    return has_overload(name, form)


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether generated code can take the tensor."""
    return (
        tensor.dtype in _NAMES
        and tensor.layout == torch.strided
        and tensor.is_cpu
        and not tensor.is_nested
        and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    )


def memory_of(value: object) -> object:
    """An object that is the same for tensors that share their storage; None for any other value."""
    is_strided = isinstance(value, torch.Tensor) and value.layout == torch.strided
    return value.untyped_storage() if isinstance(value, torch.Tensor) and is_strided else None


def window_of(tensor: torch.Tensor) -> object:
    """Equal for plain tensors that show the same elements in the same way."""
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def type_text(example: object) -> str:
    """A symbolic size is `*`."""
    if isinstance(example, list | tuple):
        return "Tensor[]"
    if not isinstance(example, torch.Tensor):
        return next((name for name, kinds in _NUMBERS.items() if isinstance(example, kinds)), "Any")
    if example.dtype not in _NAMES or example.layout != torch.strided:
        return "Tensor"  # An input is refused when it is passed, and an operator by name.

    def listed(sizes: tuple[Any, ...]) -> list[str]:
        return [str(size) if isinstance(size, int) else "*" for size in sizes]

    strides = [f"strides=[{', '.join(listed(example.stride()))}]"] if example.dim() else []
    fields = [*listed(example.shape), *strides, f"device={example.device}"]
    return f"{_NAMES[example.dtype]}({', '.join(fields)})"
