"""Passes on a graph. Each edits it in place, and returns whether it changed anything."""

from fuseline._core import Graph, run_pass

__all__ = [
    "cse",
    "dce",
    "fold_constants",
    "hoist_invariants",
    "infer_types",
    "list_outputs_to_tuples",
    "lower_tuples",
    "move_across_cat",
    "optimize",
    "remove_output",
    "rewrite_idioms",
    "sort_before_unique",
    "specialize",
    "stack_in_place",
]


def specialize(graph: Graph) -> bool:
    """Decides branches, unrolls short loops and dissolves containers, from the inputs' types."""
    return run_pass("specialize", graph)


def rewrite_idioms(graph: Graph) -> bool:
    """Spells unbound tensors, counting loops and traced sizes in a way that holds for any sizes."""
    return run_pass("rewrite_idioms", graph)


def stack_in_place(graph: Graph) -> bool:
    """Makes a loop write rows of one tensor, where it appended to a list that is then stacked."""
    return run_pass("stack_in_place", graph)


def hoist_invariants(graph: Graph) -> bool:
    """Moves out of loops what gives the same result in each iteration, and cannot fail."""
    return run_pass("hoist_invariants", graph)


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
    """Removes unused nodes without effects, and writes that nothing reads."""
    return run_pass("dce", graph)


def move_across_cat(graph: Graph) -> bool:
    """Moves element-wise operators of one tensor from the result of a cat onto its inputs."""
    return run_pass("move_across_cat", graph)


def sort_before_unique(graph: Graph) -> bool:
    """Spells `unique` as a sort and a `unique_consecutive`, so that the sort runs only once."""
    return run_pass("sort_before_unique", graph)


def optimize(graph: Graph) -> bool:
    """All of the above, in the order that the compiler runs them."""
    return run_pass("optimize", graph)


def remove_output(graph: Graph, index: int) -> bool:
    """Removes output number `index`. What computed it stays, for `dce` to remove."""
    return run_pass(f"remove_output={index}", graph)


def list_outputs_to_tuples(graph: Graph) -> bool:
    """Returns a tuple in place of each list whose items are known and cannot change."""
    return run_pass("list_outputs_to_tuples", graph)


def lower_tuples(graph: Graph) -> bool:
    """Replaces tuples by their items: where they are read, through blocks, and in the outputs."""
    return run_pass("lower_tuples", graph)
