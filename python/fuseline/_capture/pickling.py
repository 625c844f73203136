"""Pickles a module or a function with its tensors, for a copy of its program."""

import io
import pickle
import types
from typing import Any

import torch

from fuseline import _torch_private as private
from fuseline._aten import is_plain
from fuseline._capture.copies import PLAIN_CLASSES
from fuseline._capture.source import Source
from fuseline._pickling import Pickler


def memory_with(data: bytes) -> Any:
    memory = torch.empty(len(data), dtype=torch.uint8)
    memory.numpy().data[:] = data
    return memory.untyped_storage()


def tensor_on(
    memory: Any, dtype: torch.dtype, layout: Any, is_parameter: bool, requires_grad: bool
) -> torch.Tensor:
    tensor = torch.empty(0, dtype=dtype).set_(memory, *layout)
    if is_parameter:
        return torch.nn.Parameter(tensor, requires_grad)
    return tensor.requires_grad_(requires_grad)


def set_attributes(tensor: torch.Tensor, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)


def _by_value(function: types.FunctionType) -> types.FunctionType:
    """A copy that cannot be imported, so that it is pickled with the globals that it names."""
    copy = types.FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    vars(copy).update(vars(function))
    return copy


def _names_weights(function: types.FunctionType) -> bool:
    named = [function.__globals__.get(name) for name in function.__code__.co_names]
    leaves = private.pytree.tree_leaves(named)
    return any(isinstance(leaf, torch.Tensor | torch.nn.Module) for leaf in leaves)


class _Packer(Pickler):
    """Tensors that share their memory still do afterwards."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) in PLAIN_CLASSES and is_plain(value):
            tensor = value.resolve_neg()
            layout = tensor.storage_offset(), tensor.shape, tensor.stride()
            kind = isinstance(value, torch.nn.Parameter), value.requires_grad
            arguments = tensor.untyped_storage(), tensor.dtype, layout, *kind
            return tensor_on, arguments, vars(value) or None, None, None, set_attributes
        if isinstance(value, torch.UntypedStorage) and value.device.type == "cpu":
            return memory_with, (torch.empty(0, dtype=torch.uint8).set_(value).numpy().tobytes(),)
        return super().reducer_override(value)


def pack(source: Source) -> bytes:
    function = source.function
    if isinstance(function, types.FunctionType) and _names_weights(function):
        function = _by_value(function)
    file, leases = io.BytesIO(), source.own.leases()
    _Packer(file).dump((function, source.dynamic_shapes, source.declaration))
    del leases
    return file.getvalue()


def unpack(data: bytes, threads: int | None) -> Source:
    function, dynamic_shapes, declaration = pickle.loads(data)
    source = Source(function, dynamic_shapes, threads)
    source.declaration = declaration
    return source
