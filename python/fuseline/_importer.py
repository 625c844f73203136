"""Turns the nodes of a flat FX graph of ATen operators into a `Graph`."""

import functools
import operator
import os
import re
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch import fx

from fuseline._call import TORCH_FOLDER
from fuseline._core import Graph, Node, Unsupported, Value, Weight, is_supported, schemas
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

    def add_input(self, node: fx.Node, name: str, type: str) -> None:
        self.values[node] = self.graph.add_input(name, type)

    def add_weight(self, node: fx.Node, name: str, weight: Weight) -> None:
        value = self.values[node] = self.graph.constant(weight)
        value.name = name
        if node.meta["val"].dim() > 0:
            value.node._add_attribute("weight", name)

    def add_calls(self, calls: Iterable[fx.Node]) -> None:
        for node in calls:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), self.values.__getitem__)
            self.values[node] = self.call(node, args, kwargs)

    def finish(self, calls: Iterable[fx.Node], outputs: Iterable[Any]) -> Graph:
        self.add_calls(calls)
        for output in outputs:
            self.graph.add_output(self._value(fx.node.map_arg(output, self.values.__getitem__)))
        return self.graph

    def _value(self, argument: Any) -> Value:
        if isinstance(argument, Value):
            return argument
        if isinstance(argument, list | tuple):
            items = [self._value(item) for item in argument]
            kinds = {"Tensor" if item.type.holds_tensor else str(item.type) for item in items}
            element = min(kinds - {"NoneType"}, default="int") + "?" * ("NoneType" in kinds)
            return self.graph.insert("prim::ListConstruct", items, [element + "[]"]).outputs[0]
        if isinstance(argument, torch.dtype | torch.layout | torch.memory_format):
            argument = ATEN_CODES.get(argument, argument)
        if not isinstance(argument, int | float | str | torch.device | None):
            raise Unsupported(f"the argument {argument!r} is not supported")
        key = type(argument), argument.hex() if isinstance(argument, float) else repr(argument)
        if key not in self._constants:
            self._constants[key] = self.graph.constant(argument)
        return self._constants[key]

    def call(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        target: Any = node.target
        example = node.meta.get("val")
        if target is operator.getitem:
            return args[0][args[1]]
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

    def _insert(self, node: fx.Node, kind: str, arguments: Any, examples: Any) -> Node:
        inputs = [self._value(argument) for argument in arguments]
        made = self.graph.insert(kind, inputs, [type_text(example) for example in examples])
        made.source, made.scope = source_mark(node), module_path(node)
        for output in made.outputs:
            output.name = node.name
        if torch.get_default_dtype() != torch.float32:
            made._add_attribute("default_dtype", ATEN_CODES[torch.get_default_dtype()])
        return made


def needs_storage_offset(node: fx.Node) -> bool:
    """For Fuseline an input's storage starts at its first element, which `as_strided` would show."""
    target: Any = node.target
    if not any(parameter.name == "storage_offset" for parameter in target._schema.arguments[-1:]):
        return False
    tensor, *_, offset = in_schema_order(target, node.args, node.kwargs)
    return offset is not None and present_value(tensor.meta["val"].storage_offset()) != 0


def is_native(node: fx.Node) -> bool:
    """Whether Fuseline can compile this call, with these arguments."""
    target: Any = node.target
    if target is operator.getitem:
        return bool(node.all_input_nodes[0].meta["native"])
    examples = [given.meta.get("val") for given in node.all_input_nodes]
    if is_number_call(node) or target is torch.ops.aten._assert_scalar.default:
        return not depends_on_data(examples)
    if not isinstance(target, torch._ops.OpOverload) or target.name() not in known_overloads():
        return False
    leaves = pytree.tree_leaves([examples, node.meta.get("val")])
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    if node.meta.get("unbacked_bindings") or not all(map(is_plain, tensors)):
        return False
    if needs_storage_offset(node):
        return False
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
