"""Captures Python code with `torch.export`, as a function of tensors alone."""

import contextlib
import enum
import inspect
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.utils._pytree as pytree

from fuseline._core import Graph, InvalidProgram, Unsupported, Weight
from fuseline._importer import import_program

# Makes a call's result from the graph's outputs; None if they are the result as they stand.
Rebuild = Callable[[tuple[Any, ...]], Any] | None

_COMPUTED = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)
_IMMUTABLE = (
    *(type(None), bool, int, float, complex, str, bytes, range, slice, type(...), enum.Enum),
    *(np.generic, torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size),
)


class _Template:
    """A nested value, with holes where it had leaves of the `variable` types."""

    def __init__(self, value: object, variable: tuple[type, ...]) -> None:
        leaves, self.spec = pytree.tree_flatten(value)
        self.holes = [index for index, leaf in enumerate(leaves) if isinstance(leaf, variable)]
        self.leaves = [None if isinstance(leaf, variable) else leaf for leaf in leaves]

    def __call__(self, values: tuple[Any, ...]) -> Any:
        leaves = list(self.leaves)
        for index, value in zip(self.holes, values, strict=True):
            leaves[index] = value
        return pytree.tree_unflatten(leaves, self.spec)

    def is_plain(self) -> bool:
        """Whether it is one hole, or a tuple of several, as a graph returns them."""
        count = len(self.holes)
        return self.spec == pytree.tree_structure(0 if count == 1 else (0,) * count) and count > 0


class _Flat(torch.nn.Module):
    def __init__(self, root: torch.nn.Module | None, body: Callable[..., Any]) -> None:
        super().__init__()
        self.root = root
        self.body = body

    def forward(self, *tensors: torch.Tensor) -> Any:
        return self.body(*tensors)


def _example(value: torch.Tensor | np.ndarray) -> torch.Tensor:
    """A tensor object of its own: export would take one that is passed twice for one input."""
    if isinstance(value, torch.Tensor):
        return value.detach()
    return torch.from_numpy(value.astype(value.dtype.newbyteorder("="), order="K"))


def _input_names(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> list[str]:
    """A name for each tensor, from the parameter that it is passed for."""
    names = [f"input{index}" for index in range(len(args))]
    with contextlib.suppress(TypeError, ValueError):
        for index, parameter in enumerate(inspect.signature(function).parameters.values()):
            if index < len(args) and parameter.kind <= parameter.POSITIONAL_OR_KEYWORD:
                names[index] = parameter.name
    return [
        ".".join([name, *re.findall(r"\w+", pytree.keystr(path))])
        for name, argument in [*zip(names, args, strict=True), *kwargs.items()]
        for path, leaf in pytree.tree_leaves_with_path(argument)
        if isinstance(leaf, torch.Tensor | np.ndarray)
    ]


class Source:
    """A module or function, with the copy of its weights that all its captures share."""

    def __init__(self, source: object) -> None:
        if isinstance(source, torch.jit.ScriptModule | torch.jit.ScriptFunction):
            raise Unsupported(
                "TorchScript objects are not supported; compile the Python source, or the text "
                "of a function's graph with fuseline.parse(str(function.inlined_graph))"
            )
        if isinstance(source, torch.export.ExportedProgram):
            source = source.module()
        if not callable(source):
            raise InvalidProgram(f"cannot compile a value of type {type(source).__name__}")
        owner = getattr(source, "__self__", source)
        self._function: Callable[..., Any] = source
        self._module = owner if isinstance(owner, torch.nn.Module) else None
        self._copies: dict[int, tuple[torch.Tensor, Weight]] = {}
        self._weights: dict[str, Weight] = {}
        if self._module is not None:
            self._copy_weights(self._module)

    def _copy(self, tensor: torch.Tensor) -> Weight:
        if id(tensor) not in self._copies:
            self._copies[id(tensor)] = tensor, Weight(tensor)
        return self._copies[id(tensor)][1]

    def _copy_weights(self, root: torch.nn.Module) -> None:
        for path, module in root.named_modules(prefix="root", remove_duplicate=False):
            for name, value in {**vars(module), **module._parameters, **module._buffers}.items():
                # One that cannot be copied is an error only if it is used.
                with contextlib.suppress(Unsupported):
                    if isinstance(value, torch.Tensor):
                        self._weights[f"{path}.{name}"] = self._copy(value)

    def _weight(self, name: str, tensor: torch.Tensor) -> tuple[str, Weight]:
        return name.removeprefix("root."), self._weights.get(name) or self._copy(tensor)

    @staticmethod
    def take_apart(argument: object) -> tuple[object, list[Any]]:
        """What must be equal for a capture to serve another argument, and the values within it."""
        if isinstance(argument, np.generic):
            return argument.dtype, [argument.item()]
        if isinstance(argument, _IMMUTABLE) or inspect.isbuiltin(argument):
            return repr(argument), []
        leaves, spec = pytree.tree_flatten(argument)
        if spec.is_leaf():
            raise Unsupported(
                f"an argument of type {type(argument).__name__} could change unnoticed between "
                "calls; pass tensors, numbers, strings and containers of them"
            )
        return spec, leaves

    def capture(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Graph, Rebuild]:
        if torch.is_autocast_enabled("cpu"):
            raise Unsupported("autocast is not supported; convert the module and its inputs")
        tensor_types = (torch.Tensor, np.ndarray)
        arguments = _Template((args, kwargs), tensor_types)
        leaves = pytree.tree_leaves((args, kwargs))
        tensors = tuple(_example(leaves[index]) for index in arguments.holes)
        results: list[_Template] = []

        def body(*given: torch.Tensor) -> tuple[Any, ...]:
            positional, keywords = arguments(given)
            result = self._function(*positional, **keywords)
            results.append(_Template(result, _COMPUTED))
            return tuple(leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, _COMPUTED))

        exported = _export(_Flat(self._module, body), tensors)
        template = results[-1]
        for leaf in template.leaves:
            if not isinstance(leaf, _IMMUTABLE):
                raise Unsupported(f"a result of type {type(leaf).__name__} is not supported")

        function = (
            self._function.forward
            if isinstance(self._function, torch.nn.Module)
            else self._function
        )
        graph = import_program(exported, _input_names(function, args, kwargs), self._weight)
        return graph, None if template.is_plain() else template


def _export(module: _Flat, tensors: tuple[torch.Tensor, ...]) -> torch.export.ExportedProgram:
    with torch.no_grad():
        try:
            return torch.export.export(module, tensors, strict=False)
        except Exception as failure:
            cause = failure
        # Running it for real tells a wrong program from one that export cannot follow.
        try:
            module(*(tensor.clone() for tensor in tensors))
        except Exception as failure:
            shapes = ", ".join(f"{tensor.dtype}{list(tensor.shape)}" for tensor in tensors)
            raise InvalidProgram(
                f"PyTorch rejects this call with ({shapes}): {failure}"
            ) from failure
    reason = str(cause).strip().partition("\n")[0]
    raise Unsupported(
        f"torch.export cannot follow this code ({type(cause).__name__}: {reason}); torch.compile "
        "can, by breaking the graph there"
    ) from cause
