"""Traces a graph from Dynamo to ATen calls, if autograd has no part in it.

AOTAutograd could do so too, but it removes writes as if no inputs overlapped, makes an update of a
cache copy all of it, and takes apart the operators that Fuseline knows as a whole.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from fuseline._assignments import memory_of
from fuseline._pickling import attributes_of
from fuseline._spelling import Spelling
from fuseline._traced import CONTROL_FLOW, Boxed

# Dynamo leaves a change of mode in the graph, as a call into one of these.
_MODE_MODULES = ("torch.amp", "torch.autograd", "torch._functorch", "torch._C._functorch")


def _held_tensors(module: fx.GraphModule) -> dict[fx.Node, torch.Tensor]:
    """Dynamo makes attributes of the tensors whose identity it guards, such as an optimiser's."""
    attributes = attributes_of(module)
    held = {node: attributes[node.target] for node in module.graph.find_nodes(op="get_attr")}
    return {node: value for node, value in held.items() if isinstance(value, torch.Tensor)}


def _is_plain(node: fx.Node) -> bool:
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        return node.target in CONTROL_FLOW
    home = getattr(node.target, "__module__", None) or ""
    return not (
        node.op == "call_module"
        or home == "torch._C"
        or home.startswith(_MODE_MODULES)
        or node.kwargs.get("out") is not None
    )


def is_plain_inference(nodes: list[fx.Node], inputs: Sequence[Any]) -> bool:
    """Whether the operators alone say what the graph does. `nodes` include its subgraphs'."""
    values = [*inputs, *(node.meta.get("example_value") for node in nodes)]
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    return (
        not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors))
        and not torch.is_autocast_enabled("cpu")
        and not any(map(is_traceable_wrapper_subclass, tensors))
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
    module: fx.GraphModule, inputs: Sequence[Any], compile: Callable[[fx.GraphModule], Boxed]
) -> Callable[..., Any]:
    held, views = _held_tensors(module), _views_of_inputs(module)

    def interpret(*args: Any) -> Any:
        attributes = dict(zip(held, args[len(inputs) :], strict=True))
        with Spelling():
            return fx.Interpreter(module).run(*args[: len(inputs)], initial_env=attributes)

    mode = detect_fake_mode(inputs) or FakeTensorMode()
    examples = [
        *(mode.from_tensor(x) if isinstance(x, torch.Tensor) else x for x in inputs),
        *(mode.from_tensor(x, static_shapes=True) for x in held.values()),
    ]
    with mode, enable_python_dispatcher(), fx.traceback.preserve_node_meta(), torch.no_grad():
        traced = make_fx(interpret, pre_dispatch=True)(*examples)
    run, tensors = compile(traced), list(held.values())

    if not (tensors or views):
        return lambda *args: run([*args])

    def call(*args: Any) -> list[Any]:
        results = run([*args, *tensors])
        # A program's graph has no `detach`, and may lack a view that changes nothing.
        for place, is_detached in views.items():
            view = results[place]
            results[place] = view.detach() if is_detached else view.view_as(view)
        return results

    return call
