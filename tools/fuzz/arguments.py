"""Guesses an operator's arguments from the types and names of its parameters.

No operator is known by name. A guess only needs a fair chance of being valid, since eager PyTorch
judges it and the generator guesses again.
"""

import math
import re
from typing import Any

import torch

from fuseline._aten import ATEN_CODES
from fuzz.operators import Operator
from fuzz.tensors import Filler, draw_dtype, draw_filler, draw_layout
from fuzz.terms import Scope, Shape, Size, Term

_DIMENSION = re.compile(r"(\w+_)?(dim|dims|dimension|axis|source|destination)\d?")
_SIZES = re.compile(r"(\w+_)?(sizes?|shape)")
_FLOATS = (0.0, 0.1, 0.25, 0.5, 0.5, 1.0, 1.5, 2.0, 3.0, -0.5, -1.0, -2.5)
_WORDS = {
    "approximate": "none tanh",
    "rounding_mode": "floor trunc",
    "mode": "constant reflect replicate circular",
    "padding": "same valid",
    "equation": "ij,jk i,j->ji ii->i ...i,...i ...ij->...j bij,bjk->bki ...,...->... i,i,i",
    "indexing": "ij xy",
    "interpolation": "linear lower higher nearest midpoint",
    "ord": "fro",
    "side": "left right",
    "reduce": "sum prod mean amax amin add multiply",
}
_LIST_ITEMS = ([1], [1], [0, 1], [1, 2], [1, 2, 3], [0, 1, 2, 3], [2, 5, 7], [-2, -1, 0, 1, 5])
_MEMORY_FORMATS = (0, 0, 1, 1, 2, 3)


class BadGuess(Exception):
    """The guess would be too large, or needs something that is not at hand."""


