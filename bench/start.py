"""Times what a new process waits for, from a loaded module to results, with PyTorch imported.

`first` runs from before `import fuseline` to the first result. `sizes` is the time of 30 more
calls, each with other sizes. A cold run has an empty kernel cache, and the warm run follows it.
"""

import argparse
import concurrent.futures
import multiprocessing
import os
import statistics
import tempfile
import time

import torch

import workloads
from results import Table

NAMES = ["policy_mlp", "minilm", "resnet50", "bert_base"]
RUNS = ["eager", "cold", "warm"]


def resized(tensor: torch.Tensor, step: int) -> torch.Tensor:
    """A batch of 1 to 3. Token ids also get a length from 7 up."""
    batch = torch.cat([tensor[:1]] * (1 + step % 3))
    return batch if batch.is_floating_point() else batch.repeat(1, 2)[:, : 7 + step].contiguous()


@torch.no_grad()
def measure(name: str, run: str, cache: str, threads: int) -> tuple[float, float]:
    os.environ["FUSELINE_CACHE_DIR"] = cache
    torch.set_num_threads(threads)
    function, inputs = workloads.build(name)
    calls = [[resized(tensor, step) for tensor in inputs] for step in range(30)]
    start = time.perf_counter()
    if run != "eager":
        import fuseline

        function = fuseline.compile(function, inputs, threads=threads, strict=True)
    function(*inputs)
    first = time.perf_counter()
    for call in calls:
        function(*call)
    return first - start, time.perf_counter() - first


def in_new_process(*arguments: object) -> tuple[float, float]:
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    with Table("start", "Seconds") as table:
        for name in options.names:
            times: dict[str, list[tuple[float, float]]] = {run: [] for run in RUNS}
            for _ in range(options.rounds):
                with tempfile.TemporaryDirectory() as cache:
                    for run in RUNS:
                        times[run].append(in_new_process(name, run, cache, options.threads))
            cells = {
                f"{figure}, {run}": statistics.median(pair[index] for pair in times[run])
                for index, figure in enumerate(["First", "Sizes"])
                for run in RUNS
            }
            table.add(f"`{name}`", cells)


if __name__ == "__main__":
    main()
