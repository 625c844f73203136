"""Models the speed-up that plans allow on many cores. This is a model, and no measurement of them.

`scaling.cpp` cuts a plan for each number of threads, and times every thread's share of every step
on one core. A step counts as long as its slowest share, and one barrier more if it is shared. The
model knows nothing of the bandwidth that cores share, so the table also has what a thread reads.

usage: scaling.py GROUP|NAME ... [--threads 16,64] [--barrier 1.0] [--steps]
"""

import argparse
import itertools
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

import fuseline
import workloads
from results import Table

PROGRAM = Path(__file__).resolve().parents[1] / "build/dev/bench/scaling"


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


def time_plans(paths: list[Path], counts: list[int], barrier: float) -> list[list[Step]]:
    """The steps of the plan for each number of threads."""
    plans: dict[int, list[Step]] = {count: [] for count in counts}
    text = subprocess.check_output([PROGRAM, *paths, *map(str, counts)], text=True)
    for line in text.splitlines():
        count, schedule, threads, time, size = line.split("\t")
        microseconds = float(time) + (barrier if int(threads) > 1 else 0)
        plans[int(count)].append(Step(schedule, int(threads), microseconds, int(size)))
    return list(plans.values())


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

    with Table("scaling", "Model") as table:
        for name in itertools.chain(*workloads.chosen(args.which).values()):
            with tempfile.TemporaryDirectory() as folder, torch.no_grad():
                plans = time_plans(save(name, Path(folder)), counts, args.barrier)
            alone = total_time(plans[0])
            cells = {"ms on 1": alone / 1e3}
            for count, plan in zip(counts[1:], plans[1:], strict=True):
                cells[f"Speed-up on {count}"] = alone / total_time(plan)
            for count, plan in zip(counts, plans, strict=True):
                cells[f"MB a thread, of {count}"] = sum(step.bytes_read for step in plan) / 1e6
            table.add(f"`{name}`", cells)
            for step in plans[-1] if args.steps else []:
                print(f"  {step.schedule:20}{step.threads:4}{step.microseconds:9.1f} µs")


if __name__ == "__main__":
    main()
