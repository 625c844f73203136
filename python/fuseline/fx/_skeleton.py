"""An FX graph as the core's minifier sees it: only which node uses which.

Unlike `FxGraph`, it finds a node's origin by name, so any copy that the search makes can be read.
"""

import copy
from collections.abc import Callable, Iterator
from typing import Any

from torch import fx

from fuseline._core import Graph, Value

# What a node's metadata says of its result.
_DESCRIPTIONS = ("val", "example_value", "tensor_meta")


def _whole_numbers(node: fx.Node) -> list[int]:
    found: list[int] = []
    fx.node.map_aggregate(
        (node.args, node.kwargs), lambda leaf: found.append(leaf) if _is_whole(leaf) else None
    )
    return found


def _is_whole(leaf: object) -> bool:
    return type(leaf) is int and abs(leaf) < 2**63


def _output_form(module: fx.GraphModule) -> Any:
    """What the module returns, in terms of its nodes."""
    result: Any = module.graph.output_node().args[0]
    info = getattr(module.graph._codegen, "pytree_info", None)
    return result[0] if info and info.out_spec is not None and info.out_spec.is_leaf() else result


class Skeleton:
    """Each call takes the nodes among its arguments, and `with_sizes`, a list of their ints."""

    def __init__(self, module: fx.GraphModule, with_sizes: bool) -> None:
        self.module = module
        self.graph = Graph()
        self.origins = {node.name: node for node in module.graph.nodes}
        self._form = _output_form(module)
        self._outputs: list[fx.Node] = []
        fx.node.map_arg(self._form, self._outputs.append)

        values: dict[fx.Node, Value] = {}
        for node in module.graph.nodes:
            if node.op == "placeholder":
                values[node] = self.graph.add_input(node.name, "Any")
            elif node.op != "output":
                operands = [values[source] for source in node.all_input_nodes]
                if with_sizes and (numbers := _whole_numbers(node)):
                    operands.append(self.graph.constant(numbers))
                values[node] = self.graph.insert("fx::call", operands, ["Any"]).outputs[0]
                values[node].name = node.name
        for node in self._outputs:
            self.graph.add_output(values[node])

    def calls(self, graph: Graph) -> Iterator[tuple[fx.Node, list[Value]]]:
        """The origin and the operands of each call in a copy of the skeleton."""
        for node in graph.nodes:
            if node.kind == "fx::call":
                yield self.origins[node.outputs[0].name], node.inputs

    @staticmethod
    def arguments(origin: fx.Node, operands: list[Value], read: Callable[[str], Any]) -> Any:
        """The call's `args` and `kwargs`, where `read` gives what stands for a value's name."""
        given = [read(value.name) if value.name else value._constant() for value in operands]
        sources = dict(zip(origin.all_input_nodes, given, strict=False))
        arguments = origin.args, origin.kwargs
        if len(given) > len(sources):
            numbers = iter(given[-1])
            arguments = fx.node.map_aggregate(
                arguments, lambda leaf: next(numbers) if _is_whole(leaf) else leaf
            )
        return fx.node.map_arg(arguments, sources.__getitem__)

    def export(self, graph: Graph, is_resized: bool) -> fx.GraphModule:
        """A module that shares the first one's parameters and submodules."""
        made = fx.Graph()
        nodes: dict[str, fx.Node] = {}
        stale: set[str] = set()  # The nodes whose results may not be what they were.

        def add(origin: fx.Node, op: str, target: Any, args: Any, kwargs: Any) -> None:
            node = made.create_node(op, target, args, kwargs, origin.name, origin.type)
            node.meta = copy.copy(origin.meta)
            for key in _DESCRIPTIONS if is_resized or origin.name in stale else ():
                node.meta.pop(key, None)
            nodes[origin.name] = node

        for value in graph.inputs:
            origin = self.origins[value.name]
            target = str(origin.target).lstrip("*") if origin.op == "placeholder" else origin.name
            add(origin, "placeholder", target, (), {})
        for origin, operands in self.calls(graph):
            pairs = zip((value.name for value in operands), origin.all_input_nodes, strict=False)
            if any(name in stale or name not in ("", source.name) for name, source in pairs):
                stale.add(origin.name)
            arguments = self.arguments(origin, operands, nodes.__getitem__)
            add(origin, origin.op, origin.target, *arguments)

        outputs = [
            nodes[value.name] if value.name else value._constant() for value in graph.outputs
        ]
        made.output(self._result(outputs, [value.name for value in graph.outputs]))
        return fx.GraphModule(self.module, made)

    def _result(self, outputs: list[Any], names: list[str]) -> Any:
        """A test expects the form that the module's result had, so that stays where it can."""
        if names == [node.name for node in self._outputs]:
            remaining = iter(outputs)
            return fx.node.map_arg(self._form, lambda node: next(remaining))
        if isinstance(self._form, fx.Node) and len(outputs) == 1:
            return outputs[0]
        return outputs if isinstance(self._form, list) else tuple(outputs)
