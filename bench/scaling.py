"""Models the speed-up that plans allow on many cores. This is a model, and no measurement of them.

`scaling.cpp` cuts a plan for each number of threads, and times every thread's share of every step
on one core. A step counts as long as its slowest share, and one barrier more if it is shared. The
model knows nothing of the bandwidth that cores share, so the table also has what a thread reads.

usage: scaling.py GROUP|NAME ... [--threads 16,64] [--barrier 1.0] [--steps]
"""

import argparse
import statistics
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

import fuseline
import workloads

PROGRAM = Path(__file__).resolve().parents[1] / "build/dev/bench/scaling"
ROUNDS = 3


@dataclass
class Step:
    schedule: str
    threads: int
    microseconds: float
    bytes_read: int  # By the first thread.


def save(name: str, folder: Path) -> list[Path]:
    """Writes a workload's graph, and then its inputs."""
    module, inputs = workloads.build(name)
    paths = [folder / "model.ir", *(folder / f"{index}.npy" for index in range(len(inputs)))]
    fuseline.capture(module, inputs).save(paths[0])
    for path, tensor in zip(paths[1:], inputs, strict=True):
        np.save(path, tensor.numpy())
    return paths


def time_steps(paths: list[Path], threads: int, barrier: float) -> list[Step]:
    text = subprocess.check_output([PROGRAM, str(threads), *paths], text=True)
    rows = [line.split("\t") for line in text.splitlines()]
    return [
        Step(schedule, int(used), float(time) + (barrier if int(used) > 1 else 0), int(size))
        for schedule, used, time, size in rows
    ]


def total_time(steps: list[Step]) -> float:
    return sum(step.microseconds for step in steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("which", nargs="+", choices=[*workloads.GROUPS, *workloads.WORKLOADS])
    parser.add_argument("--threads", default="16,64")
    parser.add_argument("--barrier", default=1.0, type=float, help="its assumed microseconds")
    parser.add_argument("--steps", action="store_true", help="list those for the most threads")
    args = parser.parse_args()
    counts = [1, *map(int, args.threads.split(","))]

    speed_ups = [f"Speed-up on {count}" for count in counts[1:]]
    reads = [f"MB a thread, of {count}" for count in counts]
    print("| " + " | ".join(["Model", "ms on 1", *speed_ups, *reads]) + " |")
    print("|---|" + "--:|" * (2 * len(counts)))
    for name, (group, _) in workloads.WORKLOADS.items():
        if name not in args.which and group not in args.which:
            continue
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            paths = save(name, Path(folder))
            rounds = [
                [time_steps(paths, count, args.barrier) for count in counts] for _ in range(ROUNDS)
            ]
        times = [statistics.median(map(total_time, plans)) for plans in zip(*rounds, strict=True)]
        cells = [f"`{name}`", f"{times[0] / 1e3:.1f}"]
        cells += [f"{times[0] / time:.1f}x" for time in times[1:]]
        cells += [f"{sum(step.bytes_read for step in plan) / 1e6:.1f}" for plan in rounds[0]]
        print("| " + " | ".join(cells) + " |", flush=True)
        for step in rounds[0][-1] if args.steps else []:
            print(f"  {step.schedule:20}{step.threads:4}{step.microseconds:9.1f} µs")


if __name__ == "__main__":
    main()
