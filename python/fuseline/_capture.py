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
from torch import fx
from torch.export.graph_signature import InputKind

from fuseline._assignments import Assignments, memory_of
from fuseline._core import Graph, InvalidProgram, Unsupported, Weight
from fuseline._flatten import flatten, written_inputs
from fuseline._importer import Importer, is_plain, type_text

# The copy of a weight: Fuseline's own, or PyTorch's where only PyTorch can use it.
_Copy = Weight | torch.Tensor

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


def _contents(value: object) -> object:
    leaves, spec = pytree.tree_flatten(value)
    return spec, [(id(leaf), memory_of(leaf)) for leaf in leaves]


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


class Capture:
    """A call of Python code as a flat FX graph, with what is needed to make the same call again."""

    def __init__(
        self,
        graph: fx.Graph,
        names: list[str],
        weights: dict[fx.Node, tuple[str, _Copy]],
        result: _Template,
    ) -> None:
        self.calls = [node for node in graph.nodes if node.op == "call_function"]
        self.inputs = [
            node for node in graph.find_nodes(op="placeholder") if node.meta["is_argument"]
        ]
        self.output = graph.output_node()
        self.written = written_inputs(graph)
        self.names, self.weights, self.result = names, weights, result

    def graph(self) -> Graph:
        importer = Importer()
        for node, name in zip(self.inputs, self.names, strict=True):
            importer.add_input(node, name, type_text(node.meta["val"]))
        for node, (name, weight) in self.weights.items():
            importer.add_weight(
                node, name, weight if isinstance(weight, Weight) else Weight(weight)
            )
        return importer.finish(self.calls, pytree.tree_leaves(self.output.args))

    def call(
        self, run: Callable[[list[torch.Tensor]], tuple[Any, ...]], args: object, kwargs: object
    ) -> Any:
        """Calls `run` on the tensors among the arguments, and rebuilds the result."""
        leaves = [
            leaf
            for leaf in pytree.tree_leaves((args, kwargs))
            if isinstance(leaf, torch.Tensor | np.ndarray)
        ]
        outputs = run([torch.as_tensor(leaf) for leaf in leaves])
        if leaves and isinstance(leaves[0], np.ndarray):
            outputs = pytree.tree_map_only(torch.Tensor, torch.Tensor.numpy, outputs)
        return self.result(outputs)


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
        self._copies: dict[object, tuple[torch.Tensor, _Copy]] = {}
        self._weights: dict[str, _Copy] = {}
        self._is_state: dict[int, bool] = {}
        if self._module is not None:
            self._copy_weights(self._module)

    def _copy(self, tensor: torch.Tensor) -> _Copy:
        # Export hands over a new object for the same weight each time, so its memory is the key.
        plain = is_plain(tensor)
        key = (
            (tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
            if plain
            else id(tensor)
        )
        if key not in self._copies:
            self._copies[key] = (
                tensor.detach() if plain else tensor,
                Weight(tensor) if plain else tensor.detach().clone(),
            )
        return self._copies[key][1]

    def _copy_weights(self, root: torch.nn.Module) -> None:
        for path, module in root.named_modules(prefix="root", remove_duplicate=False):
            for name, value in {**vars(module), **module._parameters, **module._buffers}.items():
                for leaf in pytree.tree_leaves(value):
                    if isinstance(leaf, torch.Tensor) and not torch.nn.parameter.is_lazy(leaf):
                        copy = self._copy(leaf)
                        if leaf is value:
                            self._weights[f"{path}.{name}"] = copy

    def _bind_weights(
        self, exported: torch.export.ExportedProgram, graph: fx.Graph
    ) -> dict[fx.Node, tuple[str, _Copy]]:
        stored: dict[Any, Any] = {**exported.state_dict, **exported.constants}
        weights = {}
        specs = exported.graph_signature.input_specs
        for node, spec in zip(graph.find_nodes(op="placeholder"), specs, strict=True):
            node.meta["is_argument"] = spec.kind == InputKind.USER_INPUT
            if node.meta["is_argument"] or not node.users:
                continue
            name = spec.target or ""
            if not isinstance(stored.get(name), torch.Tensor):
                raise Unsupported(
                    f"the program's {spec.kind.name.lower()} {node.name} is not supported"
                )
            copy = self._weights[name] if name in self._weights else self._copy(stored[name])
            weights[node] = name.removeprefix("root."), copy
        return weights

    def _check_state(self, capture: Capture) -> None:
        """A plan that only reads a weight may fold it, and would not see another plan's write."""
        written = {id(capture.weights[node][1]) for node in capture.written & set(capture.weights)}
        memory = {id(copy): memory_of(tensor) for tensor, copy in self._copies.values()}
        for name, copy in capture.weights.values():
            if any(memory[other] is memory[id(copy)] for other in written - {id(copy)}):
                raise Unsupported(f"{name} shares its memory with another weight that is written")
            if self._is_state.setdefault(id(copy), id(copy) in written) != (id(copy) in written):
                raise Unsupported(f"{name} is written by some calls, and only read by others")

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

    def capture(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], *, keep_identity: bool
    ) -> Capture:
        """With `keep_identity`, a tensor that is passed twice is one object to the code."""
        if torch.is_autocast_enabled("cpu"):
            raise Unsupported("autocast is not supported; convert the module and its inputs")
        tensor_types = (torch.Tensor, np.ndarray)
        arguments = _Template((args, kwargs), tensor_types)
        leaves = pytree.tree_leaves((args, kwargs))
        tensors = tuple(_example(leaves[index]) for index in arguments.holes)
        results: list[_Template] = []

        first: dict[int, int] = {}
        places = [
            first.setdefault(id(leaves[hole]) if keep_identity else place, place)
            for place, hole in enumerate(arguments.holes)
        ]

        def body(*given: torch.Tensor) -> tuple[Any, ...]:
            call = arguments(tuple(given[place] for place in places))
            before = _contents(call)
            assignments = Assignments(self._module)
            with assignments.watching():
                result = self._function(*call[0], **call[1])
            if _contents(call) != before:
                raise Unsupported("the call changes a list, a dict or a `.data` that it is given")
            results.append(_Template(result, _COMPUTED))
            return assignments.write_back(
                [leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, _COMPUTED)]
            )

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
        with torch.no_grad():
            graph = flatten(exported.graph_module)
        capture = Capture(
            graph,
            _input_names(function, args, kwargs),
            self._bind_weights(exported, graph),
            template,
        )
        self._check_state(capture)
        return capture


def _export(module: _Flat, tensors: tuple[torch.Tensor, ...]) -> torch.export.ExportedProgram:
    with torch.no_grad():
        try:
            return torch.export.export(module, tensors, strict=False)
        except Unsupported:
            raise
        except Exception as failure:
            cause = failure
        # Running it for real tells a wrong program from one that export cannot follow.
        try:
            module(*(tensor.clone() for tensor in tensors))
        except Unsupported:
            raise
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
