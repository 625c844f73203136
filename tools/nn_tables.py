"""Scripts the nn functions and modules of PyTorch's own test tables, and prints a scoreboard.

A case is `clean` if optimisation leaves no branch, loop or operator without a tensor, and `native`
if nothing runs in PyTorch. It has `failed` if one of six calls differs from TorchScript's, which
makes the exit status 1.
"""

import argparse
import collections
import copy
import functools
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.testing._internal import jit_metaprogramming_utils as tables

import fuseline

sys.path.append(str(Path(__file__).resolve().parents[1] / "bench"))
from results import Table

COUNTS = ["cases", "failed", "clean", "native", "ifs_loops", "non_tensor_ops"]


def rows() -> list[tuple[str, Callable[[], Any]]]:
    """Each name, and what makes its script and its inputs, or None if it has no script."""
    function, module = (
        tables.get_nn_functional_compiled_fn_and_inputs,
        tables.try_get_nn_module_compiled_mod_and_inputs,
    )
    return [
        *((row[0], functools.partial(function, *row)) for row in tables.get_nn_functional_tests()),
        *(
            (tables.get_nn_mod_test_name(**row), functools.partial(module, **row))
            for row in tables.get_all_nn_module_tests()
        ),
    ]


def saved(script: Any, folder: str) -> Path | None:
    try:
        script.save(str(path := Path(folder, "script.pt")))
    except RuntimeError:  # It calls Python.
        return None
    return path


def judge(name: str, script: Any, inputs: Any, folder: str | None) -> dict[str, int]:
    if (source := saved(script, folder) if folder else script) is None:
        return {}
    untouched = torch.get_rng_state()
    try:
        want = script(*copy.deepcopy(inputs))
    except Exception:  # PyTorch cannot run this row.
        return {}
    draws = not torch.equal(untouched, torch.get_rng_state())
    try:
        program = fuseline.compile(source)
        results = [program(*copy.deepcopy(inputs)) for _ in range(6)]
        if not draws:
            torch.testing.assert_close(results, [want] * 6, equal_nan=True)
    except Exception as error:
        print(f"{name}: {type(error).__name__}: {' '.join(str(error).split())[:200]}")
        return {"cases": 1, "failed": 1}
    left = fuseline.complexity(program.graph)
    if any(left) or program.fallbacks:
        print(f"{name}: {left}, fallbacks {program.fallbacks}")
    return {"cases": 1, "clean": not any(left), "native": not program.fallbacks, **left._asdict()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="of rows; by default all")
    parser.add_argument("--every", type=int, default=1, help="takes one row in this many")
    parser.add_argument("--saved", action="store_true", help="reads each from its .pt file")
    options = parser.parse_args()

    warnings.simplefilter("ignore")
    torch.set_default_dtype(torch.float64)
    totals: collections.Counter[str] = collections.Counter()
    with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        for name, make in rows()[:: options.every]:
            if (name in options.names or not options.names) and (case := make()):
                totals.update(judge(name, *case, folder if options.saved else None))
    with Table("saved nn tables" if options.saved else "nn tables", "Scripts") as table:
        table.add("files" if options.saved else "objects", {key: totals[key] for key in COUNTS})
    return 1 if totals["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
