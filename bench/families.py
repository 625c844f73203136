"""Times each family of operators against eager PyTorch, at a small and a large size.

A family is a function or a module, and the sizes of the tensor `x` that its inputs are made from.

usage: families.py [NAME ...] [--threads 2]
"""

import argparse
import itertools
import statistics
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fuseline
from race import burst, error, settle
from results import Cell, Table

ROUNDS, BURST_SECONDS = 3, 0.03

# Small inputs take turns, or the branch predictor would learn a sort or a search by heart.
VARIANTS = 16

Sizes = tuple[int, ...]
Work = Callable[..., Any]


class Family(NamedTuple):
    make: Callable[[Tensor], tuple[Work, tuple[Tensor, ...]]]  # From `x` to a call.
    small: Sizes
    large: Sizes


def of(work: Work, sizes: tuple[Sizes, Sizes], *makers: Callable[[Tensor], Tensor]) -> Family:
    """A function of `x`, or of what `makers` make of it."""
    return Family(lambda x: (work, tuple(make(x) for make in makers) or (x,)), *sizes)


def layer(make: Callable[[int], nn.Module], sizes: tuple[Sizes, Sizes], dim: int = 1) -> Family:
    """A module for the number of channels that `x` has along `dim`."""
    return Family(lambda x: (make(x.size(dim)).eval(), (x,)), *sizes)


def same(x: Tensor) -> Tensor:
    return x


def pixels(x: Tensor) -> Tensor:
    return torch.randint(256, x.shape, dtype=torch.uint8)


def pixels_last(x: Tensor) -> Tensor:
    return pixels(x).contiguous(memory_format=torch.channels_last)


def rows(x: Tensor) -> Tensor:
    return torch.randint(len(x), (len(x),))


def columns(x: Tensor) -> Tensor:
    return torch.randint(x.size(1), x.shape)


