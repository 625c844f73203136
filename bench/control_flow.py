"""Times two scripts with loops beside TorchScript's own executor, and prints a table.

usage: control_flow.py [--threads 2]
"""

import argparse
import functools
import statistics
import warnings

import torch
from torch import Tensor, nn

import fuseline
from race import BURST_SECONDS, ROUNDS, burst, settle
from results import Cell, Table


class Lstm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.from_input = nn.Linear(width, 4 * width)
        self.from_hidden = nn.Linear(width, 4 * width)

    def forward(self, x: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
        outputs: list[Tensor] = []
        for step in range(x.size(0)):
            i, f, g, o = (self.from_input(x[step]) + self.from_hidden(h)).chunk(4, 1)
            c = torch.sigmoid(f) * c + torch.sigmoid(i) * torch.tanh(g)
            h = torch.sigmoid(o) * torch.tanh(c)
            outputs.append(h)
        return torch.stack(outputs), c


class Kepler(nn.Module):
    """Solves Kepler's equation by iteration, until no element moves by the tolerance."""

    def forward(self, mean: Tensor, eccentricity: Tensor, tolerance: float) -> Tensor:
        angle = mean
        while True:
            improved = mean + eccentricity * torch.sin(angle)
            change = (improved - angle).abs().max()
            angle = improved
            if change < tolerance:
                break
        return angle


def race(module: nn.Module, inputs: tuple[object, ...], threads: int) -> dict[str, Cell]:
    script = torch.jit.script(module.eval())
    program = fuseline.compile(script, inputs, threads=threads, strict=True)
    torch.testing.assert_close(program(*inputs), module(*inputs), rtol=1e-4, atol=1e-4)

    engines = [module, script, torch.jit.optimize_for_inference(torch.jit.script(module)), program]
    calls = [functools.partial(engine, *inputs) for engine in engines]
    rounds: list[list[float]] = [[] for _ in calls]
    for _ in range(1 + ROUNDS):
        for call, times in zip(calls, rounds, strict=True):
            settle()
            times.append(burst(call, BURST_SECONDS))
    # In the first round, TorchScript profiles and optimises.
    medians = [statistics.median(times[1:]) * 1e6 for times in rounds]
    cells = dict(zip(["Eager", "TorchScript", "Frozen", "Fuseline"], medians, strict=True))
    lead = min(cells["TorchScript"], cells["Frozen"]) / cells["Fuseline"]
    return {**cells, "Lead": lead, "Compile, s": program.stats.compile_seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", default=2, type=int)
    threads = parser.parse_args().threads
    torch.set_num_threads(threads)
    torch.manual_seed(0)

    sequence = torch.randn(200, 1, 64), torch.zeros(1, 64), torch.zeros(1, 64)
    orbits = torch.rand(1000) * 6, torch.rand(1000) * 0.9, 1e-5
    with Table("control flow", "µs a call") as table:
        table.add("LSTM, 200 steps of width 64", race(Lstm(64), sequence, threads))
        table.add("Until a tolerance is met, on 1,000 elements", race(Kepler(), orbits, threads))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with torch.no_grad():
        main()
