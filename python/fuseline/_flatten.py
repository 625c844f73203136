"""Rewrites an exported graph as one flat list of calls, as many of them native as can be."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch import fx
from torch._decomp import core_aten_decompositions, decomposition_table
from torch._guards import detect_fake_mode
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from fuseline._assignments import share_memory
from fuseline._core import Unsupported
from fuseline._effects import written_parameters
from fuseline._growth import make_growable
from fuseline._importer import (
    CONTROL_FLOW,
    counts_from_storage,
    in_schema_order,
    is_native,
    known_overloads,
    source_mark,
)
from fuseline._numbers import depends_on_data, has_symbols, present_value

_aten, _higher = torch.ops.aten, torch.ops.higher_order


@functools.cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    table = {**decomposition_table, **core_aten_decompositions()}
    return {op: body for op, body in table.items() if op.name() not in known_overloads()}


def _layouts(value: object, measure: Callable[[Any], Any]) -> list[object]:
    return [
        (
            leaf.dtype,
            [measure(size) for size in leaf.shape],
            [measure(s) for s, n in zip(leaf.stride(), leaf.shape, strict=True) if measure(n) > 1],
        )
        for leaf in pytree.tree_leaves(value)
        if isinstance(leaf, torch.Tensor)
    ]


def _counts_from(node: fx.Node, stand_ins: list[Any]) -> bool:
    """Whether it takes an offset into the storage of a stand-in, which the real input may lack."""
    if not counts_from_storage(node):
        return False
    return any(share_memory(node.all_input_nodes[0].meta["val"], each) for each in stand_ins)


def _trace(node: fx.Node, mode: Any, measure: Callable[[Any], Any]) -> fx.GraphModule | None:
    """Decomposes a call on stand-ins for its inputs, whose sizes `measure` gives."""
    target: Any = node.target

    def call(*operands: Any) -> tuple[Any]:
        values = dict(zip(node.all_input_nodes, operands, strict=True))
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
        return (target(*args, **kwargs),)

    def stand_in(example: Any) -> Any:
        if not isinstance(example, torch.Tensor):
            return measure(example)
        sizes, strides = ([*map(measure, part)] for part in (example.shape, example.stride()))
        return torch.empty_strided(sizes, strides, dtype=example.dtype, device=example.device)

    try:
        with mode:
            stand_ins = [stand_in(given.meta.get("val")) for given in node.all_input_nodes]
            traced = make_fx(call, decomposition_table=_decompositions())(*stand_ins)
        for inner in traced.graph.nodes:
            inner.meta["native"] = inner.op != "get_attr" and (
                inner.op != "call_function" or is_native(inner)
            )
            if not inner.meta["native"] or _counts_from(inner, stand_ins):
                return None
        result = fx.node.map_arg(traced.graph.output_node().args, lambda x: x.meta.get("val"))
        is_alike = _layouts(result, measure) == _layouts(node.meta.get("val"), measure)
    except Exception:  # A decomposition may be unable to run without data, for many reasons.
        return None
    return traced if is_alike else None


def _decompose(node: fx.Node) -> fx.GraphModule | None:
    """PyTorch's decomposition of a call, as a function of its input nodes, if that is native."""
    if not isinstance(node.target, torch._ops.OpOverload) or node.meta.get("unbacked_bindings"):
        return None
    examples = [given.meta.get("val") for given in node.all_input_nodes]
    if depends_on_data([example for example in examples if not isinstance(example, torch.Tensor)]):
        return None
    # What a trial assumes of symbolic sizes binds the capture even if the trial fails. So one with
    # their present values comes first.
    is_symbolic = has_symbols(examples) and not depends_on_data(examples)
    if is_symbolic and not _trace(node, FakeTensorMode(), present_value):
        return None
    mode = detect_fake_mode([examples, node.meta.get("val")]) or FakeTensorMode()
    return _trace(node, mode, lambda size: size)


def _is_exports_bound(condition: Any) -> bool:
    """Export holds `masked_select` to the size of its input, though that may be broadcast."""
    match condition:
        case fx.Node(target=operator.le, args=(fx.Node(args=(fx.Node() as source, 0)), int(bound))):
            is_selection = source.target is _aten.masked_select.default
            size = source.all_input_nodes[0].meta["val"].numel() if is_selection else None
            return isinstance(size, int) and size == bound
    return False


