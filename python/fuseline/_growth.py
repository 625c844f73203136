"""Lets an operator that runs in PyTorch make a tensor larger, as by `out=` or `resize_`."""

from typing import Any

import torch
import torch.utils._pytree as pytree
from torch import fx

from fuseline._assignments import share_memory
from fuseline._importer import in_schema_order


def _resized(node: fx.Node) -> list[fx.Node]:
    """The operands that this call writes, and that may have other sizes afterwards."""
    target: Any = node.target
    if not isinstance(target, torch._ops.OpOverload):
        return []
    values = in_schema_order(target, node.args, node.kwargs)
    pairs = zip(target._schema.arguments, values, strict=True)
    written = pytree.tree_leaves([value for parameter, value in pairs if parameter.is_write])
    results = pytree.tree_leaves(node.meta.get("val"))
    return [
        operand
        for operand in written
        for result in results
        if isinstance(operand, fx.Node)
        and share_memory(operand.meta["val"], result)
        and str(operand.meta["val"].shape) != str(result.shape)
    ]


def make_growable(graph: fx.Graph) -> None:
    """Has PyTorch copy each tensor that it will resize, right after generated code has made it."""
    foreign = [node for node in graph.nodes if not node.meta.get("native", True)]
    for operand in [operand for node in foreign for operand in _resized(node)]:
        first = next(x for x in graph.nodes if share_memory(x.meta.get("val"), operand.meta["val"]))
        if first.op != "call_function" or not first.meta["native"]:
            continue
        with graph.inserting_after(first):
            copy = graph.call_function(torch.clone, (first,))
        copy.meta = {**first.meta, "native": False}
        first.replace_all_uses_with(copy)
        copy.args = (first,)
