"""The sizes that are declared to vary: by `dynamic_shapes`, or by a graph that PyTorch traced."""

import dataclasses
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import sympy
import torch
import torch.utils._pytree as pytree
from torch import fx
from torch.export import Dim, ExportedProgram
from torch.export import dynamic_shapes as shapes

from fuseline._call import Call, Measure, as_tensor, identifier
from fuseline._core import Graph, InvalidProgram, Value, interpret

# Export takes an int to be at least 0, unless it is told otherwise.
_ANY_INTEGER = dataclasses.replace(Dim.AUTO, min=-sys.maxsize)


class Size(NamedTuple):
    """`factor * name + offset`, where `name` lies between `low` and `high`."""

    name: str
    factor: int = 1
    offset: int = 0
    low: int | None = None
    high: int | None = None
    is_fixed: bool = False  # Each value is captured for itself.
    must_vary: bool = False

    @property
    def is_derived(self) -> bool:
        return (self.factor, self.offset) != (1, 0)

    def at(self, value: Any) -> Any:
        """The size for this value of the name."""
        return self.factor * value + self.offset if self.is_derived else value

    def root(self, size: Any) -> Any:
        """The value of the name for this size, rounded down."""
        return (size - self.offset) // self.factor if self.is_derived else size

    def __str__(self) -> str:
        return f"{self.factor}*{self.name} + {self.offset}"


Sizes = dict[Measure, Size]


def size_name(leaf: str, dim: int) -> str:
    """A name for a size that was given none."""
    return f"{identifier(leaf)}_{dim}"


def bound(value: Any) -> int | None:
    """A bound of one of PyTorch's ranges, unless that stands for no bound."""
    is_finite = isinstance(value, int | sympy.Integer) and abs(int(value)) < sys.maxsize - 1
    return int(value) if is_finite else None


def add_range(graph: Graph, subject: str | Value, low: int | None, high: int | None) -> None:
    """Declares the range of a named size, or of an int among the inputs."""
    if isinstance(subject, str) and not low and high is None:
        return
    node = graph.insert("prim::SizeRange", [subject] if isinstance(subject, Value) else [], [])
    if isinstance(subject, str):
        node._add_size("size", subject)
    for name, value in ("min", low), ("max", high):
        if value is not None:
            node._add_attribute(name, value)


def _from_dim(dim: Any, name: str) -> Size:
    if isinstance(dim, int):
        return Size(name, low=dim, high=dim, is_fixed=True)
    if not isinstance(dim, Dim):
        return Size(
            name,
            low=dim.min,
            high=dim.max,
            is_fixed=dim.type.name == "STATIC",
            must_vary=dim.type.name == "DYNAMIC",
        )
    root, line = getattr(dim, "root", dim), getattr(dim, "fn", int)
    name = identifier(root.__name__)
    return Size(name, line(1) - line(0), line(0), bound(root.min), bound(root.max), must_vary=True)


