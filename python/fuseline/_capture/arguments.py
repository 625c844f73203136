"""The arguments of a call of Python code, taken apart into their tensors and ints."""

import collections
import contextlib
import copy
import dataclasses
import enum
import inspect
import re
import types
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from fuseline._capture.objects import attributes_of, is_record
from fuseline._core import Unsupported

IMMUTABLE = (
    *(type(None), bool, int, float, complex, str, bytes, range, slice, type(...), enum.Enum),
    *(np.generic, torch.dtype, torch.device, torch.layout, torch.memory_format),
)
_PLAIN_HANDLERS = [vars(kind)["__torch_function__"] for kind in (torch.Tensor, torch.nn.Parameter)]

# A leaf's place, and one of its dimensions if it is a tensor or 0 if it is an int.
Measure = tuple[int, int]


@dataclasses.dataclass(frozen=True)
class Identity:
    """Stands for an argument that counts as the object that it is, such as a function."""

    numbers: tuple[int, ...]
    value: object = dataclasses.field(compare=False)


@dataclasses.dataclass(frozen=True)
class _Attribute:
    name: str


def _token_of_tensor(tensor: torch.Tensor) -> object:
    # Recorded code sees a plain tensor, so a class that changes operators would be ignored.
    handler = inspect.getattr_static(tensor, "__torch_function__")
    if all(handler is not plain for plain in _PLAIN_HANDLERS):
        raise Unsupported(
            f"{type(tensor).__name__} has a __torch_function__ of its own; pass "
            "x.as_subclass(torch.Tensor), or use torch.compile"
        )
    if tensor.is_nested:
        return object()  # No other call is like this one.
    strides = tensor.stride() if tensor.layout == torch.strided else None
    return type(tensor), tensor.dtype, tensor.layout, tensor.shape, strides, tensor.is_conj()


def _parts(value: Any) -> tuple[object, dict[Any, Any]]:
    """What must be equal for a capture to serve another value, and the values within it."""
    if isinstance(value, torch.Tensor):
        return _token_of_tensor(value), {}
    if isinstance(value, np.generic):
        return (value.dtype, value.tobytes()), {}
    if isinstance(value, IMMUTABLE):
        return repr(value), {}
    if isinstance(value, set | frozenset | bytearray):
        return tuple(value), {}
    if isinstance(value, dict):
        parts = dict(value.items())
    elif isinstance(value, tuple | list | collections.deque):
        parts = dict(enumerate(value))
    elif is_record(value):
        parts = {}
    elif isinstance(value, types.MethodType):
        return Identity((id(value.__self__), id(value.__func__)), value), {}
    else:
        return Identity((id(value),), value), {}
    parts.update({_Attribute(name): item for name, item in attributes_of(value).items()})
    return tuple(parts), parts


def parts_of(value: object) -> tuple[object, list[Any]]:
    """For the dispatcher, which knows tuples, lists, dicts, numbers and strings by itself."""
    token, parts = _parts(value)
    return token, list(parts.values())


def _with_parts(value: Any, parts: dict[Any, Any]) -> Any:
    """An object like `value`, with these values within it."""
    items = {key: part for key, part in parts.items() if not isinstance(key, _Attribute)}
    if isinstance(value, tuple):
        kind = type(value)
        is_named = hasattr(value, "_fields")  # Its own constructor may check or convert the items.
        made = tuple.__new__(kind, items.values()) if is_named else kind(items.values())
    else:
        made = copy.copy(value)
        for key, item in items.items():
            if made[key] is not item:
                made[key] = item
    for key, part in parts.items():
        if isinstance(key, _Attribute):
            object.__setattr__(made, key.name, part)
    return made


def is_leaf(value: object) -> bool:
    if type(value) is int:
        return -(2**63) <= value < 2**63
    return isinstance(value, torch.Tensor | np.ndarray | torch.SymInt | torch.SymFloat)


def map_leaves(
    value: Any, change: Callable[[Any], Any], *, copies: bool = False, made: Any = None
) -> Any:
    """`value`, with each leaf changed in turn. What holds no changed leaf stays the object that it
    is, unless the caller asks for `copies`."""
    if is_leaf(value):
        return change(value)
    made = {} if made is None else made
    is_usual = type(value) in (tuple, list, dict)
    if not is_usual and id(value) in made:
        return made[id(value)]
    token, parts = _parts(value)
    made[id(value)] = value
    new = {key: map_leaves(part, change, copies=copies, made=made) for key, part in parts.items()}
    is_copied = copies and isinstance(token, tuple) and not isinstance(value, IMMUTABLE)
    if is_copied or any(new[key] is not part for key, part in parts.items()):
        made[id(value)] = copy.copy(value) if not parts else _with_parts(value, new)
    return made[id(value)]


def as_tensor(value: Any) -> Any:
    """An array as a tensor, with the strides that a plan sees. Any other value stays as it is."""
    if not isinstance(value, np.ndarray):
        return value
    has_plain_strides = all(step >= 0 and step % value.itemsize == 0 for step in value.strides)
    if not (value.flags.aligned and value.dtype.isnative and has_plain_strides):
        value = value.astype(value.dtype.newbyteorder("="), order="C")
    if value.flags.writeable:
        return torch.from_numpy(value)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # A write to it is refused before it happens.
        return torch.from_numpy(value)


