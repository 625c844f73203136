"""Captures Python code with `torch.export`, as a function of tensors and symbolic ints."""

import contextlib
import inspect
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.utils._pytree as pytree
from torch import fx
from torch.export.graph_signature import InputKind

from fuseline._assignments import Assignments, memory_of
from fuseline._assumptions import Assumptions
from fuseline._call import (
    IMMUTABLE,
    Call,
    Measure,
    Template,
    as_tensor,
    parameter_names,
    posing_as_int,
)
from fuseline._collector import without_collection
from fuseline._core import Graph, InvalidProgram, Lease, Unsupported, Value, Weight, lend
from fuseline._dynamic_shapes import Declaration, Sizes, export_specification, relate
from fuseline._flatten import flatten, written_inputs
from fuseline._importer import Importer, is_plain, makes_tensors, open_type_text, type_text
from fuseline._module_copy import copy_module
from fuseline._numbers import symbolic_functions
from fuseline._overflow import Arithmetic, check_when_read
from fuseline._questions import Questions
from fuseline._recurrences import recurrences_by_their_sizes
from fuseline._spelling import Spelling

# The copy of a weight: Fuseline's own, or PyTorch's where only PyTorch can use it.
_Copy = Weight | torch.Tensor

_LITERAL = torch.ops.aten.lift_fresh_copy.default


class _Flat(torch.nn.Module):
    def __init__(self, root: torch.nn.Module | None, body: Callable[..., Any]) -> None:
        super().__init__()
        self.root = root
        self.body = body

    def forward(self, *inputs: Any) -> Any:
        return self.body(*inputs)


def _address_of(tensor: torch.Tensor) -> int:
    return (
        tensor.untyped_storage().data_ptr() if is_plain(tensor) and tensor.numel() else id(tensor)
    )


def _cloned(tensor: torch.Tensor) -> torch.Tensor:
    is_parameter = isinstance(tensor, torch.nn.Parameter)
    return torch.nn.Parameter(tensor.clone(), False) if is_parameter else tensor.clone()


def _contents(value: object) -> object:
    leaves, spec = pytree.tree_flatten(value)
    return spec, [(id(leaf), memory_of(leaf)) for leaf in leaves]


def key_of(tensor: torch.Tensor) -> object:
    """Export hands over a new object for the same weight each time, so its memory is the key."""
    if not is_plain(tensor):
        return id(tensor)
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def operator_names(calls: Iterable[fx.Node]) -> set[str]:
    """The operators on tensors among `calls`, and those in their blocks that are not native."""
    names = set()
    for node in calls:
        for block in node.meta.get("blocks", []):
            names |= operator_names(x for x in block.nodes if not x.meta.get("native", True))
        if isinstance(node.target, torch._ops.OpOverload) and makes_tensors(node):
            names.add(node.target._schema.name)
    return names


class Branch(NamedTuple):
    """What the code does where a size has a value. Without a capture, that size is refused."""

    size: Measure
    value: int
    capture: "Capture | None"


