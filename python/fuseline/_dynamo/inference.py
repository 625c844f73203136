"""Takes a graph from Dynamo as it is, if autograd has no part in it.

AOTAutograd could take it too, but it removes writes as if no inputs overlapped, makes an update of
a cache copy all of it, and takes apart the operators that Fuseline knows as a whole.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from fuseline import _torch_private as private
from fuseline._aten import memory_of
from fuseline._dynamo.traced import Boxed


def _is_plain(node: fx.Node) -> bool:
    if isinstance(node.target, private.HigherOrderOperator):
        return node.target.name() in ("cond", "while_loop")
    has_out = node.kwargs.get("out") is not None
    return not (node.op == "call_module" or private.changes_mode(node.target) or has_out)


def is_plain_inference(nodes: list[fx.Node], inputs: Sequence[Any]) -> bool:
    """Whether the operators alone say what the graph does. `nodes` include its subgraphs'."""
    values = [*inputs, *(node.meta.get("example_value") for node in nodes)]
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    return (
        not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors))
        and not torch.is_autocast_enabled("cpu")
        and not any(map(private.is_wrapper_subclass, tensors))
        and all(map(_is_plain, nodes))
    )


def _views_of_inputs(module: fx.GraphModule) -> dict[int, bool]:
    """For each result that views an input, by its place, whether it is detached from that."""
    sources = [node for node in module.graph.nodes if node.op in ("placeholder", "get_attr")]
    inputs: list[Any] = [node.meta.get("example_value") for node in sources]
    base_of = {memory_of(x): x for x in inputs if memory_of(x) is not None}
    results: Any = module.graph.output_node().args[0]
    examples: list[Any] = [getattr(result, "meta", {}).get("example_value") for result in results]
    return {
        place: base_of[memory_of(example)].requires_grad and not example.requires_grad
        for place, example in enumerate(examples)
        if memory_of(example) in base_of and all(example is not x for x in inputs)
    }


def compile_inference(
    module: fx.GraphModule, compile: Callable[[fx.GraphModule], Boxed]
) -> Callable[..., Any]:
    views, run = _views_of_inputs(module), compile(module)
    if not views:
        return lambda *args: run([*args])

    def call(*args: Any) -> list[Any]:
        results = run([*args])
        # A program's graph has no `detach`, and may lack a view that changes nothing.
        for place, is_detached in views.items():
            view = results[place]
            results[place] = view.detach() if is_detached else view.view_as(view)
        return results

    return call