def as_arrays(result: Any) -> Any:
    return map_leaves(result, lambda x: x.detach().numpy() if isinstance(x, torch.Tensor) else x)


def parameter_names(function: Callable[..., Any]) -> list[str]:
    with contextlib.suppress(TypeError, ValueError):
        parameters = inspect.signature(function).parameters.values()
        return [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return []


def identifier(name: str) -> str:
    """`name` with only the characters that the name of a size may have."""
    return re.sub(r"\W|^\d", "_", name, flags=re.ASCII)


def _distinct(names: Iterable[str]) -> list[str]:
    taken: dict[str, str] = {}
    for name in names:
        while identifier(name) in taken:
            name += f".{len(taken)}"
        taken[identifier(name)] = name
    return list(taken.values())


def labelled_parts(value: object) -> dict[str, Any]:
    """The values within `value`, by the words that stand for them in the name of a leaf."""
    fields = getattr(value, "_fields", None) if isinstance(value, tuple) else None
    labelled: dict[str, Any] = {}
    for key, part in _parts(value)[1].items():
        label = key.name if isinstance(key, _Attribute) else fields[key] if fields else key
        label = ".".join(re.findall(r"\w+", str(label)))
        while label in labelled:
            label += "_"
        labelled[label] = part
    return labelled


class Call:
    """The leaves of a call's arguments, each named for the parameter that it is passed for."""

    def __init__(
        self, parameters: list[str], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self.args, self.kwargs = args, kwargs
        self.leaves: list[Any] = []
        self.objects: list[Any] = []  # All that has parts, in order.
        self.identities: list[Any] = []  # What counts as the object that it is, and classes.
        self.enclosed: set[int] = set()  # The places of the leaves that lie in mutable objects.
        self._paths: list[str] = []
        self._visited: set[int] = set()
        names = [*parameters, *(f"input{index}" for index in range(len(parameters), len(args)))]
        self.named = {**dict(zip(names, args, strict=False)), **kwargs}
        for name, argument in [*zip(names, args, strict=False), *kwargs.items()]:
            self._add(argument, name, False)
        self.names = _distinct(self._paths)
        self.integers = [
            place
            for place, leaf in enumerate(self.leaves)
            if not isinstance(leaf, torch.Tensor | np.ndarray)
        ]
        self.tensors = sorted(set(range(len(self.leaves))) - set(self.integers))

    def _add(self, value: Any, path: str, is_enclosed: bool) -> None:
        if is_leaf(value):
            if is_enclosed:
                self.enclosed.add(len(self.leaves))
            self.leaves.append(value)
            self._paths.append(path)
            return
        if type(value) in (bool, float, str, type(None)) or id(value) in self._visited:
            return
        token = _parts(value)[0]
        if isinstance(token, Identity):
            self.identities.append(value)
        elif not isinstance(value, IMMUTABLE):
            self.objects.append(value)
            if type(value) not in (tuple, list, dict):
                self._visited.add(id(value))
                self.identities.append(type(value))
            for label, part in labelled_parts(value).items():
                self._add(part, f"{path}.{label}", is_enclosed or not isinstance(value, tuple))

    @property
    def gives_arrays(self) -> bool:
        """Results are of the kind of the first tensor."""
        return bool(self.tensors) and isinstance(self.leaves[self.tensors[0]], np.ndarray)

    def family(self) -> object:
        """Equal for calls that differ at most in sizes, strides and values that are no tensors."""
        forms = [(self.leaves[place].dtype, self.leaves[place].ndim) for place in self.tensors]
        return *self.names, *self.tensors, *forms

    def measures(self) -> dict[Measure, Any]:
        """The value of each size and each int."""
        strided = [
            place for place in self.tensors if not getattr(self.leaves[place], "is_nested", 0)
        ]
        return {
            **{
                (place, dim): size
                for place in strided
                for dim, size in enumerate(self.leaves[place].shape)
            },
            **{(place, 0): self.leaves[place] for place in self.integers},
        }

    def with_leaves(
        self, leaves: list[Any], *, copies: bool
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments and the keyword arguments, with other leaves."""
        remaining = iter(leaves)
        args, kwargs = map_leaves(
            (self.args, self.kwargs), lambda _: next(remaining), copies=copies
        )
        return args, kwargs

    def outline(self, *, keeps_data: bool) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Arguments like these, which keep none of their memory alive."""

        def outlined(leaf: Any) -> Any:
            if not isinstance(leaf, torch.Tensor) or leaf.layout != torch.strided or leaf.is_nested:
                return leaf
            if keeps_data:
                return leaf.detach().clone()
            return torch.empty(leaf.shape, dtype=leaf.dtype, device="meta")

        return self.with_leaves([outlined(as_tensor(leaf)) for leaf in self.leaves], copies=True)

    def facts(self) -> dict[str, str]:
        """What a capture may depend on, as text."""
        facts = {"the default dtype": str(torch.get_default_dtype())}
        for name, value in self.named.items():
            if isinstance(value, IMMUTABLE):
                facts[name] = repr(value)
        for name, leaf in zip(self.names, map(as_tensor, self.leaves), strict=True):
            if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided:
                facts[name] = f"{leaf.dtype}{list(leaf.shape)}"
                facts[f"{name}.stride()"] = str(leaf.stride())
        return facts
