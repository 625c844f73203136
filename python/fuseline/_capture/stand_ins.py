"""The tensors that Python code gets while it is recorded. They have a dtype and sizes, and no data.

When the code needs the data, or keeps such a tensor beyond the call, the operators so far are run
and the stand-in becomes an ordinary tensor, in place.
"""

import inspect
import itertools
import math
import operator
from typing import TYPE_CHECKING, Any

import torch

from fuseline import _torch_private as private
from fuseline._aten import DTYPE_OF_CODE
from fuseline._core import Recorded, hide_sequence_protocol

if TYPE_CHECKING:
    from fuseline._capture.recording import Recording

_aten = torch.ops.aten
_INTEGERS = torch.int8, torch.int16, torch.int32, torch.int64

# `tolist` of a tensor up to this size reads numbers that a later call can check.
_MOST_LISTED = 64


class NeedsData(BaseException):
    """Ends an attempt to record some operators without running any. No `except` should stop it."""


class Traced:
    """What a recording knows of one tensor."""

    __slots__ = "__weakref__", "from_arguments", "padding", "real", "recording", "value"

    def __init__(
        self,
        recording: "Recording",
        value: Recorded,
        real: Any = None,
        from_arguments: bool = False,
    ) -> None:
        self.recording, self.value = recording, value
        self.real = real  # The tensor, once it has been computed.
        self.from_arguments = from_arguments

        # If it stands for a nested tensor, the mask of the positions that this lacks.
        self.padding: torch.Tensor | None = None


def _is_scalar_index(item: object) -> bool:
    if isinstance(item, torch.Tensor):
        return item.dtype in _INTEGERS and item.dim() == 0
    return isinstance(item, torch.SymInt)


def _has_tensor_bound(item: object) -> bool:
    bounds = (item.start, item.stop) if type(item) is slice else ()
    return any(torch.is_tensor(bound) and _is_scalar_index(bound) for bound in bounds)


def _with_int_bounds(item: Any) -> Any:
    if not _has_tensor_bound(item):
        return item
    start, stop = (x.item() if torch.is_tensor(x) else x for x in (item.start, item.stop))
    return slice(start, stop, item.step)


def _dims_indexed_by(item: Any) -> int:
    """A mask indexes as many as it has."""
    depth = 0
    while isinstance(item, list | tuple) and item:
        item, depth = item[0], depth + 1
    if isinstance(item, bool) or str(getattr(item, "dtype", "")).endswith(("bool", "uint8")):
        return depth + getattr(item, "ndim", 0)
    return 0 if item is None or item is ... else 1


def _selected(tensor: Any, index: Any) -> tuple[torch.Tensor, Any]:
    """Applies the indices that are dynamic ints or 0-d tensors, and returns the others.
    PyTorch would ask those for plain ints, and so tie the graph to their values."""
    items = index if type(index) is tuple else (index,)
    if any(map(_has_tensor_bound, items)):
        index = items = tuple(map(_with_int_bounds, items))
    if not any(map(_is_scalar_index, items)):
        return tensor, index
    unindexed = tensor.dim() - sum(map(_dims_indexed_by, items))
    dim = 0
    for item in items:
        if _is_scalar_index(item):
            tensor = tensor.select(dim, item.item() if isinstance(item, torch.Tensor) else item)
        else:
            dim += unindexed if item is ... else _dims_indexed_by(item)
    return tensor, tuple(item for item in items if not _is_scalar_index(item))


def _is_users(attribute: str) -> bool:
    """Whether it is the name of one that the user's code may have given a tensor."""
    is_taken = (
        attribute == "traced" or attribute.startswith("__") or hasattr(torch.Tensor, attribute)
    )
    return not (is_taken or private.is_cache_of_sizes(attribute))


