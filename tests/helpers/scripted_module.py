"""A module whose script has every construct that `torch.jit.save` prints."""

import enum
from typing import NamedTuple

import torch
from torch import Tensor, nn


class Colour(enum.Enum):
    RED = 1
    GREEN = 2


class Pair(NamedTuple):
    first: Tensor
    count: int


class Box:
    def __init__(self, content: Tensor):
        self.content = content

    def twice(self):
        return self.content * 2

    @property
    def more(self):
        return self.content + 1


def scaled(x, factor: float = 2.0):
    return x * factor


def before(module, inputs: tuple[Tensor]) -> tuple[Tensor]:
    return (inputs[0] + 1,)


class Restored(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.sizes = torch.tensor([2.0, 3.0]), [1, 2]

    def forward(self, x):
        return x * self.scale + self.sizes[1]

    @torch.jit.export
    def __getstate__(self):
        return self.scale / 2, self.sizes[1], self.training

    @torch.jit.export
    def __setstate__(self, state: tuple[Tensor, int, bool]):
        self.scale, self.sizes, self.training = state[0] * 2, [1, state[1]], state[2]


class Everything(nn.Module):
    pair: Pair
    history: list[int]

    def __init__(self):
        super().__init__()
        self.hooked, self.restored = nn.Linear(2, 2), Restored()
        self.hooked.register_forward_pre_hook(before)
        self.layers = nn.ModuleList([nn.ReLU(), self.restored])
        self.table, self.colour, self.big = {"é\n": 1.5}, Colour.GREEN, 2**40
        self.pair, self.box = Pair(torch.ones(1), 3), Box(torch.ones(2))
        self.device, self.unused, self.calls, self.history = torch.device("cpu"), 1j, 0, []
        self.register_buffer("total", torch.zeros(2))

    def forward(
        self,
        x: Tensor,
        shift: Tensor | None = None,
        times: int | str = 1,
        colour: Colour | None = None,
        limits: tuple[int, float] = (1, float("inf")),
    ) -> tuple[Pair, dict[str, Tensor], Colour]:
        y = self.restored(self.hooked(x))
        for layer in self.layers:
            y = layer(y)
        step = 0
        while step < 5:
            if y.sum() > 300:
                break
            step += 1
            if step == 2:
                self.calls += 10
                continue
            y[0] = y[1] + step
        if shift is not None:
            y = y + shift
        if isinstance(times, int):
            y = y * times
        chosen = Colour.RED if colour is None else colour
        if chosen == Colour.GREEN and self.colour.value == 2 and not self.training:
            y = scaled(y)
        assert y.dim() == 2, f"it has {y.dim()} dimensions"
        box = Box(y)
        y = box.twice() + box.more + self.box.content + self.pair.count + self.big % 7
        with torch.no_grad():
            y = y.to(self.device).clamp(limits[0], limits[1])
        y = torch.jit.wait(torch.jit.fork(scaled, y, self.table["é\n"]))
        top, bottom = y.chunk(2)
        numbers: list[int] = y.long().flatten().tolist()
        del numbers[0]
        self.calls += 1
        self.history.append(len(chosen.name))
        self.total += bottom.sum(0)
        found = {"large": y[y > 9], "total": self.total.clone(), "most": y.max(1)[0]}
        return Pair(top, self.calls + sum(self.history) + max(numbers[1:])), found, chosen
