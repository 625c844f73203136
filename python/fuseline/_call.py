"""The arguments and the result of a call of Python code, taken apart into their leaves."""

import contextlib
import enum
import inspect
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
import torch.utils._pytree as pytree

from fuseline._core import Unsupported
from fuseline._numbers import SYMBOLIC

IMMUTABLE = (
    *(type(None), bool, int, float, complex, str, bytes, range, slice, type(...), enum.Enum),
    *(np.generic, torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size),
)
TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep

# A leaf's place, and one of its dimensions if it is a tensor or 0 if it is an int.
Measure = tuple[int, int]


def as_tensor(value: Any) -> Any:
    """A tensor or an array as a tensor object of its own, with the strides that a plan sees.

    Export would take an object that is passed twice for one input.
    """
    if isinstance(value, torch.Tensor):
        return value.detach().resolve_neg()
    if not isinstance(value, np.ndarray):
        return value
    has_plain_strides = all(step >= 0 and step % value.itemsize == 0 for step in value.strides)
    if not (value.flags.aligned and value.dtype.isnative and has_plain_strides):
        value = value.astype(value.dtype.newbyteorder("="), order="C")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # It may be read-only, and is not written.
        return torch.from_numpy(value)


class _Integer(torch.SymInt):
    """Passes `isinstance(value, int)` outside PyTorch, so code takes the branch of a real call."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        is_torch = sys._getframe(1).f_code.co_filename.startswith(
            (TORCH_FOLDER, os.path.dirname(__file__) + os.sep)
        )
        return torch.SymInt if is_torch else int


def posing_as_int(value: Any) -> Any:
    return _Integer(value.node) if isinstance(value, torch.SymInt) else value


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


class Call:
    """The leaves of a call's arguments, each named for the parameter that it is passed for."""

    def __init__(
        self, parameters: list[str], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self.args, self.kwargs = args, kwargs
        self.leaves, self._spec = pytree.tree_flatten((args, kwargs))
        names = [*parameters, *(f"input{index}" for index in range(len(parameters), len(args)))]
        self.names = _distinct(
            ".".join([name, *re.findall(r"\w+", pytree.keystr(path))])
            for name, argument in [*zip(names, args, strict=False), *kwargs.items()]
            for path, _ in pytree.tree_leaves_with_path(argument)
        )
        self.tensors = [
            place
            for place, leaf in enumerate(self.leaves)
            if isinstance(leaf, torch.Tensor | np.ndarray)
        ]
        self.integers = [
            place
            for place, leaf in enumerate(self.leaves)
            if type(leaf) is torch.SymInt or (type(leaf) is int and -(2**63) <= leaf < 2**63)
        ]

    def measures(self) -> dict[Measure, Any]:
        """The value of each size and each int."""
        return {
            **{(place, 0): self.leaves[place] for place in self.integers},
            **{
                (place, dim): size
                for place in self.tensors
                for dim, size in enumerate(self.leaves[place].shape)
            },
        }

    def with_values(self, values: dict[int, Any], *, keep_identity: bool = False) -> Any:
        """The arguments and the keyword arguments, with other values at some places.

        With `keep_identity`, a tensor that is passed twice stays one object.
        """
        leaves = [values.get(place, leaf) for place, leaf in enumerate(self.leaves)]
        first: dict[int, int] = {}
        for place in self.tensors if keep_identity else []:
            leaves[place] = leaves[first.setdefault(id(self.leaves[place]), place)]
        return pytree.tree_unflatten(leaves, self._spec)

    def on_device(self, device: str) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments and the keyword arguments, with empty tensors of the same layouts."""
        tensors = {place: as_tensor(self.leaves[place]) for place in self.tensors}
        empty = {
            place: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)
            for place, x in tensors.items()
        }
        args, kwargs = self.with_values(empty, keep_identity=True)
        return args, kwargs

    def facts(self) -> dict[str, str]:
        """What a capture may bake in, as text."""
        facts = {"the default dtype": str(torch.get_default_dtype())}
        first: dict[int, str] = {}
        for name, leaf in zip(self.names, self.leaves, strict=True):
            if isinstance(leaf, torch.Tensor | np.ndarray):
                tensor = as_tensor(leaf)
                facts[name] = f"{tensor.dtype}{list(tensor.shape)}"
                facts[f"{name}.stride()"] = str(tensor.stride())
                facts[f"the first argument that is {name}"] = first.setdefault(id(leaf), name)
            else:
                facts[name] = repr(leaf)
        return facts


class Template:
    """A result, with holes where it has what the graph computes."""

    def __init__(self, leaves: list[Any], spec: pytree.TreeSpec, holes: list[int]) -> None:
        self._leaves, self._spec, self._holes = leaves, spec, holes

    @staticmethod
    def of(result: object) -> tuple["Template", list[Any]]:
        """Also returns what belongs in the holes."""
        leaves, spec = pytree.tree_flatten(result)
        holes, computed = [], []
        for index, leaf in enumerate(leaves):
            parts = (leaf.start, leaf.stop, leaf.step) if isinstance(leaf, slice) else (leaf,)
            if isinstance(leaf, (torch.Tensor, *SYMBOLIC)):
                holes.append(index)
                computed.append(torch.SymInt(leaf.node) if type(leaf) is _Integer else leaf)
                leaves[index] = None
            elif not all(isinstance(part, IMMUTABLE) for part in parts):
                raise Unsupported(f"a result of type {type(leaf).__name__} is not supported")
        return Template(leaves, spec, holes), computed

    def __call__(self, values: tuple[Any, ...]) -> Any:
        leaves = list(self._leaves)
        for index, value in zip(self._holes, values, strict=True):
            leaves[index] = value
        return pytree.tree_unflatten(leaves, self._spec)

    def in_holes(self, result: object) -> list[Any]:
        """What a result of the same structure has where this has its holes."""
        leaves = pytree.tree_leaves(result)
        return [leaves[index] for index in self._holes]

    def is_plain(self) -> bool:
        """Whether it is one hole, or a tuple of several, as a graph returns them."""
        count = len(self._holes)
        return self._spec == pytree.tree_structure(0 if count == 1 else (0,) * count) and count > 0
