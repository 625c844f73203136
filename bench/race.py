"""Times Fuseline beside its peers, in turns within one process, and prints a table.

usage: race.py GROUP|NAME ... [--engines eager,fuseline] [--threads 2] [--batch 1]
"""

import argparse
import logging
import os
import statistics
import tempfile
import time
import warnings
from dataclasses import dataclass, field

import torch
from torch.utils._pytree import tree_leaves

import workloads
from engines import ENGINES, Call, Setup

ROUNDS, BURST_SECONDS = 7, 0.2

# A result further from eager's than this does not count. Fuseline is held to the stricter limit.
PEER_ERROR, OWN_ERROR = 1e-3, 2e-4


@dataclass
class Entry:
    call: Call
    first_seconds: float  # From the module to its first result, with cold caches.
    error: float
    bursts: list[float] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        return statistics.median(self.bursts)


def error(got: object, want: object) -> float:
    """The largest difference, relative to the largest reference value."""
    pairs = zip(tree_leaves(got), tree_leaves(want), strict=True)
    return max(
        float((torch.as_tensor(g).cdouble() - w.cdouble()).abs().max() / w.abs().max())
        for g, w in pairs
    )


def burst(call: Call, seconds: float) -> float:
    samples: list[float] = []
    end = time.perf_counter() + seconds
    while time.perf_counter() < end or len(samples) < 3:
        start = time.perf_counter()
        call()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples)


def settle() -> None:
    """Waits until the previous engine's workers have stopped spinning."""
    for _ in range(100):
        before = time.process_time()
        time.sleep(0.03)
        if time.process_time() - before < 0.003:
            return


def in_turns(calls: list[Call]) -> list[float]:
    """The median seconds of each call."""
    bursts: list[list[float]] = [[] for _ in calls]
    for _ in range(ROUNDS):
        for call, own in zip(calls, bursts, strict=True):
            settle()
            own.append(burst(call, BURST_SECONDS))
    return [statistics.median(own) for own in bursts]


def race(name: str, setup: Setup, engines: list[str]) -> dict[str, Entry]:
    want = setup.module(*setup.inputs)
    entries = {}
    for engine in engines:
        try:
            start = time.perf_counter()
            call = ENGINES[engine](setup)
            got = call()
            entries[engine] = Entry(call, time.perf_counter() - start, error(got, want))
            burst(call, BURST_SECONDS / 2)
        except Exception as failure:
            logging.error("%s on %s: %s", engine, name, " ".join(str(failure).split())[:100])
    for _ in range(ROUNDS):
        for entry in entries.values():
            settle()
            entry.bursts.append(burst(entry.call, BURST_SECONDS))
    return entries


def lead(entries: dict[str, Entry]) -> float:
    """How many times as fast as the fastest peer; 0 where Fuseline failed or is wrong."""
    ours = entries.get("fuseline")
    peers = [
        entry.seconds
        for entry in entries.values()
        if entry is not ours and entry.error < PEER_ERROR
    ]
    return min(peers) / ours.seconds if peers and ours and ours.error < OWN_ERROR else 0.0


def print_row(cells: list[str]) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("which", nargs="+", choices=[*workloads.GROUPS, *workloads.WORKLOADS])
    parser.add_argument("--engines", default=list(ENGINES), type=lambda text: text.split(","))
    parser.add_argument("--threads", default=2, type=int)
    parser.add_argument("--batch", default=1, type=int)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)

    print_row(["µs a call", *args.engines, "lead", "compile", "with capture", "Inductor's"])
    print_row(["---", *["--:"] * (len(args.engines) + 4)])
    leads: dict[str, list[float]] = {}
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = scratch  # So that every compilation is cold.
        os.environ["TORCHINDUCTOR_FREEZING"] = "1"
        for name, (group, _) in workloads.WORKLOADS.items():
            if name not in args.which and group not in args.which:
                continue
            os.environ["FUSELINE_CACHE_DIR"] = f"{scratch}/kernels of {name}"
            setup = Setup(*workloads.build(name, args.batch), args.threads, scratch)
            entries = race(name, setup, args.engines)
            leads.setdefault(group, []).append(lead(entries))
            times = [
                f"{entries[e].seconds * 1e6:.1f}" if e in entries else "failed"
                for e in args.engines
            ]
            firsts = [
                f"{entries[e].first_seconds:.2f} s" if e in entries else ""
                for e in ("fuseline", "inductor")
            ]
            print_row(
                [
                    f"`{name}`",
                    *times,
                    f"{leads[group][-1]:.2f}x",
                    f"{setup.compile_seconds * 1e3:.0f} ms",
                    *firsts,
                ]
            )

    for group, values in leads.items():
        if all(values):
            mean = statistics.geometric_mean(values)
            print(f"\n{group}: {mean:.2f}x in geometric mean, least {min(values):.2f}x")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    main()
