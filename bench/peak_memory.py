"""Measures the peak memory of `fuseline run`, beside 1.3 x the packed weights + arena + 100 MB.

usage: peak_memory.py [NAME ...] [--command build/dev/fuseline] [--threads 2]
"""

import argparse
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

MEGABYTE = 1e6


def save_workloads(names: list[str], folder: str) -> None:
    import fuseline
    import workloads

    models = [name for name, (group, _) in workloads.WORKLOADS.items() if group == "models"]
    for name in names or models:
        fuseline.capture(*workloads.build(name)).save(f"{folder}/{name}.ir")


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

    with tempfile.TemporaryDirectory() as folder:
        # A child's peak starts at its parent's, so PyTorch stays out of this process.
        saver = multiprocessing.Process(target=save_workloads, args=(args.names, folder))
        saver.start()
        saver.join()
        if saver.exitcode != 0:
            sys.exit(1)

        print("| MB | File | Packed | Arena | Peak | Bound |\n|---|--:|--:|--:|--:|--:|")
        for path in sorted(Path(folder).glob("*.ir")):
            command = [args.command, "run", str(path), "--threads", args.threads]
            output, peak = run(command, path.with_suffix(".kernels"))
            arena, packed = map(int, re.findall(r"(\d+) bytes of", output))
            file = path.with_suffix(".safetensors")
            stored = file.stat().st_size if file.exists() else 0
            figures = stored, packed, arena, peak, 1.3 * packed + arena + 100 * MEGABYTE
            cells = [f"`{path.stem}`", *(f"{figure / MEGABYTE:.0f}" for figure in figures)]
            print("| " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    main()
