"""Splits AOTAutograd's joint graph into the forward and the backward pass."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import fx

from fuseline import _torch_private as private
from fuseline._aten import memory_of

_aten = torch.ops.aten


def _memories(nodes: Iterable[Any]) -> set[object]:
    return {memory_of(node.meta.get("val")) for node in nodes if isinstance(node, fx.Node)} - {None}


def _saved_by_eager(joint: fx.Graph) -> set[object]:
    """The memory that the backward pass, or a checkpoint, reads when nothing else is recomputed."""
    readers = [
        node
        for node in joint.nodes
        if node.op == "call_function"
        and (node.meta.get("partitioner_tag") == "is_backward" or private.must_recompute(node))
    ]
    return _memories(given for node in readers for given in node.all_input_nodes)


def partition(
    joint: fx.GraphModule, inputs: Any, *, num_fwd_outputs: int, **options: Any
) -> tuple[fx.GraphModule, fx.GraphModule]:
    """The minimum cut, with copies of the saved tensors that may change before they are read.

    The cut saves whatever is cheapest to recompute from. That may be memory that the forward pass
    itself overwrites, or an input or a result that eager does not save, and so lets others write.
    """
    protected = _saved_by_eager(joint.graph)
    forward, backward = private.min_cut(joint, inputs, num_fwd_outputs=num_fwd_outputs, **options)
    graph, output = forward.graph, forward.graph.output_node()
    results: Any = list(output.args[0])
    writes = list(graph.find_nodes(op="call_function", target=_aten.copy_.default))
    visible = _memories([*graph.find_nodes(op="placeholder"), *results[:num_fwd_outputs]])
    endangered = _memories(write.args[0] for write in writes) | (visible - protected)

    for place, saved in list(enumerate(results))[num_fwd_outputs:]:
        if not _memories([saved]) & endangered:
            continue
        # The graph is functional but for its last nodes, which write the inputs.
        with graph.inserting_before(next((x for x in writes if x > saved), output)):
            results[place] = graph.call_function(_aten.clone.default, (saved,))
        with saved.meta["val"].fake_mode:
            results[place].meta = {**saved.meta, "val": saved.meta["val"].clone()}
    output.args = (tuple(results),)
    forward.recompile()
    return forward, backward
