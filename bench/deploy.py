"""Exports workloads, builds them, links each into a C program, and checks that against eager.

Then it measures the library's size, its speed beside the JIT's on the same instruction set, and the
time to its first result beside creating an ONNX Runtime session and running it.

usage: deploy.py [NAME ...] [--cpus avx2] [--threads 2] [--rounds 7] [--folder FOLDER]
"""

import argparse
import multiprocessing
import os
import re
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime as ort

from results import Cell, Table

LENGTHS = {"minilm": (32, 7, 200)}  # One library serves them all.
UNITS = {"us": 1e-6, "ms": 1e-3, "s": 1}
SECONDS = 0.15


@dataclass
class Case:
    """One call of a workload, whose files are in `folder`."""

    folder: Path
    length: int | None

    def file(self, name: str) -> Path:
        return self.folder / f"{self.length}-{name}"

    def inputs(self) -> list[Path]:
        return sorted(self.folder.glob(f"{self.length}-input*.npy"))

    def command(self, cpu: str, threads: int, seconds: float) -> list[str]:
        return list(map(str, (self.folder / cpu / "deploy", threads, seconds, self.length or 0)))

    def run(self, cpu: str, threads: int, seconds: float) -> bytes:
        with self.file("inputs.raw").open("rb") as inputs:
            return subprocess.check_output(self.command(cpu, threads, seconds), stdin=inputs)


def export(name: str, cases: list[Case]) -> None:
    import torch

    import workloads
    from engines import Setup, onnx_file

    module, example = workloads.build(name)
    folder, shapes = cases[0].folder, None
    folder.mkdir(parents=True)
    if name in LENGTHS:
        shapes = (({1: torch.export.Dim("length", min=1, max=512)},) * len(example),)
    exported = torch.export.export(module, example, dynamic_shapes=shapes)
    torch.export.save(exported, folder / "model.pt2")
    (folder / "names").write_text(" ".join(exported.graph_signature.user_inputs))
    onnx_file(Setup(module, example, 1, str(folder)))
    for case in cases:
        inputs = [x.repeat(1, 16)[:, : case.length] if case.length else x for x in example]
        for index, tensor in enumerate(inputs):
            np.save(case.file(f"input{index}.npy"), tensor.numpy())
        case.file("inputs.raw").write_bytes(b"".join(x.numpy().tobytes() for x in inputs))
        np.save(case.file("eager.npy"), module(*inputs).numpy())


def build(command: str, folder: Path, cpu: str) -> None:
    out, source = folder / cpu, Path(__file__).with_suffix(".c")
    words = [command, "build", folder / "model.pt2", "-o", out, "--cpu", cpu]
    report = subprocess.check_output(words)
    libraries = [out / "libmodel.a", "-lm", "-pthread"]
    subprocess.run(["cc", "-O2", "-I", out, source, *libraries, "-o", out / "deploy"], check=True)
    (out / "report").write_bytes(report)


def jit_seconds(command: str, case: Case, cpu: str, threads: int) -> float:
    names = (case.folder / "names").read_text().split()
    words = [command, "bench", case.folder / "model.pt2", f"--threads={threads}"]
    words += [f"--input={name}={path}" for name, path in zip(names, case.inputs(), strict=True)]
    environment = {**os.environ, "FUSELINE_ISA": cpu}
    text = subprocess.check_output([*words, f"--seconds={SECONDS}"], env=environment, text=True)
    number, unit = re.findall(r"([\d.]+) (\w+) per call", text)[0]
    return float(number) * UNITS[unit]


def program_start(case: Case, cpu: str, threads: int) -> float:
    """From starting the process to reading the first byte of its result."""
    reader, writer = os.pipe()
    files = [
        (os.POSIX_SPAWN_OPEN, 0, case.file("inputs.raw"), os.O_RDONLY, 0),
        (os.POSIX_SPAWN_DUP2, writer, 1),
    ]
    words = case.command(cpu, threads, 0)
    start = time.perf_counter()
    child = os.posix_spawn(words[0], words, {}, file_actions=files)
    os.close(writer)
    assert os.read(reader, 1)
    seconds = time.perf_counter() - start
    with open(reader, "rb") as rest:
        rest.read()
    os.waitpid(child, 0)
    return seconds


def session_starts(case: Case, threads: int) -> list[float]:
    """The first and the second session of a process that has already loaded ONNX Runtime."""
    values, times = list(map(np.load, case.inputs())), []
    for _ in range(2):
        start = time.perf_counter()
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 3
        session = ort.InferenceSession(case.folder / "model.onnx", options)
        session.run(None, dict(zip((x.name for x in session.get_inputs()), values, strict=True)))
        times.append(time.perf_counter() - start)
        del session
    return times


def start_up(case: Case, cpu: str, threads: int, rounds: int) -> list[float]:
    times = []
    for _ in range(rounds):
        with multiprocessing.get_context("spawn").Pool(1) as fresh:
            theirs = fresh.apply(session_starts, (case, threads))
        times.append([program_start(case, cpu, threads), *theirs])
    return list(np.min(times, axis=0))


def measure(args: argparse.Namespace, case: Case, cpu: str, is_first: bool) -> dict[str, Cell]:
    want = np.load(case.file("eager.npy")).ravel()
    got = np.frombuffer(case.run(cpu, args.threads, 0), want.dtype)
    error = np.abs(got - want).max() / np.abs(want).max()
    assert error < 1e-4, error

    built, jit = [], []
    for _ in range(args.rounds):
        built.append(float(case.run(cpu, args.threads, SECONDS)))
        jit.append(jit_seconds(args.command, case, cpu, args.threads))
    cells: dict[str, Cell] = {"Built, µs": min(built) * 1e6, "JIT, µs": min(jit) * 1e6}
    columns = ["Beyond its weights, KB", "Start, ms", "ONNX Runtime's", "Its second", "Lead"]
    if not is_first:
        return cells | dict.fromkeys(columns)

    report = (case.folder / cpu / "report").read_text()
    weights = int(re.findall(r"(\d+) bytes of weights", report)[0])
    rest = (case.folder / cpu / "libmodel.so").stat().st_size - weights
    ours, first, second = start_up(case, cpu, args.threads, args.rounds)
    figures = rest / 1e3, ours * 1e3, first * 1e3, second * 1e3, first / ours
    return cells | dict(zip(columns, figures, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", default=["policy_mlp", "audio_tcn", "resnet18", "minilm"]
    )
    parser.add_argument("--command", default=str(Path(__file__).parents[1] / "build/dev/fuseline"))
    parser.add_argument("--cpus", default="avx2", help="with commas between them")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--folder", help="keeps the exports and the libraries for the next time")
    args = parser.parse_args()

    with (
        tempfile.TemporaryDirectory() as scratch,
        Table("deploy", "Model", ("onnxruntime",)) as table,
    ):
        for name in args.names:
            folder = Path(args.folder or scratch, name)
            cases = [Case(folder, length) for length in LENGTHS.get(name, [None])]
            if not folder.exists():
                export(name, cases)
            for cpu in args.cpus.split(","):
                if not (folder / cpu / "report").exists():
                    build(args.command, folder, cpu)
                for case in cases:
                    label = f"`{name}`" + (f", {case.length} tokens" if case.length else "")
                    table.add(f"{label}, `{cpu}`", measure(args, case, cpu, case is cases[0]))


if __name__ == "__main__":
    main()
