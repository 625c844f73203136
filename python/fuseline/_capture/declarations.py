"""The sizes that are declared to vary: by `dynamic_shapes`, or by a graph that PyTorch traced."""

import inspect
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from fuseline._capture.arguments import (
    Call,
    Measure,
    as_tensor,
    identifier,
    is_leaf,
    labelled_parts,
)
from fuseline._core import InvalidProgram, Recorder, interpret


class Size(NamedTuple):
    """`factor * name + offset`, where `name` lies between `low` and `high`."""

    name: str
    factor: int = 1
    offset: int = 0
    low: int | None = None
    high: int | None = None
    is_fixed: bool = False  # Each value is compiled for itself.
    must_vary: bool = False

    def at(self, value: int) -> int:
        """The size for this value of the name."""
        return self.factor * value + self.offset

    def root(self, size: int) -> int:
        """The value of the name for this size, rounded down."""
        return (size - self.offset) // self.factor

    def __str__(self) -> str:
        return f"{self.factor}*{self.name} + {self.offset}"


Sizes = dict[Measure, Size]


def size_name(leaf: str, dim: int) -> str:
    """A name for a size that was given none."""
    return f"{identifier(leaf)}_{dim}"


def _bound(value: Any) -> int | None:
    """A bound of one of PyTorch's ranges, unless that stands for no bound."""
    is_whole = isinstance(value, int) or type(value).__name__ in ("Integer", "Zero", "One")
    return int(value) if is_whole and abs(int(value)) < sys.maxsize - 1 else None


def _from_dim(dim: Any, name: str) -> Size:
    if isinstance(dim, int):
        return Size(name, low=dim, high=dim, is_fixed=True)
    if not isinstance(dim, torch.export.Dim):
        kind = dim.type.name
        return Size(name, 1, 0, dim.min, dim.max, kind == "STATIC", must_vary=kind == "DYNAMIC")
    root, line = getattr(dim, "root", dim), getattr(dim, "fn", int)
    low, high = _bound(root.min), _bound(root.max)
    return Size(identifier(root.__name__), line(1) - line(0), line(0), low, high, must_vary=True)


