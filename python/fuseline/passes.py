"""Passes on a graph. Each edits it in place, and returns whether it changed anything."""

from fuseline._core import Graph, run_pass

__all__ = ["cse", "dce", "fold_constants", "infer_types", "move_across_cat", "optimize"]


def infer_types(graph: Graph) -> bool:
    """Types each value from the inputs' types, and makes constants of the sizes then known."""
    return run_pass("infer_types", graph)


def fold_constants(graph: Graph) -> bool:
    """Replaces pure operators on constants by their results."""
    return run_pass("fold_constants", graph)


def cse(graph: Graph) -> bool:
    """Merges pure operators that have the same inputs."""
    return run_pass("cse", graph)


def dce(graph: Graph) -> bool:
    """Removes the nodes that have no effect and whose results are unused."""
    return run_pass("dce", graph)


def move_across_cat(graph: Graph) -> bool:
    """Moves element-wise operators of one tensor from the result of a cat onto its inputs."""
    return run_pass("move_across_cat", graph)


def optimize(graph: Graph) -> bool:
    """All of the others, in the order that the compiler runs them."""
    return run_pass("optimize", graph)
