"""Runs PyTorch's own operator samples (OpInfo) through Fuseline, and prints a scoreboard.

An operator, or its in-place variant, is `native` if each sample gives what eager gives: the values,
dtypes and strides of the results and of the inputs afterwards, and which of them share memory. It
is `fallback` if that takes PyTorch's help, and `refused` if Fuseline says that it is unsupported.
Otherwise it is `WRONG`, which makes the exit status 1.
"""

import argparse
import collections
import itertools
import logging
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import fuseline
from fuseline._dynamo.backend import backend

sys.path += [str(Path(__file__).resolve().parents[1] / each) for each in ("bench", "tests/helpers")]
from results import Table
from support import TOLERANCES, sharing

VERDICTS = ["skipped", "native", "fallback", "refused", "WRONG"]
WIDER = {dtype: torch.promote_types(dtype, torch.float64) for dtype in TOLERANCES}
UNINITIALISED = ("empty", "resize")

# Given too few rows, eager resizes the first one's target, and reads past the second one's memory.
NOT_ON_SELECTIONS = ("addbmm in place", "nn.functional.multi_margin_loss")

Function = Callable[..., Any]


class Source(str):
    """A name that stays bare in the text of a container."""

    __repr__ = str.__str__


def as_function(operator: Function, sample: Any) -> tuple[Function, list[torch.Tensor]]:
    """The sample as a function of its tensors alone, with nothing else for Dynamo to trace."""
    leaves, structure = tree_flatten(((sample.input, *sample.args), sample.kwargs))
    named = {Source(f"leaf{place}"): leaf for place, leaf in enumerate(leaves)}
    tensors = {name: leaf for name, leaf in named.items() if isinstance(leaf, torch.Tensor)}
    args, kwargs = tree_unflatten(named, structure)
    scope = {"operator": operator, "torch": torch, **{f"{name}": x for name, x in named.items()}}
    function = eval(f"lambda {', '.join(tensors)}: operator(*{args!r}, **{kwargs!r})", scope)
    return function, list(tensors.values())


class DrawWatcher(TorchDispatchMode):
    """Watches each operator, because OpInfo restores the generator around a whole sample."""

    drew = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before = torch.get_rng_state()
        result = func(*args, **(kwargs or {}))
        self.drew |= not torch.equal(before, torch.get_rng_state())
        return result


def is_repeatable(function: Function, tensors: list[torch.Tensor]) -> bool:
    """False for samples that draw random numbers, or that eager itself rejects."""
    try:
        with DrawWatcher() as watcher:
            function(*map(torch.clone, tensors))
    except Exception:
        return False
    return not watcher.drew