class Capture:
    """A call of Python code as a flat FX graph, with what is needed to make the same call again."""

    def __init__(
        self,
        graph: fx.Graph,
        call: Call,
        places: list[int],
        weights: dict[fx.Node, tuple[str, _Copy]],
        result: Template,
    ) -> None:
        """`places` says which of the call's leaves are the inputs."""
        self.calls = [node for node in graph.nodes if node.op == "call_function"]
        self.inputs = [
            node for node in graph.find_nodes(op="placeholder") if node.meta["is_argument"]
        ]
        self.output = graph.output_node()
        self.outputs = tuple(pytree.tree_leaves(self.output.args))
        self.written = written_inputs(graph)
        self.names = [call.names[place] for place in places]
        self.places, self.weights, self.result = places, weights, result
        self.assumptions: Assumptions | None = None  # Only if there are symbolic sizes.
        self.questions = Questions()
        self.branches: list[Branch] = []

        foreign = [node for node in self.calls if not node.meta["native"]]
        self.is_native = not foreign
        self.fallbacks = operator_names(foreign)

    def graph(self) -> Graph:
        importer = Importer()
        for index, (node, name) in enumerate(zip(self.inputs, self.names, strict=True)):
            sizes = self.assumptions.sizes[index] if self.assumptions else None
            importer.add_input(node, name, type_text(node.meta["val"], sizes))
        if self.assumptions:
            self.assumptions.declare(importer)
        self._add_weights(importer)
        inputs = dict(zip(self.places, importer.graph.inputs, strict=True))
        return importer.finish([], self._add_calls(importer, inputs, self, self.branches))

    def _add_weights(self, importer: Importer) -> None:
        for node, (name, weight) in self.weights.items():
            importer.add_weight(
                node, name, weight if isinstance(weight, Weight) else Weight(weight)
            )
        for branch in self.branches:
            if branch.capture:
                branch.capture._add_weights(importer)

    def _add_calls(
        self, importer: Importer, inputs: dict[int, Value], whole: "Capture", branches: list[Branch]
    ) -> list[Value]:
        """Returns the outputs of `whole`, which is this capture or has it among its branches."""
        if not branches:
            importer.values.update(zip(self.inputs, map(inputs.get, self.places), strict=True))
            importer.add_calls(self.calls)
            return importer.values_of(whole.result.in_holes(self.result(self.outputs)))

        ((place, dim), value, variant), *others = branches
        if variant is None:
            name = f"{self.names[self.places.index(place)]}.size({dim})"
            differs = importer.compare_size("aten::ne", inputs[place], dim, value)
            importer.assume(differs, f"{name} != {value}")
            return self._add_calls(importer, inputs, whole, others)

        def special() -> list[Value]:
            if variant.assumptions:
                variant.assumptions.check(importer, [inputs[place] for place in variant.places])
            return variant._add_calls(importer, inputs, whole, variant.branches)

        return importer.choose(
            importer.compare_size("aten::eq", inputs[place], dim, value),
            special,
            lambda: self._add_calls(importer, inputs, whole, others),
            types=[open_type_text(output) for output in whole.outputs],
        )

    def inputs_of(self, leaves: list[Any]) -> list[Any]:
        return [as_tensor(leaves[place]) for place in self.places]

    def call(self, run: Callable[..., tuple[Any, ...]], args: object, kwargs: object) -> Any:
        """Calls `run` on the inputs among the arguments, and rebuilds the result."""
        leaves = pytree.tree_leaves((args, kwargs))
        given = [leaves[place] for place in self.places]
        outputs = run(*[torch.as_tensor(x) if isinstance(x, np.ndarray) else x for x in given])
        if isinstance(next((x for x in given if not isinstance(x, int)), None), np.ndarray):
            outputs = pytree.tree_map_only(torch.Tensor, torch.Tensor.numpy, outputs)
        return self.result(outputs)


