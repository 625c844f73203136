"""Pickles a program of Python code: the code, its copy of the weights, and its captures.

A worker can then make the calls that have been seen without `torch.export`, and capture others.
"""

import io
import pickle
import types
from typing import Any

import torch
import torch.utils._pytree as pytree

from fuseline._assignments import memory_of
from fuseline._capture import Source
from fuseline._core import Compiled, Lease, Unsupported, Weight, lend, source_of
from fuseline._entries import Entry
from fuseline._importer import is_plain
from fuseline._pickling import Pickler
from fuseline._weight_copies import key_of


def _memory_of(weight: Weight, is_own: bool) -> Any:
    lease = Lease(weight)
    memory = lend(weight).untyped_storage()
    memory = memory.clone() if is_own else memory
    del lease
    return memory


def _memory_with(data: bytes) -> Any:
    memory = torch.empty(len(data), dtype=torch.uint8)
    memory.numpy().data[:] = data
    return memory.untyped_storage()


def _tensor(
    memory: Any, dtype: torch.dtype, layout: Any, is_parameter: bool, requires_grad: bool
) -> torch.Tensor:
    tensor = torch.empty(0, dtype=dtype).set_(memory, *layout)
    if is_parameter:
        return torch.nn.Parameter(tensor, requires_grad)
    return tensor.requires_grad_(requires_grad)


def _set_attributes(tensor: torch.Tensor, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)


def _fills_its_memory(tensor: torch.Tensor) -> bool:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.numel() > 0 and (last + 1) * tensor.itemsize == tensor.untyped_storage().nbytes()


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
    return any(isinstance(x, torch.Tensor | torch.nn.Module) for x in pytree.tree_leaves(named))


class _Packer(Pickler):
    """Leaves the weights to the pickle around this one. The tensors that they were copied from are
    made again from them, so no weight travels twice."""

    def __init__(self, file: io.BytesIO, source: Source, options: tuple[Any, ...]) -> None:
        super().__init__(file)
        self.weights: list[Weight] = []
        self.reached: set[object] = set()  # The keys of the copied tensors that the code holds.
        self._places: dict[object, int] = {}
        self._source, self._options = source, options

        self._weight_of = {
            tensor.untyped_storage(): copy
            for tensor, copy in source.copies.values()
            if isinstance(copy, Weight) and _fills_its_memory(tensor)
        }

    def persistent_id(self, value: object) -> int | None:
        if not isinstance(value, Weight):
            return None
        place = self._places.setdefault(value.identity, len(self.weights))
        if place == len(self.weights):
            self.weights.append(value)
        return place

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Compiled):
            return Compiled, (source_of(value), *self._options)
        if value is self._source.function and isinstance(value, types.FunctionType):
            return super().reducer_override(_by_value(value) if _names_weights(value) else value)
        if type(value) in (torch.Tensor, torch.nn.Parameter) and is_plain(value):
            return self._reduce_tensor(value.resolve_neg())
        if isinstance(value, torch.UntypedStorage) and value.device.type == "cpu":
            return self._reduce_memory(value)
        return super().reducer_override(value)

    def _reduce_tensor(self, tensor: torch.Tensor) -> Any:
        """Tensors that share their memory still do afterwards."""
        stand_in = self._source.stand_in_for(tensor)
        elements = tensor if stand_in is None else stand_in
        if tensor is not self._source.copies.get(key_of(tensor), [None])[0]:
            self.reached.add(key_of(elements))
        layout = elements.storage_offset(), elements.shape, elements.stride()
        kind = isinstance(tensor, torch.nn.Parameter), tensor.requires_grad
        arguments = memory_of(elements), tensor.dtype, layout, *kind
        return _tensor, arguments, vars(tensor) or None, None, None, _set_attributes

    def _reduce_memory(self, memory: torch.UntypedStorage) -> Any:
        if memory not in self._weight_of:
            return _memory_with, (torch.empty(0, dtype=torch.uint8).set_(memory).numpy().tobytes(),)
        # Only the module's tensors lie on the program's own memory.
        weight = self._weight_of[memory]
        return _memory_of, (weight, memory.data_ptr() != lend(weight).data_ptr())


class _Unpacker(pickle.Unpickler):
    def __init__(self, data: bytes, weights: list[Weight]) -> None:
        super().__init__(io.BytesIO(data))
        self._weights = weights

    def persistent_load(self, place: int) -> Weight:
        return self._weights[place]


def pack(
    source: Source, entries: list[Entry], threads: int | None, exact: bool
) -> tuple[bytes, list[Weight]]:
    """A capture that has fallbacks holds traced tensors, and is left to be made again."""
    file = io.BytesIO()
    packer = _Packer(file, source, (threads, True, exact))
    packer.dump(
        (source, [entry for entry in entries if entry.compiled and not entry.bakes_offsets])
    )
    if source.unnamed_state() - packer.reached:
        raise Unsupported(
            "the program cannot be pickled, since it writes a tensor that it reaches only through "
            "the globals of an imported module; make that a buffer"
        )
    return file.getvalue(), packer.weights


def unpack(data: bytes, weights: list[Weight]) -> tuple[Source, list[Entry]]:
    source, entries = _Unpacker(data, weights).load()
    return source, entries
