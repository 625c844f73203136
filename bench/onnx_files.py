"""Times ONNX files: PyTorch's exports beside their modules, and published ones beside ONNX Runtime.

usage: onnx_files.py published | GROUP|NAME ... [--threads 2]
"""

import argparse
import functools
import itertools
import logging
import tempfile
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from huggingface_hub import hf_hub_download

import fuseline
import workloads
from race import OWN_ERROR, error, in_turns
from results import Cell, Table

Feeds = dict[str, np.ndarray]


def exported(
    module: torch.nn.Module, inputs: tuple[torch.Tensor, ...], path: Path, is_new: bool
) -> bool:
    torch.backends.mha.set_fastpath_enabled(False)  # Neither exporter has that operator.
    try:
        if not path.exists():
            torch.onnx.export(module, inputs, path, dynamo=is_new, verbose=False)
    except torch.onnx.OnnxExporterError:
        return False
    finally:
        torch.backends.mha.set_fastpath_enabled(True)
    return True


def race_exports(name: str, threads: int, folder: Path) -> dict[str, Cell]:
    """The time of each exporter's file, over that of the compiled module."""
    module, inputs = workloads.build(name)
    own = fuseline.compile(module, inputs, threads=threads)
    cells: dict[str, Cell] = {}
    for exporter, is_new in ("TorchScript exporter", False), ("Dynamo exporter", True):
        path = folder / f"{name}_{is_new}.onnx"
        if not exported(module, inputs, path, is_new):
            cells[exporter] = "not exported"
            continue
        program = fuseline.compile(path, threads=threads)
        assert error(program(*inputs), module(*inputs)) < OWN_ERROR, f"{path.name} is wrong"
        times = in_turns([functools.partial(each, *inputs) for each in (own, program)])
        cells[exporter] = times[1] / times[0]
    return cells


def published() -> Iterator[tuple[str, str, dict[str, Feeds]]]:
    random = np.random.default_rng(0)

    def sentences(batch: int, length: int) -> Feeds:
        ids = random.integers(1000, 20000, (batch, length))
        return {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}

    def phonemes(count: int) -> Feeds:
        scales = np.array([0, 1, 0], np.float32)  # Without noise, both give the same speech.
        ids = random.integers(14, 60, (1, count))
        return {"input": ids, "input_lengths": np.array([count]), "scales": scales}

    texts = {f"{n}×{length}": sentences(n, length) for n, length in [(1, 13), (1, 120), (16, 50)]}
    for label, file in [("MiniLM", "model"), ("MiniLM, quantised", "model_quantized")]:
        yield label, hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}.onnx"), texts
    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    speech = {f"{count} phonemes": phonemes(count) for count in (23, 170)}
    yield "Piper", hf_hub_download("rhasspy/piper-voices", voice), speech


def race_published(table: Table, threads: int) -> None:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    for label, path, calls in published():
        session = onnxruntime.InferenceSession(path, options)
        start = time.perf_counter()
        program = fuseline.compile(path, threads=threads)
        for size, feeds in calls.items():
            got = program(**feeds)
            first = time.perf_counter() - start
            difference = error(got, torch.from_numpy(session.run(None, feeds)[0]))
            theirs, ours = in_turns(
                [functools.partial(session.run, None, feeds), functools.partial(program, **feeds)]
            )
            cells = {"ONNX Runtime": theirs * 1e3, "Fuseline": ours * 1e3, "Lead": theirs / ours}
            more = {"Difference": f"{difference:.0e}", "First call, s": first}
            table.add(f"{label}, {size}", cells | more)
            start = time.perf_counter()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    choices = ["published", *workloads.GROUPS, *workloads.WORKLOADS]
    parser.add_argument("which", nargs="+", choices=choices)
    parser.add_argument("--threads", default=2, type=int)
    parser.add_argument("--folder", type=Path, help="keeps the exported files for the next run")
    args = parser.parse_args()
    if "published" in args.which:
        with Table("onnx", "ms a call", ("onnxruntime",)) as table:
            race_published(table, args.threads)
    exports = Table("onnx exports", "Of the module's time")
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad(), exports:
        for name in itertools.chain(*workloads.chosen(args.which).values()):
            exports.add(f"`{name}`", race_exports(name, args.threads, args.folder or Path(scratch)))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    main()
