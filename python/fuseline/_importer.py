"""Turns the nodes of a flat FX graph of ATen operators into a `Graph`."""

import contextlib
import functools
import operator
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch import fx

from fuseline._call import TORCH_FOLDER
from fuseline._core import Block, Graph, Node, Unsupported, Value, Weight, is_supported, schemas
from fuseline._effects import effects_of
from fuseline._numbers import depends_on_data, import_number, is_number_call, present_value

# The name of each dtype in a graph's text, and ATen's number for it.
_DTYPES = {
    torch.uint8: ("Byte", 0),
    torch.int8: ("Char", 1),
    torch.int16: ("Short", 2),
    torch.int32: ("Int", 3),
    torch.int64: ("Long", 4),
    torch.float16: ("Half", 5),
    torch.float32: ("Float", 6),
    torch.float64: ("Double", 7),
    torch.bool: ("Bool", 11),
    torch.bfloat16: ("BFloat16", 15),
}
ATEN_CODES: dict[object, int] = {
    **{dtype: code for dtype, (_, code) in _DTYPES.items()},
    torch.strided: 0,
    torch.contiguous_format: 0,
    torch.preserve_format: 1,
    torch.channels_last: 2,
    torch.channels_last_3d: 3,
}
CONTROL_FLOW = (torch.ops.higher_order.cond, torch.ops.higher_order.while_loop)
_NUMBERS = {
    "bool": (bool, torch.SymBool),
    "int": (int, torch.SymInt),
    "float": (float, torch.SymFloat),
}


@functools.cache
def known_overloads() -> frozenset[str]:
    return frozenset(schema.partition("(")[0] for schema in schemas())


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether generated code can take the tensor."""
    return tensor.dtype in _DTYPES and tensor.layout == torch.strided and tensor.is_cpu


def type_text(example: object, sizes: Sequence[object] | None = None) -> str:
    """A symbolic size is `*`, unless `sizes` gives the text of each."""
    if isinstance(example, list | tuple):
        return "Tensor[]"
    if not isinstance(example, torch.Tensor):
        return next((name for name, kinds in _NUMBERS.items() if isinstance(example, kinds)), "Any")
    if example.dtype not in _DTYPES or example.layout != torch.strided:
        return "Tensor"  # An input is refused when it is passed, and an operator by name.

    def listed(sizes: tuple[Any, ...]) -> list[str]:
        return [str(size) if isinstance(size, int) else "*" for size in sizes]

    strides = [f"strides=[{', '.join(listed(example.stride()))}]"] if example.dim() else []
    fields = [*map(str, sizes or listed(example.shape)), *strides, f"device={example.device}"]
    return f"{_DTYPES[example.dtype][0]}({', '.join(fields)})"


def makes_tensors(node: fx.Node) -> bool:
    return any(isinstance(leaf, torch.Tensor) for leaf in pytree.tree_leaves(node.meta.get("val")))


def open_type_text(node: Any) -> str:
    """The type of a node's value or of a number, without a tensor's dtype and sizes."""
    if not isinstance(node, fx.Node):
        return type_text(node)
    return "Tensor" if makes_tensors(node) else type_text(node.meta.get("val"))


def source_mark(node: fx.Node) -> str:
    """The innermost frame that is the user's, or failing that, PyTorch's."""
    frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    frames = [frame for frame in frames if os.path.dirname(frame[0]) != os.path.dirname(__file__)]
    own = [frame for frame in frames if not frame[0].startswith(TORCH_FOLDER)] or frames
    return ":".join(own[-1]) if own else ""


def module_path(node: fx.Node) -> str:
    """The innermost module that made the call, as in `layer1.0.conv1`."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    return str(paths[-1].removeprefix("root.")) if paths and paths[-1].startswith("root.") else ""


def in_schema_order(target: Any, args: Any, kwargs: Any) -> list[Any]:
    return [
        args[index] if index < len(args) else kwargs.get(parameter.name, parameter.default_value)
        for index, parameter in enumerate(target._schema.arguments)
    ]


