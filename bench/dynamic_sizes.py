"""Times `minilm` over many batch sizes and lengths: with dynamic sizes, with a plan for each pair
of sizes, and in ONNX Runtime with dynamic axes.

usage: dynamic_sizes.py [--shapes 50] [--fixed 10] [--threads 2]
"""

import argparse
import contextlib
import functools
import io
import logging
import random
import statistics
import tempfile
import warnings
from collections.abc import Callable

import onnxruntime as ort
import torch
from torch.export import Dim

import fuseline
import workloads
from race import OWN_ERROR, PEER_ERROR, burst, error, settle
from results import Table

MOST_ROWS, LONGEST = 8, 128
ROUNDS, BURST_SECONDS = 3, 0.1

Inputs = tuple[torch.Tensor, torch.Tensor]


def make_inputs(rows: int, length: int) -> Inputs:
    """Token ids, and a mask under which the last row has the padding."""
    mask = torch.ones(rows, length, dtype=torch.int64)
    mask[-1, length - length // 6 :] = 0
    return torch.randint(1000, 30000, (rows, length)), mask


def onnxruntime(module: torch.nn.Module, threads: int, scratch: str) -> Callable[..., object]:
    path = f"{scratch}/model.onnx"
    axes = {0: Dim("batch"), 1: Dim("length", max=512)}
    with contextlib.redirect_stdout(io.StringIO()):
        torch.onnx.export(
            module, make_inputs(2, 32), path, dynamo=True, dynamic_shapes=((axes, axes),)
        )
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = ort.InferenceSession(path, options, ["CPUExecutionProvider"])
    names = [slot.name for slot in session.get_inputs()]
    return lambda *arrays: session.run(None, dict(zip(names, arrays, strict=True)))


def time_in_turns(calls: dict[str, Callable[[], object]]) -> dict[str, float]:
    bursts: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, call in calls.items():
            settle()
            bursts[name].append(burst(call, BURST_SECONDS))
    return {name: statistics.median(times) for name, times in bursts.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", default=50, type=int)
    parser.add_argument("--fixed", default=10, type=int, help="how many also get a fixed plan")
    parser.add_argument("--threads", default=2, type=int)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)

    module, _ = workloads.build("minilm")
    choices = random.Random(0)
    lengths = choices.sample(range(2, LONGEST + 1), args.shapes)
    batches = [make_inputs(choices.randint(1, MOST_ROWS), length) for length in lengths]
    program = fuseline.compile(module, threads=args.threads, strict=True)
    with tempfile.TemporaryDirectory() as scratch:
        peer = onnxruntime(module, args.threads, scratch)

    rows = []
    for index, inputs in enumerate(batches):
        calls: dict[str, Callable[[], object]] = {
            "dynamic": functools.partial(program, *inputs),
            "peer": functools.partial(peer, *(tensor.numpy() for tensor in inputs)),
        }
        # The first call of `program` has a fixed plan itself.
        if 0 < index <= args.fixed:
            fixed = fuseline.compile(module, threads=args.threads, strict=True)
            calls["fixed"] = functools.partial(fixed, *inputs)
        want = module(*inputs)
        for name, call in calls.items():
            limit = PEER_ERROR if name == "peer" else OWN_ERROR
            assert error(call(), want) < limit, f"{name} is wrong at {inputs[0].shape}"
        rows.append(time_in_turns(calls))

    print(f"{program.stats.compilations} compilations for {args.shapes} pairs of sizes")
    with Table("dynamic sizes", "Time with dynamic sizes", ("onnxruntime",)) as table:
        for name, label in ("fixed", "Over a fixed plan's"), ("peer", "Over ONNX Runtime's"):
            if ratios := [row["dynamic"] / row[name] for row in rows if name in row]:
                mean = statistics.geometric_mean(ratios)
                cells = {"Pairs of sizes": len(ratios), "Geometric mean": mean, "Most": max(ratios)}
                table.add(label, cells)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    with torch.no_grad():
        main()
