"""Captures Python code with `torch.export`, as a function of tensors and symbolic ints."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.utils._pytree as pytree
from torch import fx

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
from fuseline._core import Graph, InvalidProgram, Unsupported, Value, Weight
from fuseline._dynamic_shapes import Declaration, Sizes, export_specification, relate
from fuseline._flatten import flatten, written_inputs
from fuseline._importer import Importer, is_plain, makes_tensors, open_type_text, type_text
from fuseline._numbers import symbolic_functions
from fuseline._overflow import Arithmetic, check_when_read
from fuseline._ownership import ask_after_collections, frame_evaluator, owned_by
from fuseline._questions import Questions
from fuseline._recurrences import recurrences_by_their_sizes
from fuseline._spelling import Spelling
from fuseline._weight_copies import PLAIN_CLASSES, Bound, WeightCopies


class _Flat(torch.nn.Module):
    def __init__(self, root: torch.nn.Module | None, body: Callable[..., Any]) -> None:
        super().__init__()
        self.root = root
        self.body = body

    def forward(self, *inputs: Any) -> Any:
        return self.body(*inputs)


@contextlib.contextmanager
def _keeping_weights(root: torch.nn.Module) -> Iterator[None]:
    """Undoes the writes to the module's tensors, which are the user's or the program's state."""
    leaves = pytree.tree_leaves([vars(module) for module in root.modules()])
    before = [(x, x.clone()) for x in leaves if type(x) in PLAIN_CLASSES and is_plain(x)]
    try:
        yield
    finally:
        for tensor, old in before:
            if tensor.shape == old.shape and not tensor.equal(old):
                tensor.data.copy_(old)


def _contents(value: object) -> object:
    leaves, spec = pytree.tree_flatten(value)
    return spec, [(id(leaf), memory_of(leaf)) for leaf in leaves]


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
        weights: Bound,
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
        self.bakes_offsets = False  # Whether the code has asked for a tensor's storage offset.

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
            if self.bakes_offsets:
                self._assume_offsets(importer)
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

    def _assume_offsets(self, importer: Importer) -> None:
        for node, name in zip(self.inputs, self.names, strict=True):
            example = node.meta["val"]
            offset = example.storage_offset() if isinstance(example, torch.Tensor) else None
            if isinstance(offset, int):
                importer.assume_offset(importer.values[node], name, offset)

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


class Source(WeightCopies):
    """A module or function, with the copy of its weights that all its captures share."""

    _fewest_holders, _is_dropped = sys.maxsize, False

    def __init__(self, source: object, dynamic_shapes: object, threads: int | None) -> None:
        exported = source if isinstance(source, torch.export.ExportedProgram) else None
        if exported is not None:
            source = exported.module()
        if not callable(source):
            raise InvalidProgram(f"cannot compile a value of type {type(source).__name__}")
        owner = getattr(source, "__self__", source)
        self.function: Callable[..., Any] = source
        self._parameters = parameter_names(self._forward)
        self._dynamic_shapes = dynamic_shapes
        self._declaration = None
        if dynamic_shapes is None:
            self._declaration = Declaration.of_graph(exported or source, self.call)
        # An exported program is one graph for all sizes, where Python code may branch on 0 or 1.
        self.is_exported = exported is not None
        self.module = owner if isinstance(owner, torch.nn.Module) else None
        super().__init__(threads)
        if self.module is not None:
            self.copy_weights(self.module)
            ask_after_collections(self)

    @property
    def _forward(self) -> Callable[..., Any]:
        function = self.function
        return function.forward if isinstance(function, torch.nn.Module) else function

    def free_dropped_weights(self, after_full_collection: bool = False) -> None:
        """Costs next to nothing, unless the module has fewer holders than ever, or garbage may have
        held a part of a dropped one."""
        holders = sys.getrefcount(self.module)
        is_due = holders < self._fewest_holders or (self._is_dropped and after_full_collection)
        if is_due and self._originals and frame_evaluator() is None:
            self._fewest_holders = holders
            owned = owned_by(self)
            self._is_dropped = any(value is self.module for value in owned)
            self.move_to_copies(owned)

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        return Call(self._parameters, args, kwargs)

    def declaration(self, call: Call) -> Declaration:
        """`dynamic_shapes` has the structure of the first call, and names in the later ones."""
        if self._declaration is None:
            self._declaration = Declaration.of_shapes(self._dynamic_shapes, self._forward, call)
            self._dynamic_shapes = None
        return self._declaration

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

    @staticmethod
    def check_subclass(tensor: torch.Tensor) -> None:
        """A capture sees a plain tensor, so a class that changes operators would be ignored."""
        handler = inspect.getattr_static(tensor, "__torch_function__")
        if all(handler is not vars(plain)["__torch_function__"] for plain in PLAIN_CLASSES):
            raise Unsupported(
                f"{type(tensor).__name__} has a __torch_function__ of its own; pass "
                "x.as_subclass(torch.Tensor), or use torch.compile"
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
        questions, spelling = Questions(), Spelling()

        def body(*given: Any) -> tuple[Any, ...]:
            values = relate(dict(zip(places, given, strict=True)), sizes)
            values = {place: posing_as_int(value) for place, value in values.items()}
            arguments = call.with_values(values, keep_identity=not is_final)
            before = _contents(arguments)
            assignments = Assignments(self.module)
            listening = questions.listening() if is_final else contextlib.nullcontext()
            with assignments.watching(), symbolic_functions(), spelling, listening:
                result = self.function(*arguments[0], **arguments[1])
            if _contents(arguments) != before:
                raise Unsupported("the call changes a list, a dict or a `.data` that it is given")
            template, computed = Template.of(result)
            results.append(template)
            return assignments.write_back(computed)

        specification = export_specification(dict(zip(places, examples, strict=True)), sizes)
        with self.weights_in_memory():
            exported = _export(_Flat(self.module, body), examples, specification, is_trial)
        limits = Arithmetic(exported.graph_module, with_guards=True).limits()
        if limits is None:
            raise Unsupported("the arithmetic on its symbolic ints would overflow")
        with torch.no_grad():
            graph = flatten(exported.graph_module)
        check_when_read(graph, limits)
        capture = Capture(graph, call, places, self.bind_weights(exported, graph), results[-1])
        capture.questions = questions
        capture.bakes_offsets = spelling.has_read_offset
        if specification:
            capture.assumptions = Assumptions(
                [node.meta["val"] for node in capture.inputs],
                capture.names,
                {(places.index(place), dim): size for (place, dim), size in sizes.items()},
                limits,
                from_two=not (is_final or self.is_exported),
                with_strides=not is_final,
            )
        self.check_state(capture.weights, capture.written)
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
            with _keeping_weights(module):
                module(*pytree.tree_map_only(torch.Tensor, torch.clone, inputs))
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
