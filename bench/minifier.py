"""Minifies the same failures in graphs of 2,000 nodes with Fuseline and with functorch.

usage: minifier.py [--nodes 2000] [--rounds 1] [FAILURE ...]

Both get the same FX module, inputs and test, keep the inputs' sizes, and print nothing.
"""

import argparse
import contextlib
import gc
import io
import random
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._functorch.fx_minifier import minifier as functorch_minifier

from fuseline.fx import minifier as fuseline_minifier
from results import Table

aten = torch.ops.aten
Fails = Callable[[fx.GraphModule, list[torch.Tensor]], bool]


def haystack(nodes: int, needles: dict[float, list[Any]]) -> fx.GraphModule:
    """A chain with skips, in which each run of `needles` stands at its fraction of the length."""
    graph, choice = fx.Graph(), random.Random(1).choice
    values = [graph.placeholder("x"), graph.placeholder("y")]
    planted = {int(place * nodes) // 2: run for place, run in needles.items()}
    for step in range(nodes // 2):
        operands = values[-1], choice(values[-8:])
        value = graph.call_function(choice([aten.add.Tensor, aten.mul.Tensor]), operands)
        for target in planted.get(step, []):
            value = graph.call_function(target, (value,))
        values.append(graph.call_function(aten.tanh.default, (value,)))
    graph.output((values[-1],))
    return fx.GraphModule({}, graph)


def contains(*targets: Any) -> Fails:
    return lambda module, inputs: set(targets) <= {node.target for node in module.graph.nodes}


def makes_nan(module: fx.GraphModule, inputs: list[torch.Tensor]) -> bool:
    is_clean = not any(x.isnan().any() for x in inputs)
    return is_clean and any(x.isnan().any() for x in module(*inputs))


def is_miscompiled(module: fx.GraphModule, inputs: list[torch.Tensor]) -> bool:
    """A backend whose kernel for `neg(abs(x))` gives NaNs."""

    class Faulty(fx.Interpreter):
        def run_node(self, node: fx.Node) -> Any:
            source = node.args[0] if node.target is aten.neg.default else None
            if isinstance(source, fx.Node) and source.target is aten.abs.default:
                return self.env[source] * torch.nan
            return super().run_node(node)

    results = zip(Faulty(module).run(*inputs), module(*inputs), strict=True)
    return any(not torch.equal(got, want) for got, want in results)


SIN, COS, ERF = aten.sin.default, aten.cos.default, aten.erf.default
FAILURES: dict[str, tuple[dict[float, list[Any]], Fails]] = {
    "early_operator": ({0.13: [SIN]}, contains(SIN)),
    "middle_operator": ({0.6: [SIN]}, contains(SIN)),
    "late_operator": ({0.93: [SIN]}, contains(SIN)),
    "first_nan": ({0.45: [aten.exp.default, aten.neg.default, aten.log.default]}, makes_nan),
    "wrong_fusion": ({0.7: [aten.abs.default, aten.neg.default]}, is_miscompiled),
    "distant_pair": ({0.2: [COS], 0.8: [ERF]}, contains(COS, ERF)),
}


class Measurement(NamedTuple):
    cpu_seconds: float
    seconds: float
    queries: int
    nodes: int


def measure(minifier: Callable[..., Any], name: str, nodes: int) -> Measurement:
    needles, fails = FAILURES[name]
    torch.manual_seed(0)
    module, inputs = haystack(nodes, needles), [torch.randn(64, 64), torch.randn(64, 64)]
    queries = 0

    def counted(module: fx.GraphModule, inputs: list[torch.Tensor]) -> bool:
        nonlocal queries
        queries += 1
        return fails(module, inputs)

    gc.collect()  # Neither pays for the other's garbage.
    cpu_start, start = time.process_time(), time.perf_counter()
    with contextlib.redirect_stderr(io.StringIO()):
        small, left = minifier(module, inputs, counted, dump_state=quietly[minifier])
    times = time.process_time() - cpu_start, time.perf_counter() - start
    assert fails(small, left), "the result does not fail"
    return Measurement(*times, queries, len(small.graph.nodes))


# How each is told not to report its steps.
quietly = {fuseline_minifier: None, functorch_minifier: lambda module, inputs: None}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("failures", nargs="*", default=list(FAILURES), metavar="FAILURE")
    parser.add_argument("--nodes", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    torch.set_num_threads(1)  # Idle workers would spin, and count as CPU time.
    for minifier in quietly:
        measure(minifier, "first_nan", 20)  # Pays for imports.

    with Table("minifier", "Failure") as table:
        for name in options.failures:
            ours, theirs = (
                min(measure(minifier, name, options.nodes) for _ in range(options.rounds))
                for minifier in quietly
            )
            cells = {"Queries": ours.queries, "functorch's queries": theirs.queries}
            cells |= {"Seconds": ours.seconds, "functorch's seconds": theirs.seconds}
            cells |= {"Nodes left": ours.nodes, "functorch's nodes": theirs.nodes}
            table.add(f"`{name}`", cells)


if __name__ == "__main__":
    main()
