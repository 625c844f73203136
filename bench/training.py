"""Times a training step under `torch.compile`, beside eager PyTorch and Inductor.

    python bench/training.py [MODEL ...] [--threads N] [--rounds N]

A step is the forward pass with its loss, the backward pass and a step of SGD. The engines take
turns, each on its own copy of the model, and the figure is the median of the rounds.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import nn
from torch._inductor.cpu_vec_isa import valid_vec_isa_list

from results import Cell, Table

ENGINES = ("eager", "inductor", "fuseline")
ROUND_SECONDS = 0.15

Workload = tuple[nn.Module, torch.Tensor, torch.Tensor]


def perceptron(batch: int, widths: list[int]) -> Workload:
    layers = [
        layer
        for inner, outer in zip(widths, widths[1:], strict=False)
        for layer in (nn.Linear(inner, outer), nn.ReLU())
    ]
    x = torch.randn(batch, widths[0])
    return nn.Sequential(*layers[:-1]), x, torch.randint(widths[-1], (batch,))


def convolutional() -> Workload:
    blocks = [
        layer
        for inner, outer in [(3, 32), (32, 64), (64, 64)]
        for layer in (
            nn.Conv2d(inner, outer, 3, padding=1),
            nn.BatchNorm2d(outer),
            nn.ReLU(),
            nn.MaxPool2d(2),
        )
    ]
    model = nn.Sequential(*blocks, nn.Flatten(), nn.Linear(64 * 4 * 4, 10))
    return model, torch.randn(32, 3, 32, 32), torch.randint(10, (32,))


def transformer(batch: int, tokens: int, width: int, depth: int, dropout: float = 0) -> Workload:
    words = 1000
    layers = [
        nn.TransformerEncoderLayer(width, 4, 4 * width, dropout, "gelu", batch_first=True)
        for _ in range(depth)
    ]
    model = nn.Sequential(
        nn.Embedding(words, width), *layers, nn.Linear(width, words), nn.Flatten(0, 1)
    )
    return model, torch.randint(words, (batch, tokens)), torch.randint(words, (batch * tokens,))


MODELS: dict[str, Callable[[], Workload]] = {
    "mlp_small": lambda: perceptron(32, [64, 128, 128, 10]),
    "mlp": lambda: perceptron(128, [784, 512, 512, 10]),
    "mlp_wide": lambda: perceptron(512, [1024, 2048, 1024, 10]),
    "transformer_small": lambda: transformer(8, 32, 64, 2),
    "transformer": lambda: transformer(8, 128, 256, 2),
    "transformer_long": lambda: transformer(2, 512, 128, 2),
    "transformer_dropout": lambda: transformer(8, 128, 256, 2, 0.1),
    "cnn": convolutional,
}


def make_step(workload: Workload, engine: str) -> Callable[[], torch.Tensor]:
    model, x, target = copy.deepcopy(workload)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)

    def loss_of(x: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(model(x), target)

    options = {"strict": True} if engine == "fuseline" else None
    if engine != "eager":
        loss_of = torch.compile(loss_of, backend=engine, dynamic=False, options=options)

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        loss = loss_of(x, target)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def seconds_of(step: Callable[[], object], count: int) -> float:
    start = time.perf_counter()
    for _ in range(count):
        step()
    return (time.perf_counter() - start) / count


def race(name: str, rounds: int) -> dict[str, Cell]:
    torch.compiler.reset()
    workload = MODELS[name]()
    steps = {engine: make_step(workload, engine) for engine in ENGINES}
    losses = {engine: torch.stack([step() for _ in range(3)]) for engine, step in steps.items()}
    if "dropout" not in name:
        torch.testing.assert_close(losses["fuseline"], losses["eager"], rtol=1e-4, atol=0)

    count = max(2, round(ROUND_SECONDS / seconds_of(steps["eager"], 3)))
    times: dict[str, list[float]] = {engine: [] for engine in ENGINES}
    for _ in range(rounds):
        for engine, step in steps.items():
            step()
            times[engine].append(seconds_of(step, count))
    ms = {engine.title(): statistics.median(each) * 1e3 for engine, each in times.items()}
    return {**ms, "Lead": min(ms["Eager"], ms["Inductor"]) / ms["Fuseline"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(MODELS))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()

    # Where its probe fails to load, Inductor silently emits scalar code, and is no fair peer.
    assert valid_vec_isa_list(), "Inductor found no vector instruction set"
    torch.set_num_threads(arguments.threads)
    with Table("training", "ms a step") as table:
        for name in arguments.models or MODELS:
            table.add(f"`{name}`", race(name, arguments.rounds))


if __name__ == "__main__":
    main()
