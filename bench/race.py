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
from engines import ENGINES, TITLES, Call, Setup
from results import Cell, Table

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


def lead(entries: dict[str, Entry]) -> float | None:
    """How many times as fast as the fastest peer. Fuseline must not fail, or be wrong."""
    ours = entries.get("fuseline")
    if ours is None or not ours.error < OWN_ERROR:
        return None
    peers = [
        entry.seconds
        for entry in entries.values()
        if entry is not ours and entry.error < PEER_ERROR
    ]
    return min(peers) / ours.seconds if peers else None


def cells_of(setup: Setup, engines: list[str], entries: dict[str, Entry]) -> dict[str, Cell]:
    cells: dict[str, Cell] = {
        TITLES[engine]: entries[engine].seconds * 1e6 if engine in entries else "failed"
        for engine in engines
    }
    cells |= {"Lead": lead(entries), "Compile, s": setup.compile_seconds}
    if "inductor" in engines:
        cells["Inductor's, s"] = entries["inductor"].first_seconds if "inductor" in entries else ""
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("which", nargs="+", choices=[*workloads.GROUPS, *workloads.WORKLOADS])
    parser.add_argument("--engines", default=list(ENGINES), type=lambda text: text.split(","))
    parser.add_argument("--threads", default=2, type=int)
    parser.add_argument("--batch", default=1, type=int)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)

    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = scratch  # So that every compilation is cold.
        os.environ["TORCHINDUCTOR_FREEZING"] = "1"
        peers = tuple(each for each in ("onnxruntime", "openvino") if each in args.engines)
        for group, names in workloads.chosen(args.which).items():
            title = group if args.batch == 1 else f"{group} at batch {args.batch}"
            with Table(title, "µs a call", peers) as table:
                for name in names:
                    os.environ["FUSELINE_CACHE_DIR"] = f"{scratch}/kernels of {name}"
                    setup = Setup(*workloads.build(name, args.batch), args.threads, scratch)
                    entries = race(name, setup, args.engines)
                    table.add(f"`{name}`", cells_of(setup, args.engines, entries))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    main()