def bags(x: Tensor) -> Tensor:
    return torch.randint(len(x), (len(x) // 4, 20))


def ragged_offsets(x: Tensor) -> Tensor:
    return torch.randint(len(x), (len(x) // 12,)).sort().values.index_fill(0, torch.tensor(0), 0)


def labels(x: Tensor) -> Tensor:
    return torch.randint(x.size(1), (len(x),))


def integers(x: Tensor) -> Tensor:
    return torch.randint(x.numel() // 7, x.shape)


def positive(x: Tensor) -> Tensor:
    return x.double().abs() + 0.1


def grid(x: Tensor) -> Tensor:
    return F.affine_grid(torch.randn(len(x), 2, 3) / 2, list(x.shape), align_corners=False)


def resize(mode: str, factor: float, **options: bool) -> Work:
    return lambda x: F.interpolate(x, scale_factor=factor, mode=mode, **options)


VECTOR = (3000,), (1_100_000,)
MATRIX = (70, 90), (1500, 1100)
TABLE = (300, 48), (20_000, 120)
MAP = (1, 24, 13, 15), (3, 96, 54, 60)
IMAGE = (1, 3, 60, 80), (1, 3, 720, 1280)
VOLUME = (1, 8, 6, 10, 10), (1, 24, 20, 36, 36)
SIGNAL = (1, 24, 100), (2, 160, 2500)
SEQUENCE = (12, 1, 40), (80, 6, 240)
HEADS = (1, 3, 30, 32), (2, 6, 700, 80)

FAMILIES = {
    "conv 3x3": layer(lambda n: nn.Conv2d(n, n, 3, padding=1), MAP),
    "conv 5x5": layer(lambda n: nn.Conv2d(n, n, 5, padding=2), MAP),
    "conv 1x1": layer(lambda n: nn.Conv2d(n, 2 * n, 1), MAP),
    "conv strided": layer(lambda n: nn.Conv2d(n, n, 3, 2, 1), MAP),
    "conv dilated": layer(lambda n: nn.Conv2d(n, n, 3, 1, 2, 2), MAP),
    "conv of an image": layer(lambda n: nn.Conv2d(n, 20, 5, 2), IMAGE),
    "conv to few channels": layer(lambda n: nn.Conv2d(n, 3, 3, padding=1), MAP),
    "conv depthwise": layer(lambda n: nn.Conv2d(n, n, 3, padding=1, groups=n), MAP),
    "conv depthwise 7x7": layer(lambda n: nn.Conv2d(n, n, 7, padding=3, groups=n), MAP),
    "conv depthwise image": layer(lambda n: nn.Conv2d(n, n, 5, padding=2, groups=n), IMAGE),
    "conv grouped": layer(lambda n: nn.Conv2d(n, n, 3, padding=1, groups=4), MAP),
    "conv transposed": layer(lambda n: nn.ConvTranspose2d(n, n // 2, 4, 2, 1), MAP),
    "conv 3-d": layer(lambda n: nn.Conv3d(n, n, 3, padding=1), VOLUME),
    "conv 1-d": layer(lambda n: nn.Conv1d(n, n, 5, padding=2), SIGNAL),
    "conv 1-d depthwise": layer(lambda n: nn.Conv1d(n, n, 15, padding=7, groups=n), SIGNAL),
    "conv 1-d transposed": layer(lambda n: nn.ConvTranspose1d(n, n // 2, 16, 8, 4), SIGNAL),
    "linear": layer(lambda n: nn.Linear(n, n), MATRIX),
    "matmul": of(lambda x: x @ x.T, MATRIX),
    "matmul batched": of(lambda x: x @ x.mT, MAP),
    "matmul by a vector": of(lambda x: x @ x[0], MATRIX),
    "matmul float64": of(lambda x: x @ x.T, MATRIX, positive),
    "attention": of(lambda x: F.scaled_dot_product_attention(x, x, x), HEADS),
    "attention causal": of(
        lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True), HEADS
    ),
    "lstm": layer(lambda n: nn.LSTM(n, n), SEQUENCE, 2),
    "gru": layer(lambda n: nn.GRU(n, n, bidirectional=True), SEQUENCE, 2),
    "group norm": layer(lambda n: nn.GroupNorm(8, n), MAP),
    "instance norm": layer(nn.InstanceNorm2d, MAP),
    "batch norm": layer(nn.BatchNorm2d, MAP),
    "layer norm": layer(nn.LayerNorm, MATRIX),
    "softmax": of(lambda x: x.softmax(1), MATRIX),
    "softmax outer": of(lambda x: x.softmax(0), MATRIX),
    "cross entropy": of(F.cross_entropy, MATRIX, same, labels),
    "max pool": of(lambda x: F.max_pool2d(x, 3, 2, 1), MAP),
    "average pool": of(lambda x: F.avg_pool2d(x, 3, 1, 1), MAP),
    "adaptive pool": of(lambda x: F.adaptive_avg_pool2d(x, 7), MAP),
    "resize nearest": of(resize("nearest", 2), MAP),
    "resize bilinear": of(resize("bilinear", 2), MAP),
    "resize bicubic": of(resize("bicubic", 0.7), IMAGE),
    "resize antialiased": of(resize("bilinear", 0.3, antialias=True), IMAGE),
    "resize uint8": of(resize("bilinear", 0.3, antialias=True), IMAGE, pixels),
    "resize uint8 last": of(resize("bicubic", 0.3, antialias=True), IMAGE, pixels_last),
    "grid sample": of(lambda x, at: F.grid_sample(x, at, align_corners=False), MAP, same, grid),
    "channel shuffle": of(lambda x: F.channel_shuffle(x, 4), MAP),
    "pixel shuffle": of(lambda x: F.pixel_shuffle(x, 2), MAP),
    "unfold": of(lambda x: F.unfold(x, 3, padding=1), MAP),
    "pad reflect": of(lambda x: F.pad(x, (2, 2, 2, 2), "reflect"), MAP),
    "transpose": of(lambda x: x.T.contiguous(), MATRIX),
    "channels last": of(lambda x: x.permute(0, 2, 3, 1).contiguous(), MAP),
    "image to floats": of(lambda x: x.contiguous() / 255, IMAGE, pixels_last),
    "cat": of(lambda x: torch.cat([x, x], 1), MATRIX),
    "flip": of(lambda x: x.flip(1), MATRIX),
    "roll": of(lambda x: x.roll((3, 3), (2, 3)), MAP),
    "sum": of(lambda x: x.sum(), VECTOR),
    "sum inner": of(lambda x: x.sum(1), MATRIX),
    "sum outer": of(lambda x: x.sum(0), MATRIX),
    "variance": of(lambda x: x.var((0, 2, 3)), MAP),
    "argmax": of(lambda x: x.argmax(1), MATRIX),
    "argmax outer": of(lambda x: x.argmax(1), MAP),
    "cumsum": of(lambda x: x.cumsum(1), MATRIX),
    "cumsum outer": of(lambda x: x.cumsum(0), MATRIX),
    "cdist": of(lambda x: torch.cdist(x, x[:100], p=1), ((70, 9), (3000, 100))),
    "index rows": of(lambda x, at: x[at], TABLE, same, rows),
    "gather": of(lambda x, at: x.gather(1, at), MATRIX, same, columns),
    "index add": of(lambda x, at: x.index_add(0, at, x), TABLE, same, rows),
    "scatter add": of(lambda x, at: x.scatter_add(1, at, x), MATRIX, same, columns),
    "embedding bag": of(lambda x, at: F.embedding_bag(at, x), TABLE, same, bags),
    "embedding bag ragged": of(
        lambda x, at, starts: F.embedding_bag(at, x, starts), TABLE, same, rows, ragged_offsets
    ),
    "mask select": of(lambda x: x[x > 0], VECTOR),
    "nonzero": of(lambda x: (x > 1).nonzero(), MATRIX),
    "unique": of(torch.unique, VECTOR, integers),
    "bincount": of(torch.bincount, VECTOR, integers),
    "searchsorted": of(torch.searchsorted, VECTOR, lambda x: x[:1000].sort().values, same),
    "sort": of(lambda x: x.sort(), VECTOR),
    "sort rows": of(lambda x: x.sort(1), MATRIX),
    "top-k": of(lambda x: x.topk(50), VECTOR),
    "top-k rows": of(lambda x: x.topk(5), MATRIX),
    "median": of(lambda x: x.median(1), MATRIX),
    "add": of(lambda x: x + 1, VECTOR),
    "exp": of(torch.exp, VECTOR),
    "tanh": of(torch.tanh, VECTOR),
    "sin": of(torch.sin, VECTOR),
    "gelu": of(F.gelu, VECTOR),
    "gelu bfloat16": of(F.gelu, VECTOR, lambda x: x.bfloat16()),
    "exp float64": of(torch.exp, VECTOR, positive),
    "log float64": of(torch.log, VECTOR, positive),
    "sin float64": of(torch.sin, VECTOR, positive),
    "tanh float64": of(torch.tanh, VECTOR, positive),
    "erf float64": of(torch.erf, VECTOR, positive),
    "pow float64": of(lambda x: x**x, VECTOR, positive),
    "integer division": of(lambda x: x // 7, VECTOR, integers),
}


def compare(family: Family, sizes: Sizes, variants: int) -> tuple[float, float]:
    """Eager's seconds, and Fuseline's."""
    torch.manual_seed(0)
    work, inputs = family.make(torch.randn(sizes))
    program = fuseline.compile(work, inputs, threads=torch.get_num_threads(), strict=True)
    assert error(program(*inputs), work(*inputs)) < 1e-2
    calls = itertools.cycle([family.make(torch.randn(sizes))[1] for _ in range(variants)])
    eager, ours = [], []
    for _ in range(ROUNDS):
        settle()
        eager.append(burst(lambda: work(*next(calls)), BURST_SECONDS))
        settle()
        ours.append(burst(lambda: program(*next(calls)), BURST_SECONDS))
    return statistics.median(eager), statistics.median(ours)


@torch.no_grad()
def sweep(title: str, families: dict[str, Family], description: str | None) -> None:
    warnings.simplefilter("ignore")
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("which", nargs="*", metavar="NAME", help="a part of a family's name")
    parser.add_argument("--threads", default=2, type=int)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)

    with Table(title, "µs a call") as table:
        for name, family in families.items():
            if args.which and not any(part in name for part in args.which):
                continue
            cells: dict[str, Cell] = {}
            for size, sizes in ("small", family.small), ("large", family.large):
                eager, ours = compare(family, sizes, VARIANTS if size == "small" else 1)
                cells |= {f"Eager, {size}": eager * 1e6, f"Fuseline, {size}": ours * 1e6}
                cells[f"Lead, {size}"] = eager / ours
            table.add(name, cells)


if __name__ == "__main__":
    sweep("families", FAMILIES, __doc__)
