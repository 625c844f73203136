"""Random tensors, with the values and strides that tend to show faults."""

import math
from collections.abc import Callable, Sequence
from random import Random

import torch

INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
DTYPES = (torch.bool, *INTEGERS, *FLOATS)

_SPECIAL = (math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, -1.0, 100.0, -100.0, 1e-3)

Filler = Callable[[Sequence[int]], torch.Tensor]


def draw_dtype(random: Random) -> torch.dtype:
    return random.choice([torch.float32] * 5 + [torch.float64] * 2 + [*DTYPES])


def draw_filler(random: Random, dtype: torch.dtype) -> Filler:
    """What makes row-major tensors of one distribution."""
    if not dtype.is_floating_point:
        ranges = [(0, 2)]
        if dtype != torch.bool:
            limits = torch.iinfo(dtype)
            ranges = [(max(limits.min, -9), 10)] * 3 + [(1, 7), (0, 3), (limits.min, limits.max)]
        low, high = random.choice(ranges)
        return lambda sizes: torch.randint(low, high, sizes).to(dtype)

    sort = random.choice(["normal"] * 5 + ["unit", "unit", "ties", "ties", "special"])

    def fill(sizes: Sequence[int]) -> torch.Tensor:
        values = (torch.rand if sort == "unit" else torch.randn)(sizes, dtype=torch.float64)
        if sort == "ties":
            values = (values * 4).round() / 2
        if sort == "special":
            special = torch.tensor(_SPECIAL).take(torch.randint(len(_SPECIAL), sizes))
            values = torch.where(torch.rand(sizes) < 0.2, special, values)
        return values.to(dtype)

    return fill


def draw_layout(random: Random, rank: int, fill: Filler) -> Filler:
    """Like `fill`, but perhaps with permuted dimensions, gaps, or a dimension that repeats."""
    if rank == 0 or random.random() < 0.6:
        return fill
    order = random.sample(range(rank), rank) if random.random() < 0.7 else list(range(rank))
    odd = random.randrange(rank)
    step, gap = random.choice([(1, 0), (1, 0), (1, 0), (2, 0), (3, 1), (1, 3), (0, 1)])

    def make(sizes: Sequence[int]) -> torch.Tensor:
        stored = [*sizes[:odd], sizes[odd] * step + gap, *sizes[odd + 1 :]]
        tensor = fill([stored[dim] for dim in order]).permute([*map(order.index, range(rank))])
        strides = list(tensor.stride())
        strides[odd] *= step
        return tensor.as_strided(sizes, strides)

    return make