class Guess:
    """One try at an operator's arguments. Each is drawn in the light of those before it.

    The first tensor is one of the latest results, unless the guess is `fresh`.
    """

    def __init__(self, scope: Scope, operator: Operator, fresh: bool) -> None:
        self._scope, self._operator, self._fresh = scope, operator, fresh
        self._random, self._chance, self._pick = scope.random, scope.chance, scope.random.choice
        self._shapes: list[Shape] = []  # Of the tensors and the lists of sizes so far.
        self._dtype: torch.dtype | None = None
        self._dim: int | None = None
        self._length: int | None = None  # Of the last list of ints.
        spatial = re.search(r"(\d)d", operator.stem)  # As in `conv2d`.
        self._spatial = int(spatial[1]) if spatial else None

        self.arguments = [
            self._constant(parameter.default_value)
            if parameter.has_default_value() and self._chance(0.4)
            else self._draw(str(parameter.real_type), parameter)
            for parameter in operator.parameters
        ]

    def _constant(self, value: object) -> Term:
        return self._scope.constant(value)

    def _list(self, items: list[Term]) -> Term:
        return Term.listing(items, self._scope.calls)

    def _draw(self, kind: str, parameter: Any) -> Term:
        name = parameter.name
        if kind.startswith("Optional["):
            if self._chance(0.3) or name in ("generator", "pin_memory"):
                return self._constant(None)
            return self._draw(kind.removeprefix("Optional[")[:-1], parameter)
        match kind.replace("SymInt", "int"):
            case "Tensor" | "t":
                return self._tensor(name)
            case "List[Tensor]" | "List[t]":
                return self._tensors(name)
            case "List[Optional[Tensor]]":
                return self._indices()
            case "int":
                return self._integer(name)
            case "List[int]":
                return self._integers(name, parameter.N)
            case "float":
                return self._known(float) or self._constant(self._pick(_FLOATS))
            case "List[float]":
                return self._constant([self._pick(_FLOATS) for _ in self._first()[2:]])
            case "bool":
                return self._known(bool) or self._constant(self._chance(0.5))
            case "number":
                return self._number()
            case "str":
                return self._constant(self._pick(_WORDS.get(name, "one other").split()))
            case "ScalarType":
                return self._constant(ATEN_CODES[draw_dtype(self._random)])
            case "MemoryFormat":
                return self._constant(self._pick(_MEMORY_FORMATS))
            case "Layout":
                return self._constant(ATEN_CODES[torch.strided])
            case "Device":
                return self._constant(torch.device("cpu"))
        return self._constant(None)

    def _first(self) -> Shape:
        return self._shapes[0] if self._shapes else []

    def _some_dim(self, shape: Shape) -> int:
        """The dimension that the arguments have named, or else any."""
        if not shape:
            raise BadGuess
        if self._dim is not None and self._chance(0.9):
            return self._dim % len(shape)
        return self._random.randrange(len(shape))

    def _extent(self) -> Size:
        shape = self._first()
        return shape[self._some_dim(shape)] if shape else self._scope.draw_size(small=True)

    def _known(self, *types: type) -> Term | None:
        """Perhaps a number that the program has computed."""
        known = [
            term
            for term in self._scope.terms
            if type(term.data[0]) in types and all(abs(number) < 100 for number in term.data)
        ]
        return self._pick(known) if known and self._chance(0.4) else None

    def _number(self) -> Term:
        if known := self._known(int, float):
            return known
        if self._chance(0.08):
            return Term(list(self._extent()))
        if self._chance(0.05):
            return self._constant(self._pick([True, False, math.inf, -math.inf, 300, -0.0]))
        is_float = self._dtype is None or self._dtype.is_floating_point
        if self._chance(0.6 if is_float else 0.15):
            return self._constant(self._pick(_FLOATS))
        return self._constant(self._pick([0, 1, 1, 2, 2, 3, 5, 7, -1, -2]))

    def _integer(self, name: str) -> Term:
        if _DIMENSION.fullmatch(name):
            rank = max(len(self._first()) + self._chance(0.15), 1)
            self._dim = self._random.randrange(-rank, rank)
            return self._constant(self._dim)
        if name == "reduction" or name.endswith("mode"):
            return self._constant(self._random.randrange(3))
        if name == "groups" and len(self._first()) > 1 and self._chance(0.8):
            return Term(list(self._pick([self._first()[1], *[self._scope.fixed(1)] * 2])))
        if known := self._known(int):
            return known
        extent = self._extent()
        if self._chance(0.15):
            return Term(list(extent))
        within = self._random.randint(-extent[0] // 2, extent[0])
        return self._constant(self._pick([0, 1, 1, 1, 2, 2, 3, -1, within, within]))

    def _integers(self, name: str, declared_length: int | None) -> Term:
        rank = len(self._first())
        if _SIZES.fullmatch(name) and not (declared_length or self._spatial):
            self._shapes.append(self._sizes())
            return self._list([Term(list(size)) for size in self._shapes[-1]])

        lengths = [1, 1, 2, rank, rank, self._random.randint(0, rank + 1)]
        if _DIMENSION.fullmatch(name) and self._chance(0.85):
            count = min(rank, self._length or self._pick(lengths))
            dims = self._random.sample(range(rank), count)
            numbers = [dim - rank * self._chance(0.3) for dim in dims]
        else:
            usual = declared_length or self._spatial or self._length
            lengths += [max(rank - 2, 0), 2 * self._random.randint(1, 3)]
            count = usual if usual and self._chance(0.8) else self._pick(lengths)
            choices = self._pick(_LIST_ITEMS)
            numbers = [self._pick(choices) for _ in range(count)]
        self._length = len(numbers)
        return self._constant(numbers)

    def _sizes(self) -> Shape:
        """Sizes that the first tensor could be reshaped, expanded or split to."""
        scope, shape = self._scope, self._first()
        if not shape or self._chance(0.12):
            return self._bounded(scope.draw_shape())
        dim, rest = self._some_dim(shape), scope.fixed(-1)
        common = math.gcd(*shape[dim])
        factor = scope.fixed(self._pick([f for f in range(1, 71) if common % f == 0]))
        part = self._random.randint(0, min(shape[dim][:2]))
        grown = [scope.draw_size(True) if max(size) == 1 else size for size in shape]
        options = [
            [*shape[:dim], factor, rest, *shape[dim + 1 :]],
            [*shape[:dim], rest, *shape[dim + 2 :]],
            [rest, *shape[dim + 1 :]],
            self._random.sample(shape, len(shape)),
            shape[dim:],
            [factor, rest],
            [scope.fixed(part), tuple(size - part for size in shape[dim])],
            [scope.draw_size(True), *grown][self._chance(0.5) :],
        ]
        return self._pick(options)

    def _related_shape(self) -> Shape:
        """A shape that could be broadcast with, joined to or multiplied by an earlier one."""
        scope = self._scope
        first, last = self._first(), self._shapes[-1]
        shape = self._pick([first, last])
        if self._chance(0.55 if self._operator.is_elementwise else 0.25):
            return shape
        if not shape:
            return scope.draw_shape()
        dim, size = self._some_dim(shape), scope.draw_size()
        options = [
            [scope.fixed(1) if self._chance(0.4) else size for size in shape],
            shape[self._random.randint(1, len(shape)) :],
            [scope.draw_size(True), *shape],
        ]
        if not self._operator.is_elementwise:
            columns = self._pick([size, *first[-1:]])
            options += [
                [*shape[:dim], size, *shape[dim + 1 :]],
                [*shape[:dim], *last[:1], *shape[dim + 1 :]],
                [*last[:-2], *last[-1:], columns],
                [*last[-1:], columns],
                [size, shape[-1]],
                [*shape, size],
                [shape[dim]],
            ]
        return self._pick(options)

    def _filter_shape(self) -> Shape:
        """For a plain, a transposed or a depthwise convolution of the first tensor."""
        scope, (_, channels, *image) = self._scope, self._first()
        taps = self._pick([[1], [3], [1, 2, 3]])
        outputs = scope.draw_size()
        options = [[outputs, channels]] * 2 + [[channels, outputs], [channels, scope.fixed(1)]]
        return [*self._pick(options), *(scope.fixed(self._pick(taps)) for _ in image)]

    def _tensor(self, name: str) -> Term:
        if name in ("index", "indices", "target") and self._shapes and self._chance(0.9):
            return self._index(self._index_shape(), self._extent())
        is_mask = ("mask" in name or name == "condition") and self._chance(0.8)
        dtype = torch.bool if is_mask else self._dtype
        if dtype is not None and self._chance(0.25 if self._operator.is_elementwise else 0.05):
            dtype = draw_dtype(self._random)

        known = [term for term in self._scope.tensors() if dtype in (None, term.dtype)]
        if self._shapes:
            is_filter = name == "weight" and len(self._first()) > 2 and self._chance(0.5)
            shape = self._filter_shape() if is_filter else self._related_shape()
            known = [term for term in known if term.shape == shape and self._chance(0.7)]
        else:
            shape = self._scope.draw_shape(self._spatial and self._spatial + 2)
            known = [] if self._fresh else known[-self._pick([1, 1, 2, 4, 12]) :]
        term = self._pick(known) if known else self._new(shape, dtype or draw_dtype(self._random))
        self._shapes.append(term.shape)
        if self._dtype is None and not is_mask:
            self._dtype = term.dtype
        return term

    def _tensors(self, name: str) -> Term:
        lists = [term for term in self._scope.terms if isinstance(term.data[0], list)]
        if lists and self._chance(0.3):
            return self._pick(lists)
        items = [self._tensor(name)]
        self._dim = self._random.randrange(max(len(self._first()), 1))
        items += [self._tensor(name) for _ in range(self._pick([0, 1, 1, 1, 2, 3]))]
        return self._list(self._random.sample(items, len(items)))

    def _index_shape(self) -> Shape:
        shape = self._first()
        if not shape or self._chance(0.4):
            return [self._scope.draw_size() for _ in range(self._pick([0, 1, 1, 1, 1, 2]))]
        dim = self._some_dim(shape)
        return [*shape[:dim], self._pick([shape[dim], self._scope.draw_size()]), *shape[dim + 1 :]]

    def _indices(self) -> Term:
        shape = [self._scope.draw_size(True) for _ in range(self._pick([0, 1, 1, 2]))]
        extents = self._first()[: self._random.randint(1, 3)]
        items = [
            self._constant(None)
            if self._chance(0.3)
            else self._index(shape[self._chance(0.2) :], extent)
            for extent in extents
        ]
        return self._list(items)

    def _index(self, shape: Shape, bound: Size) -> Term:
        """A tensor of places below `bound`, but for a few that are meant to be out of range."""
        known = [term for term in self._scope.tensors() if term.dtype == torch.int64]
        if known and self._chance(0.3):
            term = self._pick(known)
        else:
            dtype = torch.int32 if self._chance(0.1) else torch.int64
            low, excess = self._pick([(0, 0)] * 12 + [(-1, 0), (-1, 0), (0, 1), (-1, 1)])
            fillers = [_places(low * (size + excess), size + excess, dtype) for size in bound]
            term = self._filled(shape, fillers)
        self._shapes.append(term.shape)
        return term

    def _new(self, shape: Shape, dtype: torch.dtype) -> Term:
        fill = draw_layout(self._random, len(shape), draw_filler(self._random, dtype))
        return self._filled(shape, [fill] * self._scope.calls)

    def _filled(self, shape: Shape, fillers: list[Filler]) -> Term:
        self._bounded(shape)
        return Term([fill([size[call] for size in shape]) for call, fill in enumerate(fillers)])

    def _bounded(self, shape: Shape) -> Shape:
        if any(min(size) < 0 for size in shape):
            raise BadGuess
        if any(math.prod(sizes) > self._scope.most_elements for sizes in zip(*shape, strict=True)):
            raise BadGuess
        return shape


def _places(low: int, high: int, dtype: torch.dtype) -> Filler:
    return lambda sizes: torch.randint(low, max(high, low + 1), sizes, dtype=dtype)
