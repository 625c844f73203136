"""Times parsing plus CSE on long graphs, beside TorchScript's, and prints a table.

usage: graph_passes.py [--nodes 100000] [--rounds 5]

Each measurement is CPU time in a fresh process, so none runs on memory that another has freed.
"""

import argparse
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

from results import Table


def graph_text(nodes: int, writes: bool) -> str:
    """A chain in steps of ten nodes, of which two repeat others and one may be a write."""
    lines = ["graph(%v0 : Tensor, %y : Tensor):", "  %one : int = prim::Constant[value=1]()"]
    for start in range(0, nodes, 10):
        v = [f"%v{start + index}" for index in range(11)]
        calls = [
            f"sin({v[0]})",
            f"sin({v[0]})",
            f"mul({v[1]}, %y)",
            f"mul({v[2]}, %y)",
            f"add({v[3]}, {v[4]}, %one)",
            f"t({v[5]})",
            f"{'relu_' if writes else 'relu'}({v[6]})",
            f"cos({v[5]})",
            f"sub({v[8]}, {v[7]}, %one)",
            f"tanh({v[9]})",
        ]
        lines += [f"  {v[index]} : Tensor = aten::{call}" for index, call in enumerate(calls, 1)]
    return "\n".join([*lines, f"  return ({v[10]})", ""])


def measure(engine: str, nodes: int, writes: bool) -> tuple[float, int]:
    """The seconds, and the nodes that are left."""
    if engine == "torch":
        import torch

        parse, cse = torch._C.parse_ir, torch._C._jit_pass_cse
    else:
        import fuseline

        parse, cse = fuseline.parse, fuseline.passes.cse
    cse(parse(graph_text(10, writes)))  # Builds the operator table.
    text = graph_text(nodes, writes)

    start = time.process_time()
    graph = parse(text)
    cse(graph)
    seconds = time.process_time() - start
    return seconds, len(list(graph.nodes() if engine == "torch" else graph.nodes))


def best(rounds: int, engine: str, nodes: int, writes: bool) -> tuple[float, int]:
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        return min(pool.submit(measure, engine, nodes, writes).result() for _ in range(rounds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--nodes", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    nodes, rounds = options.nodes, options.rounds

    with Table("graph passes", "ms") as table:
        for label, writes in ("No writes", False), ("A write in every ten nodes", True):
            ours, left = best(rounds, "fuseline", nodes, writes)
            assert left == nodes * 8 // 10 + 1, "CSE missed a repeated node"
            theirs, _ = best(rounds, "torch", nodes, writes)
            large, _ = best(rounds, "fuseline", 10 * nodes, writes)
            cells = {f"TorchScript, {nodes:,} nodes": theirs * 1e3, "Fuseline": ours * 1e3}
            cells |= {"Lead": theirs / ours, f"Fuseline, {10 * nodes:,} nodes": large * 1e3}
            table.add(label, cells)


if __name__ == "__main__":
    main()
