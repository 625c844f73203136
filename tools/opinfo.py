"""Runs PyTorch's own operator samples (OpInfo) through Fuseline, and prints a scoreboard.

An operator is `native` if each sample gives eager's values, dtypes and strides, and `fallback` if
that takes PyTorch's help. It is `refused` if Fuseline says that it is unsupported, `known` if it
differs for a reason that is listed here, and else `WRONG`, which makes the exit status 1.
"""

import argparse
import collections
import itertools
import logging
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import fuseline

VERDICTS = ["skipped", "native", "fallback", "known", "refused", "WRONG"]
TOLERANCES = {torch.float64: 1e-7, torch.float16: 1e-2, torch.bfloat16: 5e-2}
UNINITIALISED = ("empty", "resize")

# The legitimate differences: for an operator, the dtypes and the reason.
KNOWN: dict[str, tuple[str, str]] = {}


def as_function(op: Any, sample: Any) -> tuple[Callable[..., Any], list[torch.Tensor]]:
    """The sample as a function of its tensors alone."""
    leaves, structure = tree_flatten(((sample.input, *sample.args), sample.kwargs))
    slots = [slot for slot, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]

    def function(*tensors: torch.Tensor) -> Any:
        given = dict(zip(slots, tensors, strict=True))
        values = [given.get(slot, leaf) for slot, leaf in enumerate(leaves)]
        args, kwargs = tree_unflatten(values, structure)
        return op.op(*args, **kwargs)

    return function, [leaves[slot] for slot in slots]


class DrawWatcher(TorchDispatchMode):
    """Watches each operator, because OpInfo restores the generator around a whole sample."""

    drew = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before = torch.get_rng_state()
        result = func(*args, **(kwargs or {}))
        self.drew |= not torch.equal(before, torch.get_rng_state())
        return result


def is_repeatable(function: Callable[..., Any], tensors: list[torch.Tensor]) -> bool:
    """False for samples that draw random numbers, or that eager itself rejects."""
    try:
        with DrawWatcher() as watcher:
            function(*map(torch.clone, tensors))
    except Exception:
        return False
    return not watcher.drew


def strides_of(results: Any) -> list[tuple[int, ...]]:
    tensors = [x for x in tree_leaves(results) if isinstance(x, torch.Tensor) and x.numel() > 0]
    return [x.squeeze().stride() for x in tensors if x.layout == torch.strided]


def judge(op: Any, sample: Any, dtype: torch.dtype) -> tuple[str, str]:
    """The verdict on one sample, and what there is to say about it."""
    function, tensors = as_function(op, sample)
    if any(x.layout != torch.strided for x in tensors) or not is_repeatable(function, tensors):
        return "skipped", ""
    tolerance = TOLERANCES.get(dtype, 1e-4)
    want = function(*map(torch.clone, tensors))
    try:
        program = fuseline.compile(function)
        got = program(*map(torch.clone, tensors))
        torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance, equal_nan=True)
        assert strides_of(got) == strides_of(want), f"strides {strides_of(got)}, {strides_of(want)}"
    except fuseline.Unsupported as error:
        return "refused", str(error)
    except Exception as error:
        dtypes, reason = KNOWN.get(op.full_name, ("", ""))
        if (
            isinstance(error, AssertionError)
            and str(dtype).removeprefix("torch.") in dtypes.split()
        ):
            return "known", reason
        shapes = [tuple(x.shape) for x in tensors]
        return "WRONG", f"{shapes} {type(error).__name__}: {error}"
    return ("fallback", ", ".join(program.fallbacks)) if program.fallbacks else ("native", "")


def sweep(ops: list[Any], dtype: torch.dtype, count: int) -> collections.Counter[str]:
    """Judges `count` samples of each operator, spread from its last one back."""
    totals: collections.Counter[str] = collections.Counter()
    for op in ops:
        if dtype not in op.supported_dtypes("cpu") or any(w in op.name for w in UNINITIALISED):
            continue
        samples = list(itertools.islice(op.sample_inputs("cpu", dtype), 200))
        spread = samples[:: -max(1, len(samples) // count)][:count]
        verdicts = [judge(op, sample, dtype) for sample in spread] or [("skipped", "")]
        verdict, why = max(verdicts, key=lambda pair: VERDICTS.index(pair[0]))
        totals[verdict] += 1
        if why:
            print(f"{verdict:9}{op.full_name}: {' '.join(why.split())[:200]}", flush=True)
    return totals


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="of operators; by default all")
    parser.add_argument("--dtypes", default="float32", help="with commas between them")
    parser.add_argument("--samples", type=int, default=3, help="for each operator")
    parser.add_argument("--every", type=int, default=1, help="takes one operator in this many")
    options = parser.parse_args()
    ops = [op for op in op_db if op.name in options.names or not options.names]
    if unknown := set(options.names) - {op.name for op in ops}:
        parser.error(f"OpInfo has no {', '.join(sorted(unknown))}")

    warnings.simplefilter("ignore")
    logging.disable()
    wrong = 0
    for turn, name in enumerate(options.dtypes.split(",")):
        chosen = ops[turn % options.every :: options.every]
        with torch.no_grad():
            totals = sweep(chosen, getattr(torch, name), options.samples)
        print(f"{name}:", *(f"{verdict}={totals[verdict]}" for verdict in VERDICTS), flush=True)
        wrong += totals["WRONG"]
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
