"""Measures the memory of a model, beside 1.3 x the packed weights + arena + 100 MB.

That is the peak of `fuseline run`, and what Python has gained once it holds only the program.

usage: peak_memory.py [NAME ...] [--command build/dev/fuseline] [--threads 2]
"""

import argparse
import ctypes
import gc
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from results import Table

MEGABYTE = 1e6
COLUMNS = "File", "Packed", "Arena", "Command", "Python", "Bound"


def save_workloads(names: list[str], folder: str) -> None:
    import fuseline
    import workloads

    for name in names or workloads.chosen(["models"])["models"]:
        fuseline.capture(*workloads.build(name)).save(f"{folder}/{name}.ir")


def growth_in_python(name: str, threads: int) -> int:
    """The bytes that stay resident for a compiled module, after its model is deleted."""
    import torch

    import fuseline
    import workloads

    def resident() -> int:
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")

    # Imports and PyTorch's own start are not the program's.
    workloads.build(name)
    fuseline.compile(torch.nn.Linear(8, 8), (torch.ones(2, 8),))
    before = resident()
    model, inputs = workloads.build(name)
    program = fuseline.compile(model, threads=threads)
    program(*inputs)
    del model
    return resident() - before


def run(command: list[str], cache: Path) -> tuple[str, int]:
    """The command's output, and the most bytes that it had resident."""
    environment = {**os.environ, "FUSELINE_CACHE_DIR": str(cache)}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        sys.exit(f"{' '.join(command)} failed")
    return output, usage.ru_maxrss * 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="workloads; by default the group `models`")
    parser.add_argument("--command", default=str(Path(__file__).parents[1] / "build/dev/fuseline"))
    parser.add_argument("--threads", default="2")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder, Table("memory", "MB") as table:
        # A child's peak starts at its parent's, so PyTorch stays out of this process.
        saver = multiprocessing.Process(target=save_workloads, args=(args.names, folder))
        saver.start()
        saver.join()
        if saver.exitcode != 0:
            sys.exit(1)

        for path in sorted(Path(folder).glob("*.ir")):
            command = [args.command, "run", str(path), "--threads", args.threads]
            output, peak = run(command, path.with_suffix(".kernels"))
            arena, packed = map(int, re.findall(r"(\d+) bytes of", output))
            file = path.with_suffix(".safetensors")
            stored = file.stat().st_size if file.exists() else 0
            with multiprocessing.Pool(1) as pool:
                growth = pool.apply(growth_in_python, (path.stem, int(args.threads)))
            figures = stored, packed, arena, peak, growth, 1.3 * packed + arena + 100 * MEGABYTE
            megabytes = (figure / MEGABYTE for figure in figures)
            table.add(f"`{path.stem}`", dict(zip(COLUMNS, megabytes, strict=True)))


if __name__ == "__main__":
    main()