class StandIn(private.FakeTensor):  # type: ignore[misc]
    """It is a `FakeTensor` only because libraries such as transformers ask for that class, and then
    take a path that reads no data."""

    traced: Traced
    __torch_function__ = private.no_torch_function

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """PyTorch comes here where it has put modes aside, as in `torch.tensor([x])`."""
        leaves = private.pytree.tree_leaves((args, kwargs))
        recording = next(leaf for leaf in leaves if type(leaf) is StandIn).traced.recording
        return recording.dispatch.directly(op, args, kwargs or {})

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self.traced.recording.sizes_of(self.traced))

    @property
    def ndim(self) -> int:
        return self.traced.recording.recorder.rank(self.traced.value)

    @property
    def is_nested(self) -> bool:
        return self.traced.padding is not None

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        if dim is not None and not -self.ndim <= dim < self.ndim:
            raise IndexError(f"dimension {dim} is out of range for {self.ndim} dimensions")
        return self.shape if dim is None else self.shape[dim]

    def numel(self) -> Any:
        first, *others = self.shape or (1,)
        return math.prod(others, start=first)

    def stride(self, dim: int | None = None) -> Any:
        strides = tuple(self.traced.recording.dispatch.ask(_aten.stride.default, self))
        return strides if dim is None else strides[dim]

    def storage_offset(self) -> Any:
        return self.traced.recording.dispatch.ask(_aten.storage_offset.default, self)

    def is_conj(self) -> bool:
        return self.is_complex() and bool(
            self.traced.recording.dispatch.directly(_aten.is_conj.default, (self,), {})
        )

    def item(self) -> Any:
        return self.traced.recording.dispatch.directly(_aten.item.default, (self,), {})

    def contiguous(self, memory_format: Any = torch.contiguous_format) -> Any:
        # PyTorch would first ask whether it is, and so tie the graph to the strides.
        return _aten.contiguous.default(self, memory_format=memory_format)

    def tolist(self) -> Any:
        sizes = [int(size) for size in self.shape]
        if math.prod(sizes) > _MOST_LISTED or 0 in sizes:
            return _needing_data("tolist")(self)
        numbers = self.traced.recording.read_all(self, [*itertools.product(*map(range, sizes))])
        for size in reversed(sizes):
            numbers = [numbers[start : start + size] for start in range(0, len(numbers), size)]
        return numbers[0]

    def __getitem__(self, index: Any) -> Any:
        return torch.Tensor.__getitem__(*_selected(self, index))

    def __setitem__(self, index: Any, value: Any) -> None:
        torch.Tensor.__setitem__(*_selected(self, index), value)

    def __getattr__(self, name: str) -> Any:
        """The caller may have given an argument attributes of its own."""
        argument = self._argument()
        if argument is None or not vars(argument) or not _is_users(name):
            raise AttributeError(f"'Tensor' object has no attribute {name!r}")
        self.traced.recording.needs_python("reads an attribute of an argument")
        return getattr(argument, name)

    def __setattr__(self, name: str, value: Any) -> None:
        argument = self._argument()
        if argument is not None and _is_users(name):
            self.traced.recording.needs_python("sets an attribute of an argument")
            if not self.traced.recording.is_trial:
                setattr(argument, name, value)
        super().__setattr__(name, value)

    @property
    def has_attributes(self) -> bool:
        is_marked = self.requires_grad and not self.traced.recording.has_autograd
        return is_marked or any(map(_is_users, vars(self)))

    def _argument(self) -> torch.Tensor | None:
        traced = vars(self).get("traced")
        return traced.recording.tensors.root_tensor(traced.value) if traced else None

    def __hash__(self) -> int:
        return id(self)


def _needing_data(name: str) -> Any:
    def method(self: StandIn, *args: Any, **kwargs: Any) -> Any:
        recording = self.traced.recording
        recording.expose(self, name)
        with recording.aside():
            return getattr(self, name)(*args, **kwargs)

    return method


def _converting(convert: Any) -> Any:
    """Within `torch.tensor([x])`, PyTorch's own method would read memory that is not there."""

    def method(self: StandIn) -> Any:
        is_refused = convert is operator.index and self.dtype.is_floating_point
        if is_refused or self.numel() != 1:
            return getattr(torch.Tensor, f"__{convert.__name__}__")(self)
        return convert(self.item())

    return method


for _convert in float, int, complex, operator.index:
    setattr(StandIn, f"__{_convert.__name__}__", _converting(_convert))

# In all else it is a plain tensor.
for _name in vars(private.FakeTensor).keys() - vars(StandIn).keys() - {"__annotations__"}:
    if hasattr(torch.Tensor, _name):
        setattr(StandIn, _name, inspect.getattr_static(torch.Tensor, _name))
for _name in [
    "__repr__",
    "__format__",
    "__reduce_ex__",
    "__deepcopy__",
    "__dlpack__",
    "__array__",
    "as_subclass",
]:
    setattr(StandIn, _name, _needing_data(_name))

# Its `__getitem__` would make it a sequence for C, unlike a tensor, as in `torch.tensor([x])`.
hide_sequence_protocol(StandIn)


def stand_in_for(traced: Traced) -> Any:
    made: Any = private.make_wrapper(
        StandIn,
        (0,),
        dtype=DTYPE_OF_CODE[traced.value.dtype],
        device="cpu",
        dispatch_sizes_strides_policy="sizes",
    )
    # C++ code that reads elements directly then gets an error, and no null pointer.
    private.forbid_storage(made, "this tensor has no data while Fuseline records a call")
    vars(made)["traced"] = traced
    return made


def make_real(stand_in: Any, real: torch.Tensor) -> None:
    """`stand_in` becomes an ordinary tensor on the memory of `real`."""
    kind = torch.nn.Parameter if isinstance(stand_in, torch.nn.Parameter) else torch.Tensor
    husk: Any = real.detach()
    husk.requires_grad = stand_in.requires_grad and stand_in.is_leaf
    husk.__class__ = torch.Tensor
    ours = [name for name in vars(stand_in) if not _is_users(name)]
    moved = {name: vars(stand_in).pop(name) for name in ours}
    vars(husk).update(moved)  # The C++ of PyTorch may still hold the old tensor.
    private.swap_contents(stand_in, husk)
    stand_in.__class__, husk.__class__ = kind, StandIn
