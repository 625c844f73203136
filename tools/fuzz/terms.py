"""The values of a program under construction. One program serves several calls, perhaps of
different sizes, so each value is known by what it holds in each call."""

from dataclasses import dataclass, field
from random import Random
from typing import Any

import torch

from fuseline import Value

Size = tuple[int, ...]
"""The size of one dimension in each call."""

Shape = list[Size]

_SMALL_SIZES = (1, 2, 2, 3, 3, 4, 5, 6, 7, 8)
_SIZES = (*_SMALL_SIZES, 9, 12, 15, 16, 17, 31, 32, 33, 48, 64, 70)
_LONG_SIZES = (130, 257, 400, 1030, 2049, 5003)


@dataclass(eq=False)
class Term:
    """An argument or a result. It gets its `value` in the graph when an operator first takes it."""

    data: list[Any]
    value: Value | None = None
    items: list["Term"] | None = None

    @staticmethod
    def listing(items: list["Term"], calls: int) -> "Term":
        return Term([[item.data[call] for item in items] for call in range(calls)], items=items)

    @property
    def is_tensor(self) -> bool:
        return isinstance(self.data[0], torch.Tensor)

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = self.data[0].dtype
        return dtype

    @property
    def shape(self) -> Shape:
        return list(zip(*(tensor.shape for tensor in self.data), strict=False))


@dataclass
class Scope:
    """What the next operator can draw on."""

    random: Random
    calls: int
    symbols: list[Size]
    most_elements: int
    terms: list[Term] = field(default_factory=list)

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def fixed(self, number: int) -> Size:
        return (number,) * self.calls

    def constant(self, value: object) -> Term:
        return Term([value] * self.calls)

    def tensors(self) -> list[Term]:
        return [term for term in self.terms if term.is_tensor]

    def draw_size(self, small: bool = False) -> Size:
        if self.symbols and self.chance(0.4):
            return self.random.choice(self.symbols)
        if self.chance(0.015):
            return self.fixed(0)
        sizes = _SMALL_SIZES if small else _LONG_SIZES if self.chance(0.06) else _SIZES
        return self.fixed(self.random.choice(sizes))

    def draw_shape(self, rank: int | None = None) -> Shape:
        rank = rank or self.random.choice([0, 1, 1, 1, 2, 2, 2, 2, 2, 2, 3, 3, 3, 3, 4, 4, 4, 5])
        return [self.draw_size(small=self.chance(rank / 7)) for _ in range(rank)]


def draw_symbols(random: Random, calls: int) -> list[Size]:
    """Sizes that differ between calls. They exceed 1 in the first two, and later often do not."""
    larger = [size for size in _SIZES if size > 1]

    def draw() -> Size:
        later = [random.choice([0, 1, 1, random.choice(larger)]) for _ in range(calls - 2)]
        return (*random.sample(larger, 2), *later)

    return [draw() for _ in range(random.randint(1, 3))]
