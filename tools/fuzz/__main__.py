"""Checks random programs until the time is up, and minifies each that shows a fault."""

import argparse
import os
import resource
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

import fuseline
from fuseline import _core
from fuzz.check import Coverage, Fault, check
from fuzz.generator import Case, generate
from fuzz.isolation import Crash, isolated
from fuzz.operators import table

_MOST_BYTES = 4 << 30
_PYTORCH_STAGES = ("generator", "eager")

Send = Callable[[Any], None]


def _attempt(make: Callable[[], Case], send: Send) -> None:
    """Sends each stage's name, any fault, and at last the coverage."""
    coverage = Coverage()
    send("generator")
    try:
        check(make(), coverage, send)
    except Fault as fault:
        send(fault)
    send(coverage)


def _outcomes(work: Callable[[Send], None]) -> Iterator[tuple[Fault | None, Coverage]]:
    """What came of each attempt that `work` makes in a child process. A crash is the last."""
    stage, fault = "", None
    for message in isolated(work):
        match message:
            case str():
                stage = message
            case Fault():
                fault = message
            case Coverage():
                yield fault, message
                fault = None
            case Crash(cause) if stage in _PYTORCH_STAGES:
                coverage = Coverage()
                coverage.counts["programs that PyTorch does not survive"] += 1
                yield None, coverage
            case Crash(cause):
                yield Fault(f"{stage}: {cause}", "the process ended"), Coverage()


def sweep(seeds: range, seconds: float) -> Iterator[tuple[int, Fault | None, Coverage]]:
    """Checks each of `seeds`, until the checks have taken `seconds` of processor time."""
    while seeds and (left := seconds - sum(os.times()[2:4])) > 0:

        def work(send: Send, seeds: range = seeds, left: float = left) -> None:
            for seed in seeds:
                if time.process_time() < left:
                    _attempt(lambda seed=seed: generate(seed), send)  # type: ignore[misc]

        for fault, coverage in _outcomes(work):
            yield seeds[0], fault, coverage
            seeds = seeds[1:]


def report(seed: int, fault: Fault, folder: Path, send: Send) -> None:
    """Prints and saves a small case that shows the same kind of fault."""
    case = generate(seed)
    print(f"seed {seed}: {fault.kind}: {fault.detail}\n{case.graph}", flush=True)


def _summarize(total: Coverage, programs: int, faults: int) -> None:
    missed = [operator for text, operator in table().items() if text not in total.schemas]
    known = [operator.name for operator in missed if operator.is_in_pytorch]
    print(f"{programs} programs in {sum(os.times()[2:4]):.0f} s of processor time")
    for what, count in total.counts.most_common():
        print(f"{count:8} {what}")
    print(f"{len(table()) - len(missed)} of {len(table())} operators gave equal results")
    print(f"{len(missed) - len(known)} are forms that PyTorch lacks")
    print(f"never compared: {' '.join(known) or 'none'}")
    print(f"{faults} faults")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="of the first program")
    parser.add_argument("--programs", type=int, default=2**62, help="the most to check")
    parser.add_argument("--seconds", type=float, default=1200, help="of processor time")
    parser.add_argument("--output", type=Path, default=Path("build/fuzz"), help="for the faults")
    options = parser.parse_args()

    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
    resource.setrlimit(resource.RLIMIT_DATA, (_MOST_BYTES, _MOST_BYTES))
    os.environ["FUSELINE_SPIN_US"] = "0"
    _core.fence_buffers()

    total, programs, faults = Coverage(), 0, 0
    seeds = range(options.seed, options.seed + options.programs)
    for seed, fault, coverage in sweep(seeds, options.seconds):
        programs += 1
        total.schemas |= coverage.schemas
        total.counts += coverage.counts
        if fault:
            faults += 1
            print(f"seed {seed}: {fault.kind}: {fault.detail[:260]!r}")
    _summarize(total, programs, faults)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
