"""An FX graph as the core's minifier sees it: only which node uses which.

Unlike `FxGraph`, it finds a node's origin by name, so any copy that the search makes can be read.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import fx

from fuseline import _torch_private as private
from fuseline._collector import without_collection
from fuseline._core import Graph, Value

# A node's name, or the numbers that have taken its place.
Operand = Any

# What a node's metadata says of its result.
_DESCRIPTIONS = ("val", "example_value", "tensor_meta")


class _GeneratedOnUse:
    def __get__(self, module: Any, owner: type) -> Any:
        if module is None:
            return self
        module.real_recompile()
        return module.forward


class _LazyModule(private.LazyGraphModule):  # type: ignore[misc]
    """Generates its code when `forward` is looked up. At the call, Dynamo would trace that work."""

    forward = _lazy_forward = _GeneratedOnUse()


def _whole_numbers(node: fx.Node) -> list[Any]:
    found: list[Any] = []
    fx.node.map_aggregate(
        (node.args, node.kwargs), lambda leaf: found.append(leaf) if _is_whole(leaf) else None
    )
    return found


def _is_whole(leaf: object) -> bool:
    return type(leaf) is int and abs(leaf) < 2**63


def _output_form(module: fx.GraphModule) -> Any:
    """What the module returns, in terms of its nodes."""
    result: Any = module.graph.output_node().args[0]
    info = getattr(private.code_generator(module.graph), "pytree_info", None)
    return result[0] if info and info.out_spec is not None and info.out_spec.is_leaf() else result


class Skeleton:
    """Each call takes the nodes among its arguments, and `with_sizes`, a list of their ints."""

    @without_collection()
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

    def calls(self, graph: Graph) -> Iterator[tuple[fx.Node, list[Operand]]]:
        """The origin and the operands of each call in a copy of the skeleton."""
        for node in graph.nodes:
            if node.kind == "fx::call":
                operands = [value.name or value._constant() for value in node.inputs]
                yield self.origins[node.outputs[0].name], operands

    @staticmethod
    def arguments(origin: fx.Node, operands: list[Operand], values: Mapping[str, Any]) -> Any:
        """The call's `args` and `kwargs`, where `values` has what stands for each name."""
        given = [values[operand] if type(operand) is str else operand for operand in operands]
        sources = dict(zip(origin.all_input_nodes, given, strict=False))
        arguments = origin.args, origin.kwargs
        if len(given) > len(sources):
            numbers = iter(given[-1])
            arguments = fx.node.map_aggregate(
                arguments, lambda leaf: next(numbers) if _is_whole(leaf) else leaf
            )
        return fx.node.map_arg(arguments, sources.__getitem__)

    @without_collection()
    def export(self, graph: Graph, is_resized: bool, is_lazy: bool) -> fx.GraphModule:
        """A module that shares the first one's parameters and submodules.

        Generating its code is most of the work, so a lazy one waits until that is needed.
        """
        made = fx.Graph()
        nodes: dict[str, fx.Node] = {}
        stale: set[str] = set()  # The nodes whose results may not be what they were.

        def add(origin: fx.Node, op: str, target: Any, args: Any, kwargs: Any) -> None:
            # Given here, the arguments would be searched slowly for symbolic numbers.
            node = made.create_node(op, target, name=origin.name, type_expr=origin.type)
            private.set_arguments(node, args, kwargs)
            node.meta = origin.meta.copy()
            for key in _DESCRIPTIONS if is_resized or origin.name in stale else ():
                node.meta.pop(key, None)
            nodes[origin.name] = node

        for value in graph.inputs:
            origin = self.origins[value.name]
            target = str(origin.target).lstrip("*") if origin.op == "placeholder" else origin.name
            add(origin, "placeholder", target, (), {})
        for origin, operands in self.calls(graph):
            for operand, source in zip(operands, origin.all_input_nodes, strict=False):
                if type(operand) is str and (operand != source.name or operand in stale):
                    stale.add(origin.name)
            arguments = self.arguments(origin, operands, nodes)
            add(origin, origin.op, origin.target, *arguments)

        outputs = [
            nodes[value.name] if value.name else value._constant() for value in graph.outputs
        ]
        made.output(self._result(outputs, [value.name for value in graph.outputs]))
        return (_LazyModule if is_lazy else fx.GraphModule)(self.module, made)

    def _result(self, outputs: list[Any], names: list[str]) -> Any:
        """A test expects the form that the module's result had, so that stays where it can."""
        if names == [node.name for node in self._outputs]:
            remaining = iter(outputs)
            return fx.node.map_arg(self._form, lambda node: next(remaining))
        if isinstance(self._form, fx.Node) and len(outputs) == 1:
            return outputs[0]
        return outputs if isinstance(self._form, list) else tuple(outputs)