def _from_symbolic(size: Any, ranges: dict[Any, Any]) -> Size:
    """`size` is one of PyTorch's own symbolic ints."""
    expression, environment = size.node.expr, size.node.shape_env
    symbol, *others = expression.free_symbols
    factor, offset = expression.coeff(symbol), expression.xreplace({symbol: 0})
    if others or not factor.is_Integer or factor < 1 or expression != factor * symbol + offset:
        return Size("size_" + str(expression).encode().hex())
    given = [
        environment.source_name_to_debug_name.get(source.name, "")
        for source in environment.var_to_sources.get(symbol, [])
    ]
    name = next((name for name in given if name.isidentifier() and name.isascii()), str(symbol))
    low = high = None
    if symbol in ranges:
        low, high = _bound(ranges[symbol].lower), _bound(ranges[symbol].upper)
    # Export notes a least size of 2 where none was declared, and itself lets 0 and 1 pass.
    if low == 2 and name not in given:
        low = None
    if expression != symbol and expression in ranges:
        low = max(0, -((int(offset) - (_bound(ranges[expression].lower) or 0)) // int(factor)))
    return Size(name, int(factor), int(offset), low, high)


def _paired(value: Any, shapes: Any) -> list[tuple[Any, Any]]:
    """Each part of a container with its part of `dynamic_shapes`."""
    parts = list(value.values() if isinstance(value, dict) else labelled_parts(value).values())
    if isinstance(value, dict) and isinstance(shapes, dict):
        if set(shapes) != set(value):
            raise ValueError(f"it has the keys {list(shapes)}, and the arguments {list(value)}")
        return [(part, shapes[key]) for key, part in value.items()]
    each = list(shapes if isinstance(shapes, tuple | list) else labelled_parts(shapes).values())
    if len(each) != len(parts):
        raise ValueError(f"it has {len(each)} entries where the arguments have {len(parts)}")
    return list(zip(parts, each, strict=True))


class Declaration:
    """What is declared of the sizes of each argument, by its name."""

    def __init__(self, sizes: dict[tuple[str, int], Size]) -> None:
        self._sizes = sizes

    @staticmethod
    def of_shapes(shapes: Any, function: Callable[..., Any], call: Call) -> "Declaration":
        """Reads `dynamic_shapes` as export does, which finds each part by its place in `call`."""
        # Each leaf becomes an object of its own, so that it can be found again after binding.
        marks = [np.array(place) for place in range(len(call.leaves))]
        sizes = {}

        def read(value: Any, shape: Any) -> None:
            if shape is not None and not is_leaf(value):
                for pair in _paired(value, shape):
                    read(*pair)
            elif shape is not None:
                name, leaf = call.names[int(value)], call.leaves[int(value)]
                rank, dims = (1, [shape]) if int(value) in call.integers else (leaf.ndim, shape)
                if isinstance(dims, tuple | list) and len(dims) != rank:
                    raise ValueError(f"it has {len(dims)} sizes for {name}, which has {rank}")
                for index, dim in dims.items() if isinstance(dims, dict) else enumerate(dims):
                    if dim is not None:
                        wrapped = range(rank)[index]
                        sizes[name, wrapped] = _from_dim(dim, size_name(name, wrapped))

        try:
            if isinstance(shapes, torch.export.ShapesCollection | torch.export.AdditionalInputs):
                shapes = shapes.dynamic_shapes(function, call.args, call.kwargs)
            if shapes:
                args, kwargs = call.with_leaves(marks, copies=False)
                read(inspect.signature(function).bind(*args, **kwargs).arguments, shapes)
        except Exception as failure:
            raise InvalidProgram(f"dynamic_shapes does not suit this call: {failure}") from failure
        return Declaration(sizes)

    @staticmethod
    def of_examples(call: Call, ranges: dict[Any, Any]) -> "Declaration":
        """The leaves of `call` are those that PyTorch has traced with, with its symbolic sizes."""
        return Declaration(
            {
                (call.names[place], dim): _from_symbolic(size, ranges)
                for (place, dim), size in call.measures().items()
                if isinstance(size, torch.SymInt) and size.node.expr.free_symbols
            }
        )

    def sizes_of(self, call: Call) -> Sizes:
        """Raises `InvalidProgram` if the call goes against the declaration."""
        sizes = {
            (place, dim): self._sizes[call.names[place], dim]
            for place, dim in (call.measures() if self._sizes else ())
            if (call.names[place], dim) in self._sizes
        }
        # A graph without operators states the declaration, and its call checks it.
        recorder = Recorder(None)
        places = sorted({place for place, _ in sizes})
        leaves = [as_tensor(call.leaves[place]) for place in places]
        is_plain = add_inputs(recorder, call, sizes, places, leaves)
        if places and is_plain:
            with torch.no_grad():
                interpret(recorder.finish([]), *leaves)
        return sizes


def add_inputs(
    recorder: Recorder, call: Call, sizes: Sizes, places: list[int], leaves: list[Any]
) -> Any:
    """Gives a graph the inputs at `places`. Returns them, unless an opaque one is dynamic."""
    measures, declared = call.measures() if sizes else {}, set()
    for (place, dim), size in sizes.items():
        if place in call.tensors and size.name not in declared:
            declared.add(size.name)
            recorder.declare_size(size.name, size.root(measures[place, dim]), size.low, size.high)
    inputs = []
    for place, leaf in zip(places, leaves, strict=True):
        if place in call.integers:
            size = sizes[place, 0]
            low, high = (None if end is None else size.at(end) for end in (size.low, size.high))
            inputs.append(recorder.add_input(call.names[place], leaf, low=low, high=high))
            continue
        each = [sizes.get((place, dim)) for dim in range(leaf.ndim)] if sizes else []
        texts = [size and str(size) for size in each]
        inputs.append(recorder.add_input(call.names[place], leaf, texts))
        if inputs[-1].dtype < 0 and any(each):
            return None
    return inputs