class Source:
    """A module or function, with the copy of its weights that all its captures share."""

    def __init__(self, source: object, dynamic_shapes: object, threads: int | None) -> None:
        exported = source if isinstance(source, torch.export.ExportedProgram) else None
        if exported is not None:
            source = exported.module()
        if not callable(source):
            raise InvalidProgram(f"cannot compile a value of type {type(source).__name__}")
        owner = getattr(source, "__self__", source)
        self.function: Callable[..., Any] = source
        self._parameters = parameter_names(self._forward)
        self._dynamic_shapes, self._threads = dynamic_shapes, threads
        self._declaration = None
        if dynamic_shapes is None:
            self._declaration = Declaration.of_graph(exported or source, self.call)
        # An exported program is one graph for all sizes, where Python code may branch on 0 or 1.
        self.is_exported = exported is not None
        self.module = owner if isinstance(owner, torch.nn.Module) else None
        self.copies: dict[object, tuple[torch.Tensor, _Copy]] = {}
        self._weights: dict[str, _Copy] = {}
        self._is_state: dict[int, bool] = {}
        # By the keys of the user's tensors: a weak reference to each, and what stands for it.
        self._originals: dict[object, tuple[Callable[[], Any], torch.Tensor]] = {}
        self._memories: dict[int, int] = {}  # Where each copy came from, by its id.
        if self.module is not None:
            self._copy_module(self.module)

    @property
    def _forward(self) -> Callable[..., Any]:
        function = self.function
        return function.forward if isinstance(function, torch.nn.Module) else function

    def _bound_to(self, root: torch.nn.Module | None) -> Callable[..., Any]:
        """The module or its method, for a copy of the module."""
        function: Any = self.function
        if root is None or root is self.module:
            return self.function
        return root if function is self.module else types.MethodType(function.__func__, root)

    def __getstate__(self) -> dict[str, Any]:
        """Addresses and ids mean nothing in another process."""
        copies = [(*pair, self._is_state.get(id(pair[1]))) for pair in self.copies.values()]
        memories = [self._memories.get(id(copy)) for _, copy in self.copies.values()]
        state = {"copies": copies, "_is_state": None, "_originals": {}, "_memories": memories}
        return {**vars(self), **state}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        copies = state["copies"]
        self.copies = {key_of(tensor): (tensor, copy) for tensor, copy, _ in copies}
        self._is_state = {id(copy): known for _, copy, known in copies if known is not None}
        memories = zip(copies, state.get("_memories", []), strict=False)
        self._memories = {id(copy): number for (_, copy, _), number in memories if number}
        self._originals = {}

    def unnamed_state(self) -> set[object]:
        """The keys of the tensors that calls write, and that are no attribute of the module."""
        named = {id(copy) for copy in self._weights.values()}
        return {
            key
            for key, (_, copy) in self.copies.items()
            if self._is_state.get(id(copy)) and id(copy) not in named and isinstance(copy, Weight)
        }

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        return Call(self._parameters, args, kwargs)

    def declaration(self, call: Call) -> Declaration:
        """`dynamic_shapes` has the structure of the first call, and names in the later ones."""
        if self._declaration is None:
            self._declaration = Declaration.of_shapes(self._dynamic_shapes, self._forward, call)
            self._dynamic_shapes = None
        return self._declaration

    def stand_in_for(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """The tensor in the copy of the module, if code has reached the one in the user's."""
        reference, stand_in = self._originals.get(key_of(tensor), (lambda: None, None))
        original = reference()
        return stand_in if original is not None and key_of(original) == key_of(tensor) else None

    def _copy(self, tensor: torch.Tensor) -> _Copy:
        if (stand_in := self.stand_in_for(tensor)) is not None:
            tensor = stand_in
        plain, key = is_plain(tensor), key_of(tensor)
        if key not in self.copies:
            self.copies[key] = (
                tensor.detach() if plain else tensor,
                Weight(tensor, self._threads) if plain else tensor.detach().clone(),
            )
        return self.copies[key][1]

    def _make_stand_in(self, tensor: torch.Tensor) -> torch.Tensor:
        """A tensor like the user's, on the memory of the program's copy."""
        if not is_plain(tensor) or tensor.is_neg() or tensor.numel() == 0:
            return tensor
        if (known := self.stand_in_for(tensor)) is None:
            weight = Weight(tensor, self._threads)
            known = lend(weight)
            self.copies[key_of(known)] = known, weight
            self._originals[key_of(tensor)] = weakref.ref(tensor), known
            self._memories[id(weight)] = _address_of(tensor)
        stand_in = known.detach()
        if isinstance(tensor, torch.nn.Parameter):
            stand_in = torch.nn.Parameter(stand_in, tensor.requires_grad)
        vars(stand_in).update(vars(tensor))
        return stand_in

    def _copy_module(self, original: torch.nn.Module) -> None:
        root = copy_module(original, self._make_stand_in)
        self.function, self.module = self._bound_to(root), root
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
            if name in self._weights:
                copy = self._weights[name]
            elif is_plain(stored[name]) and all(user.target is _LITERAL for user in node.users):
                copy = Weight(stored[name])  # Each capture makes its own, and takes it along.
            else:
                copy = self._copy(stored[name])
            weights[node] = name.removeprefix("root."), copy
        return weights

    def _check_state(self, capture: Capture) -> None:
        """A plan that only reads a weight may fold it, and would not see another plan's write."""
        written = {id(capture.weights[node][1]) for node in capture.written & set(capture.weights)}
        memory = {
            id(copy): self._memories.get(id(copy)) or _address_of(tensor)
            for tensor, copy in self.copies.values()
        }
        for name, copy in capture.weights.values():
            if id(copy) not in memory:
                continue
            if any(memory[other] == memory[id(copy)] for other in written - {id(copy)}):
                raise Unsupported(f"{name} shares its memory with another weight that is written")
            if self._is_state.setdefault(id(copy), id(copy) in written) != (id(copy) in written):
                raise Unsupported(f"{name} is written by some calls, and only read by others")

    @contextlib.contextmanager
    def _weights_in_memory(self) -> Iterator[None]:
        """Python code may read the stand-ins, whose elements are evicted once they are packed."""
        leases = [Lease(copy) for _, copy in self.copies.values() if isinstance(copy, Weight)]
        try:
            yield
        finally:
            leases.clear()

    @staticmethod
    def take_apart(argument: object) -> tuple[object, list[Any]]:
        """What must be equal for a capture to serve another argument, and the values within it."""
        leaves, spec = pytree.tree_flatten(argument)
        if not spec.is_leaf():
            return spec, leaves
        if isinstance(argument, np.generic):
            return (argument.dtype, argument.tobytes()), []
        if isinstance(argument, IMMUTABLE) or inspect.isbuiltin(argument):
            return repr(argument), []
        raise Unsupported(
            f"an argument of type {type(argument).__name__} could change unnoticed between "
            "calls; pass tensors, numbers, strings and containers of them"
        )

    def capture(
        self, call: Call, sizes: Sizes, *, is_final: bool, is_trial: bool = False
    ) -> Capture:
        """Leaves `sizes` symbolic, as far as the code lets it.

        A capture that `is_final` must serve every call. Otherwise it may assume more, since a call
        can be captured again: the strides, sizes above 1, and which tensors are one object.
        A call that `is_trial` is not the user's, and is never run.
        """
        if torch.is_autocast_enabled("cpu"):
            raise Unsupported("autocast is not supported; convert the module and its inputs")
        places = sorted({*call.tensors, *(place for place, _ in sizes)})
        examples = tuple(as_tensor(call.leaves[place]) for place in places)
        results: list[Template] = []
        questions = Questions()

        def body(*given: Any, root: torch.nn.Module | None = self.module) -> tuple[Any, ...]:
            values = relate(dict(zip(places, given, strict=True)), sizes)
            values = {place: posing_as_int(value) for place, value in values.items()}
            arguments = call.with_values(values, keep_identity=not is_final)
            before = _contents(arguments)
            assignments = Assignments(root)
            listening = questions.listening() if is_final else contextlib.nullcontext()
            with assignments.watching(), symbolic_functions(), Spelling(), listening:
                result = self._bound_to(root)(*arguments[0], **arguments[1])
            if _contents(arguments) != before:
                raise Unsupported("the call changes a list, a dict or a `.data` that it is given")
            template, computed = Template.of(result)
            results.append(template)
            return assignments.write_back(computed)

        specification = export_specification(dict(zip(places, examples, strict=True)), sizes)
        with self._weights_in_memory():
            exported = _export(_Flat(self.module, body), examples, specification, is_trial)
        limits = Arithmetic(exported.graph_module, with_guards=True).limits()
        if limits is None:
            raise Unsupported("the arithmetic on its symbolic ints would overflow")
        with torch.no_grad():
            graph = flatten(exported.graph_module)
        check_when_read(graph, limits)
        capture = Capture(graph, call, places, self._bind_weights(exported, graph), results[-1])
        capture.questions = questions
        if specification:
            capture.assumptions = Assumptions(
                [node.meta["val"] for node in capture.inputs],
                capture.names,
                {(places.index(place), dim): size for (place, dim), size in sizes.items()},
                limits,
                from_two=not (is_final or self.is_exported),
                with_strides=not is_final,
            )
        self._check_state(capture)
        return capture


def _export(
    module: _Flat, inputs: tuple[Any, ...], specification: tuple[Any, ...] | None, is_trial: bool
) -> torch.export.ExportedProgram:
    with torch.no_grad(), without_collection():
        try:
            with recurrences_by_their_sizes():
                return torch.export.export(
                    module, inputs, dynamic_shapes=specification, strict=False
                )
        except Unsupported:
            raise
        except Exception as failure:
            cause = failure
        reason = f"{type(cause).__name__}: {next(iter(str(cause).strip().splitlines()), '')}"
        if specification or is_trial:
            raise Unsupported(
                f"torch.export cannot follow this code with symbolic sizes ({reason})"
            ) from cause
        # Running it for real tells a wrong program from one that export cannot follow.
        try:
            # The module's tensors are the program's state.
            copy = copy_module(module, _cloned)
            module.body(*pytree.tree_map_only(torch.Tensor, torch.clone, inputs), root=copy.root)
        except Unsupported:
            raise
        except Exception as failure:
            tensors = [value for value in inputs if isinstance(value, torch.Tensor)]
            shapes = ", ".join(f"{tensor.dtype}{list(tensor.shape)}" for tensor in tensors)
            raise InvalidProgram(
                f"PyTorch rejects this call with ({shapes}): {failure}"
            ) from failure
    raise Unsupported(
        f"torch.export cannot follow this code ({reason}); torch.compile can, by breaking the "
        "graph there"
    ) from cause
