"""Checks random programs until the time is up, and minifies those that show a fault."""

import argparse
import os
import resource
import sys
from pathlib import Path

import torch

from fuseline import _core
from fuzz.check import Coverage
from fuzz.exclusions import EXCLUSIONS
from fuzz.operators import table
from fuzz.sweep import minified, seconds_used, sweep

_MOST_BYTES = 4 << 30  # A guess at an argument can ask PyTorch for any amount.


def prepare() -> None:
    """Sets up this process, whose children do the work."""
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
    resource.setrlimit(resource.RLIMIT_DATA, (_MOST_BYTES, _MOST_BYTES))
    os.environ.update(FUSELINE_SPIN_US="0", FUSELINE_CACHE_MB="0")
    _core.fence_buffers()


def summarize(total: Coverage, programs: int) -> None:
    """Prints how the calls went, what was left out, and the operators that none has compared."""
    missed = [operator for text, operator in table().items() if text not in total.schemas]
    known = [operator.name for operator in missed if operator.is_in_pytorch]
    print(f"{programs} programs in {seconds_used():.0f} s of processor time")
    for what, count in total.counts.most_common():
        print(f"{count:8} {what}")
    print("unsupported calls:")
    for reason, count in total.unsupported.most_common():
        print(f"{count:8} {reason}")
    print("exclusions, with the guesses and the calls that each has left out:")
    reasons = [exclusion.reason for exclusion in EXCLUSIONS]
    for reason in dict.fromkeys([*reasons, *total.dropped, *total.skipped]):
        print(f"{total.dropped[reason]:8} {total.skipped[reason]:5} {reason}")
    print(f"{len(table()) - len(missed)} of {len(table())} overloads gave eager's results")
    print(f"{len(missed) - len(known)} are forms that PyTorch lacks")
    print(f"never compared: {' '.join(known) or 'none'}")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="of the first program")
    parser.add_argument("--programs", type=int, default=2**62, help="the most to check")
    parser.add_argument("--seconds", type=float, default=1200, help="of processor time")
    parser.add_argument("--minify", type=int, default=5, help="the most faults to minify")
    parser.add_argument("--output", type=Path, default=Path("build/fuzz"), help="for the faults")
    options = parser.parse_args()
    prepare()

    total, programs, faulty = Coverage(), 0, []
    seeds = range(options.seed, options.seed + options.programs)
    for seed, fault, coverage in sweep(seeds, options.seconds):
        programs += 1
        total.add(coverage)
        if fault:
            faulty.append(seed)
            print(f"seed {seed}: {fault.kind}: {fault.detail}", flush=True)
    summarize(total, programs)
    for seed in faulty[: options.minify]:
        print(f"\nseed {seed}: {minified(seed, options.output / str(seed))}", flush=True)
    print(f"{len(faulty)} faults")
    return 1 if faulty else 0


if __name__ == "__main__":
    sys.exit(main())