def is_strided(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided


class Outcome:
    """All that a caller can see after a call on copies of `tensors`."""

    def __init__(self, function: Function, tensors: list[torch.Tensor]) -> None:
        inputs = [tensor.clone() for tensor in tensors]
        results = tree_leaves(function(*inputs))
        strided = [*filter(is_strided, results)]
        self.values = [*results, *inputs]
        self.strides = [x.squeeze().stride() for x in [*strided, *inputs] if x.numel() > 0]
        self.sharing = sharing(strided, inputs)


def assert_close(got: Any, want: Any) -> None:
    dtype = want.dtype.to_real() if isinstance(want, torch.Tensor) else None
    rtol, atol = TOLERANCES.get(dtype, (0, 0))
    torch.testing.assert_close(got, want, rtol=rtol, atol=atol, equal_nan=True)


def is_as_accurate(got: Any, want: Any, exact: Any) -> bool:
    """Whether each element is within the tolerance of `exact`, or of eager's greatest error."""
    if not (is_strided(want) and want.dtype in WIDER and exact.dtype == WIDER[want.dtype]):
        return False
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return False
    rtol, atol = TOLERANCES[want.dtype]
    error = (want - exact).abs().nan_to_num(0, 0, 0).max().item()
    is_near = torch.isclose(got.to(exact.dtype), exact, rtol, max(atol, error), equal_nan=True)
    return bool((is_near | torch.isclose(got, want, rtol, atol, equal_nan=True)).all())


def compare(got: Outcome, function: Function, tensors: list[torch.Tensor]) -> None:
    """Where the values differ from eager's, the same call in float64 decides."""
    want = Outcome(function, tensors)
    for place, (ours, theirs) in enumerate(zip(got.values, want.values, strict=True)):
        try:
            assert_close(ours, theirs)
        except AssertionError:
            wide = [x.to(WIDER.get(x.dtype, x.dtype)) for x in tensors]
            if not is_repeatable(function, wide):
                raise
            if not is_as_accurate(ours, theirs, Outcome(function, wide).values[place]):
                raise
    assert got.strides == want.strides, f"the strides are {got.strides}, not {want.strides}"
    assert got.sharing == want.sharing, f"memory is shared as {got.sharing}, not {want.sharing}"


def run_directly(function: Function, tensors: list[torch.Tensor]) -> Outcome | None:
    return Outcome(fuseline.compile(function), tensors)


def run_by_dynamo(function: Function, tensors: list[torch.Tensor]) -> Outcome | None:
    """None if Dynamo hands the backend nothing."""
    graphs = []

    def counting(graph: torch.fx.GraphModule, inputs: list[Any]) -> Function:
        graphs.append(graph)
        return backend(graph, inputs)

    torch.compiler.reset()
    outcome = Outcome(torch.compile(function, backend=counting), tensors)
    return outcome if graphs else None


def run_on_selections(function: Function, tensors: list[torch.Tensor]) -> Outcome | None:
    """A mask selects the rows of the tensors, so that their number depends on the data. Selections
    of some, one and none of them are judged here, and one program serves them all."""
    rows = tensors[0].shape[:1] if tensors else ()

    def selecting(mask: torch.Tensor, *given: torch.Tensor) -> Any:
        return function(*(x[mask] if x.shape[:1] == rows else x for x in given))

    if not rows or not rows[0]:
        return None
    program, places = fuseline.compile(selecting), torch.arange(rows[0])
    for mask in places >= 0, places % 3 != 1, places == 0, places < 0:
        if is_repeatable(selecting, [mask, *tensors]):
            compare(Outcome(program, [mask, *tensors]), selecting, [mask, *tensors])
    return Outcome(function, tensors)


INTERFACES = {
    "fuseline.compile": run_directly,
    "torch.compile": run_by_dynamo,
    "masks": run_on_selections,
}


def judge(operator: Function, sample: Any, interface: str) -> tuple[str, str]:
    """The verdict on one sample, and what there is to say about it."""
    function, tensors = as_function(operator, sample)
    if not all(map(is_strided, tensors)) or not is_repeatable(function, tensors):
        return "skipped", ""
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.filterwarnings("always", "Fuseline")
            got = INTERFACES[interface](function, tensors)
        if got is None:
            return "skipped", ""
        compare(got, function, tensors)
    except fuseline.Unsupported as error:
        return "refused", str(error)
    except Exception as error:
        shapes = [tuple(x.shape) for x in tensors]
        return "WRONG", f"{shapes} {type(error).__name__}: {error}"
    helped = [text for each in caught if (text := str(each.message)).startswith("Fuseline")]
    return ("fallback", helped[0]) if helped else ("native", "")


def variants(ops: list[Any], dtype: torch.dtype) -> Iterator[tuple[str, Function, list[Any]]]:
    """Each operator and each in-place variant, with its name and its samples."""
    for op in ops:
        if dtype not in op.supported_dtypes("cpu") or any(w in op.name for w in UNINITIALISED):
            continue
        torch.manual_seed(0)
        samples = list(itertools.islice(op.sample_inputs("cpu", dtype), 200))
        yield op.full_name, op.op, samples
        if op.inplace_variant:
            fitting = [sample for sample in samples if not sample.broadcasts_input]
            yield f"{op.full_name} in place", op.inplace_variant, fitting


def sweep(ops: list[Any], dtype: torch.dtype, count: int, interface: str) -> dict[str, int]:
    """Judges `count` samples of each operator, spread from its last one back."""
    totals: collections.Counter[str] = collections.Counter()
    for name, operator, samples in variants(ops, dtype):
        if interface == "masks" and name in NOT_ON_SELECTIONS:
            continue
        spread = samples[:: -max(1, len(samples) // count)][:count]
        verdicts = [judge(operator, sample, interface) for sample in spread] or [("skipped", "")]
        verdict, why = max(verdicts, key=lambda pair: VERDICTS.index(pair[0]))
        totals[verdict] += 1
        if why:
            print(f"{verdict:9}{name}: {' '.join(why.split())[:300]}", flush=True)
    return totals


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="of operators; by default all")
    parser.add_argument("--dtypes", default="float32", help="with commas between them")
    parser.add_argument("--through", choices=INTERFACES, help="by default all")
    parser.add_argument("--samples", type=int, default=3, help="for each operator")
    parser.add_argument("--every", type=int, default=1, help="takes one operator in this many")
    options = parser.parse_args()
    ops = [op for op in op_db if op.name in options.names or not options.names]
    if unknown := set(options.names) - {op.name for op in ops}:
        parser.error(f"OpInfo has no {', '.join(sorted(unknown))}")

    warnings.simplefilter("ignore")
    logging.disable()
    wrong = 0
    interfaces = [options.through] if options.through else INTERFACES
    turns = itertools.count()
    for interface in interfaces:
        with Table(f"opinfo {interface}", f"`{interface}`") as table, torch.no_grad():
            for name in options.dtypes.split(","):
                chosen = ops[next(turns) % options.every :: options.every]
                totals = sweep(chosen, getattr(torch, name), options.samples, interface)
                table.add(f"`{name}`", {each.title(): totals[each] for each in VERDICTS})
                wrong += totals["WRONG"]
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