class Importer:
    def __init__(self) -> None:
        self.graph = Graph()
        self.values: dict[fx.Node, Any] = {}
        self._constants: dict[tuple[type, str], Value] = {}
        self._weights: dict[str, tuple[Weight, Value]] = {}
        self._end: Node | None = None  # Within a block, new nodes go before it.

    def add_input(self, node: fx.Node, name: str, type: str) -> None:
        self.values[node] = self.graph.add_input(name, type)

    def add_weight(self, node: fx.Node, name: str, weight: Weight) -> None:
        """The branches of a graph share a weight, but not the literals that have one name."""
        while name in self._weights:
            known, self.values[node] = self._weights[name]
            if known is weight:
                return
            name += "_"
        value = self.values[node] = self.graph.constant(weight)
        value.name, self._weights[name] = name, (weight, value)
        if node.meta["val"].dim() > 0:
            value.node._add_attribute("weight", name)

    def add_calls(self, calls: Iterable[fx.Node]) -> None:
        for node in calls:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), self.values.__getitem__)
            self.values[node] = self.call(node, args, kwargs)

    def finish(self, calls: Iterable[fx.Node], outputs: Iterable[Any]) -> Graph:
        self.add_calls(calls)
        for output in self.values_of(outputs):
            self.graph.add_output(output)
        return self.graph

    def values_of(self, arguments: Iterable[Any]) -> list[Value]:
        return [self._value(fx.node.map_arg(each, self.values.__getitem__)) for each in arguments]

    def compare_size(self, kind: str, tensor: Value, dim: int, value: int) -> Value:
        size = self._plain("aten::sym_size", [tensor, dim], ["int"]).outputs[0]
        return self._plain(kind, [size, value], ["bool"]).outputs[0]

    def assume(self, condition: Value, text: str) -> None:
        self._plain("aten::_assert_scalar", [condition, f"the graph was captured for {text}"], [])

    def assume_offset(self, tensor: Value, name: str, offset: int) -> None:
        actual = self._plain("aten::storage_offset", [tensor], ["int"]).outputs[0]
        is_same = self._plain("aten::eq", [actual, offset], ["bool"]).outputs[0]
        self.assume(is_same, f"{name}.storage_offset() == {offset}")

    def choose(
        self, condition: Value, *sides: Callable[[], list[Value]], types: list[str]
    ) -> list[Value]:
        """The results of a branch, whose two sides these functions add."""
        made = self._plain("prim::If", [condition], types)
        for side in sides:
            with self._within(block := made._add_block()):
                for result in side():
                    block._add_output(result)
        return made.outputs

    def _plain(self, kind: str, arguments: Any, types: list[str]) -> Node:
        inputs = [self._value(argument) for argument in arguments]
        return self.graph.insert(kind, inputs, types, before=self._end)

    def _value(self, argument: Any) -> Value:
        if isinstance(argument, Value):
            return argument
        if isinstance(argument, list | tuple):
            items = [self._value(item) for item in argument]
            kinds = {"Tensor" if item.type.holds_tensor else str(item.type) for item in items}
            element = min(kinds - {"NoneType"}, default="int") + "?" * ("NoneType" in kinds)
            made = self.graph.insert(
                "prim::ListConstruct", items, [element + "[]"], before=self._end
            )
            return made.outputs[0]
        if isinstance(argument, torch.dtype | torch.layout | torch.memory_format):
            argument = ATEN_CODES.get(argument, argument)
        if not isinstance(argument, int | float | str | torch.device | None):
            raise Unsupported(f"the argument {argument!r} is not supported")
        if isinstance(argument, int) and not -(2**63) <= argument < 2**63:
            raise Unsupported(f"the int {argument} does not fit in 64 bits")
        key = type(argument), argument.hex() if isinstance(argument, float) else repr(argument)
        if key not in self._constants:
            self._constants[key] = self.graph.constant(argument, before=self._end)
        return self._constants[key]

    def call(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        target: Any = node.target
        example = node.meta.get("val")
        if target is operator.getitem:
            return args[0][args[1]]
        if target is torch.ops.higher_order.cond:
            return self._branch(node, args[0], args[3])
        if target is torch.ops.higher_order.while_loop:
            return self._loop(node, args[2], args[3])
        if is_number_call(node):
            result = import_number(
                lambda kind, *operands: self._insert(node, kind, operands, [None]).outputs[0],
                node,
                args,
            )
            if isinstance(result, Value) and example is not None:
                result.type = type_text(example)
            return result
        if not isinstance(target, torch._ops.OpOverload):
            return self._insert(node, "python::" + target.__name__, args, [example]).outputs[0]

        schema = target._schema
        count = len(schema.returns)
        examples = [example] if count == 1 else example or [None] * count
        made = self._insert(node, schema.name, in_schema_order(target, args, kwargs), examples)
        if target.name() not in known_overloads():
            made._add_attribute("overload", schema.overload_name)
            effects = effects_of(node, [])
            for name, value in effects.attributes().items() if effects else []:
                made._add_attribute(name, value)
        results = [
            self._insert(node, "prim::ListUnpack", [output], items).outputs
            if isinstance(items, list | tuple)
            else output
            for output, items in zip(made.outputs, examples, strict=True)
        ]
        return results[0] if count == 1 else results

    def _inline(self, graph: fx.Graph, inputs: Sequence[Any]) -> list[Any]:
        self.values.update(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
        self.add_calls(node for node in graph.nodes if node.op == "call_function")
        results: Any = graph.output_node().args[0]
        return list(fx.node.map_arg(results, self.values.__getitem__))

    def _truth(self, node: fx.Node, condition: Any) -> Value:
        return self._insert(node, "aten::Bool", [condition], [True]).outputs[0]

    @contextlib.contextmanager
    def _within(self, block: Block) -> Iterator[None]:
        outer = self._end, self._constants.copy()
        self._end = block._end
        yield
        self._end, self._constants = outer

    def _branch(self, node: fx.Node, condition: Any, operands: Sequence[Any]) -> list[Value]:
        made = self._insert(node, "prim::If", [self._truth(node, condition)], node.meta["val"])
        for graph in node.meta["blocks"]:
            with self._within(block := made._add_block()):
                for result in self._inline(graph, operands):
                    block._add_output(self._value(result))
        return made.outputs

    def _loop(self, node: fx.Node, carried: Sequence[Any], others: Sequence[Any]) -> list[Value]:
        test, body = node.meta["blocks"]
        condition = self._truth(node, self._inline(test, [*carried, *others])[0])
        made = self._insert(node, "prim::Loop", [2**63 - 1, condition, *carried], node.meta["val"])
        with self._within(block := made._add_block()):
            types = ["int", *map(type_text, node.meta["val"])]
            results = self._inline(body, [*[block._add_input(each) for each in types][1:], *others])
            condition = self._truth(node, self._inline(test, [*results, *others])[0])
            for result in [condition, *results]:
                block._add_output(self._value(result))
        return made.outputs

    def _insert(self, node: fx.Node, kind: str, arguments: Any, examples: Any) -> Node:
        made = self._plain(kind, arguments, [*map(type_text, examples)])
        made.source, made.scope = source_mark(node), module_path(node)
        for output in made.outputs:
            output.name = node.name
        if torch.get_default_dtype() != torch.float32:
            made._add_attribute("default_dtype", ATEN_CODES[torch.get_default_dtype()])
        return made


def counts_from_storage(node: fx.Node) -> bool:
    """Whether the call takes an offset into a tensor's storage, as `as_strided` may."""
    target: Any = node.target
    if not isinstance(target, torch._ops.OpOverload) or not target._schema.arguments:
        return False
    is_offset = target._schema.arguments[-1].name == "storage_offset"
    return is_offset and in_schema_order(target, node.args, node.kwargs)[-1] is not None


def is_native(node: fx.Node) -> bool:
    """Whether Fuseline can compile this call, with these arguments."""
    target: Any = node.target
    if target is operator.getitem:
        return bool(node.all_input_nodes[0].meta["native"])
    examples = [given.meta.get("val") for given in node.all_input_nodes]
    if is_number_call(node):
        return not node.meta.get("may_overflow")
    if target is torch.ops.aten._assert_scalar.default:
        return True
    if not isinstance(target, torch._ops.OpOverload) or target.name() not in known_overloads():
        return False
    leaves = pytree.tree_leaves([examples, node.meta.get("val")])
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    if not all(map(is_plain, tensors)):
        return False
    if counts_from_storage(node):
        return True  # A trial would lack the rest of the storage.
    if depends_on_data(examples) or any(isinstance(example, list | tuple) for example in examples):
        return True  # It cannot be tried here.

    trial = Importer()
    for given, example in zip(node.all_input_nodes, examples, strict=True):
        if isinstance(example, torch.Tensor):
            sizes, strides = (
                ", ".join(str(present_value(size)) for size in part)
                for part in (example.shape, example.stride())
            )
            fields = f"{sizes}, strides=[{strides}]" if sizes else ""
            trial.add_input(given, "", f"{_DTYPES[example.dtype][0]}({fields})")
        else:
            trial.values[given] = present_value(example)
    try:
        return is_supported(trial.finish([node], []))
    except Unsupported:
        return False