def _from_symbolic(size: torch.SymInt, name: str, ranges: dict[Any, Any]) -> Size:
    expression, environment = size.node.expr, size.node.shape_env
    symbol, *others = expression.free_symbols
    factor, offset = expression.coeff(symbol), expression.xreplace({symbol: 0})
    if others or not factor.is_Integer or factor < 1 or expression != factor * symbol + offset:
        return Size(name)
    given = [
        environment.source_name_to_debug_name.get(source.name, "")
        for source in environment.var_to_sources.get(symbol, [])
    ]
    name = next((name for name in given if name.isidentifier() and name.isascii()), str(symbol))
    low = high = None
    if symbol in ranges:
        low, high = bound(ranges[symbol].lower), bound(ranges[symbol].upper)
    # Export notes a least size of 2 where none was declared, and itself lets 0 and 1 pass.
    if low == 2 and name not in given:
        low = None
    if expression != symbol and expression in ranges:
        low = max(0, -((int(offset) - (bound(ranges[expression].lower) or 0)) // int(factor)))
    return Size(name, int(factor), int(offset), low, high)


class Declaration:
    """What is declared of the sizes of each argument, by its name."""

    def __init__(self, sizes: dict[tuple[str, int], Size]) -> None:
        self._sizes = sizes

    @staticmethod
    def of_shapes(dynamic_shapes: Any, function: Callable[..., Any], call: Call) -> "Declaration":
        """Reads `dynamic_shapes` as export does, which finds each part by its place in `call`."""
        stand_ins = {place: as_tensor(call.leaves[place]) for place in call.tensors}
        stand_ins |= {place: shapes._IntWrapper(call.leaves[place]) for place in call.integers}
        places = {id(value): place for place, value in stand_ins.items()}
        sizes = {}

        def read(path: object, leaf: Any, shape: Any) -> None:
            if shape is None:
                return
            name = call.names[places[id(leaf)]]
            rank = leaf.dim() if isinstance(leaf, torch.Tensor) else 1
            dims = shape if isinstance(leaf, torch.Tensor) else [shape]
            for index, dim in dims.items() if isinstance(dims, dict) else enumerate(dims):
                if dim is not None:
                    wrapped = range(rank)[index]
                    sizes[name, wrapped] = _from_dim(dim, size_name(name, wrapped))

        try:
            if isinstance(dynamic_shapes, shapes.ShapesCollection | shapes.AdditionalInputs):
                dynamic_shapes = dynamic_shapes.dynamic_shapes(function, call.args, call.kwargs)
            arguments: Any = shapes._combine_args(function, *call.with_values(stand_ins))
            shapes._check_dynamic_shapes(arguments, dynamic_shapes)
            if isinstance(dynamic_shapes, tuple | list):
                arguments = type(dynamic_shapes)(arguments.values())
            if dynamic_shapes:
                shapes._tree_map_with_path(read, arguments, dynamic_shapes, tree_name="inputs")
        except Exception as failure:
            raise InvalidProgram(f"dynamic_shapes does not suit this call: {failure}") from failure
        return Declaration(sizes)

    @staticmethod
    def of_graph(source: object, as_call: Callable[..., Call]) -> "Declaration":
        """The symbolic sizes of an exported program's inputs, or of a graph from Dynamo."""
        ranges = {}
        if isinstance(source, ExportedProgram):
            nodes = source.graph.find_nodes(op="placeholder")
            values = [
                node.meta.get("val")
                for node, spec in zip(nodes, source.graph_signature.input_specs, strict=True)
                if spec.kind.name == "USER_INPUT"
            ]
            call = as_call(*pytree.tree_unflatten(values, source.call_spec.in_spec))
            ranges = source.range_constraints
        elif isinstance(source, fx.GraphModule):
            nodes = source.graph.find_nodes(op="placeholder")
            call = as_call(tuple(node.meta.get("example_value") for node in nodes), {})
        else:
            return Declaration({})
        return Declaration(
            {
                (call.names[place], dim): _from_symbolic(
                    size, size_name(call.names[place], dim), ranges
                )
                for (place, dim), size in call.measures().items()
                if isinstance(size, torch.SymInt) and size.node.expr.free_symbols
            }
        )

    def sizes_of(self, call: Call) -> Sizes:
        """Raises `InvalidProgram` if the call goes against the declaration."""
        sizes = {
            (place, dim): self._sizes[call.names[place], dim]
            for place, dim in call.measures()
            if (call.names[place], dim) in self._sizes
        }
        # A graph without nodes states the declaration, and its call checks it.
        graph, places = Graph(), sorted({place for place, _ in sizes})
        for place in places:
            if place in call.integers:
                size = sizes[place, 0]
                if size.is_derived:
                    size = Size(size.name)
                add_range(graph, graph.add_input(call.names[place], "int"), size.low, size.high)
                continue
            declared = [sizes.get((place, dim)) for dim in range(call.leaves[place].ndim)]
            text = ", ".join(str(size or "*") for size in declared)
            graph.add_input(call.names[place], f"Tensor({text})")
            for size in filter(None, declared):
                add_range(graph, size.name, size.low, size.high)
        interpret(graph, *(call.leaves[place] for place in places))
        return sizes


def export_specification(examples: dict[int, Any], sizes: Sizes) -> tuple[Any, ...] | None:
    """`dynamic_shapes` for a function of `*examples`, or None if nothing can be symbolic.

    Export is never given names or ranges, since it would refuse code that does not serve all of
    them. `relate` states them as guards.
    """
    specification = tuple(
        {
            dim: Dim.AUTO
            for dim, size in enumerate(example.shape)
            if size > 1 and (place, dim) in sizes
        }
        if isinstance(example, torch.Tensor)
        else _ANY_INTEGER
        for place, example in examples.items()
    )
    return (specification,) if any(specification) else None


def relate(values: dict[int, Any], sizes: Sizes) -> dict[int, Any]:
    """Tells export what is declared, by asking it. An int that repeats a size becomes that size."""
    named: dict[str, Any] = {}
    related = dict(values)

    def order(measure: Measure) -> tuple[bool, bool]:
        return not isinstance(values[measure[0]], torch.Tensor), sizes[measure].is_derived

    for place, dim in sorted(sizes, key=order):
        size, is_tensor = sizes[place, dim], isinstance(values[place], torch.Tensor)
        actual = values[place].size(dim) if is_tensor else values[place]
        expected = size.at(named.setdefault(size.name, size.root(actual)))
        holds = bool(actual == expected)
        holds &= size.low is None or bool(actual >= size.at(size.low))
        holds &= size.high is None or bool(actual <= size.at(size.high))
        if not holds:
            raise InvalidProgram(f"an int does not agree with the size {size.name}")
        if not is_tensor:
            related[place] = expected
    return related