def _inline(
    graph: fx.Graph, module: fx.GraphModule, inputs: list[Any], origin: fx.Node | None = None
) -> Any:
    values: dict[fx.Node, Any] = {}
    given = iter(inputs)
    for node in module.graph.nodes:
        args: Any = fx.node.map_arg(node.args, values.__getitem__)
        target = node.target
        if node.op == "output":
            return args[0]
        if node.op == "placeholder":
            values[node] = next(given)
        elif node.op == "get_attr":
            values[node] = getattr(module, target)
        elif args and isinstance(args[0], tuple | list) and target.__name__ == "getitem":
            values[node] = args[0][args[1]]
        elif target is _aten._assert_tensor_metadata.default or target is _aten.detach_.default:
            values[node] = args[0]  # The signature holds the same facts, and there is no autograd.
        elif target is _aten._assert_scalar.default and _is_exports_bound(node.args[0]):
            values[node] = None
        elif target is _higher.wrap_with_set_grad_enabled:
            values[node] = _inline(graph, args[1], args[2:])
        elif target is _higher.wrap_with_autocast and not args[2]:
            values[node] = _inline(graph, args[4], args[5:])
        elif target in CONTROL_FLOW:
            made = values[node] = graph.node_copy(node, values.__getitem__)
            blocks = made.meta["blocks"] = [
                flatten(x) for x in args if isinstance(x, fx.GraphModule)
            ]
            calls = [x for block in blocks for x in block.nodes if x.op == "call_function"]
            made.meta["native"] = node.meta["native"] = all(call.meta["native"] for call in calls)
        elif isinstance(target, torch._ops.HigherOrderOperator):
            raise Unsupported(f"{target.name()} is not supported\n  at {source_mark(node)}")
        else:
            native = node.meta["native"] = origin is not None or is_native(node)
            if not native and (parts := _decompose(node)):
                values[node] = _inline(
                    graph, parts, [values[each] for each in node.all_input_nodes], node
                )[0]
            else:
                values[node] = graph.node_copy(node, values.__getitem__)
                values[node].meta["stack_trace"] = (origin or node).meta.get("stack_trace")
    return None


def flatten(module: fx.GraphModule) -> fx.Graph:
    """Each call of the result has `meta["native"]`, which says whether Fuseline compiles it."""
    graph = fx.Graph()
    inputs = [graph.node_copy(node) for node in module.graph.find_nodes(op="placeholder")]
    # What a decomposition assumes of symbolic sizes must be recorded, as it was during the export.
    mode = detect_fake_mode([node.meta.get("val") for node in module.graph.nodes])
    if mode is not None and mode.shape_env is not None:
        mode.shape_env.frozen = False
    results = _inline(graph, module, inputs)
    graph.output(tuple(results) if isinstance(results, tuple | list) else (results,))
    make_growable(graph)
    return graph


def written_inputs(graph: fx.Graph) -> set[fx.Node]:
    """The placeholders whose memory a call may write, by the operators' schemas."""
    roots = {node: {node} for node in graph.find_nodes(op="placeholder")}
    written: set[fx.Node] = set()
    for node in graph.nodes:
        if node.op != "call_function":
            continue
        if not isinstance(node.target, torch._ops.OpOverload):
            roots[node] = set().union(*(roots[given] for given in node.all_input_nodes))
            written |= (
                roots[node] if any(map(written_inputs, node.meta.get("blocks", []))) else set()
            )
            continue
        roots[node] = set()
        parameters = node.target._schema.arguments
        values = in_schema_order(node.target, node.args, node.kwargs)
        arguments = {each.name: value for each, value in zip(parameters, values, strict=True)}
        targets = written_parameters(node.target, arguments)
        for parameter in parameters:
            for given in pytree.tree_leaves(arguments[parameter.name]):
                sources = roots.get(given, set()) if isinstance(given, fx.Node) else set()
                roots[node] |= sources if parameter.alias_info else set()
                written |= sources if parameter.name in targets else set()
    return written
