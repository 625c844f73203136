"""Turns an `ExportedProgram` into a `Graph`, node by node."""

import functools
import operator
import os
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.export.graph_signature import InputKind

from fuseline._core import Graph, Node, Unsupported, Value, Weight, schemas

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
_CODES: dict[object, int] = {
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
_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep

WeightLookup = Callable[[str, torch.Tensor], tuple[str, Weight]]


@functools.cache
def _known_overloads() -> frozenset[str]:
    return frozenset(schema.partition("(")[0] for schema in schemas())


def _type_text(example: object) -> str:
    if isinstance(example, list | tuple):
        return "Tensor[]"
    if not isinstance(example, torch.Tensor):
        return next((name for name, kinds in _NUMBERS.items() if isinstance(example, kinds)), "Any")
    if example.dtype not in _DTYPES or example.layout != torch.strided:
        return "Tensor"  # An input is refused when it is passed, and an operator by name.

    def listed(sizes: tuple[Any, ...]) -> list[str]:
        return [str(size) if isinstance(size, int) else "*" for size in sizes]

    strides = [f"strides=[{', '.join(listed(example.stride()))}]"] if example.dim() else []
    fields = [*listed(example.shape), *strides, f"device={example.device}"]
    return f"{_DTYPES[example.dtype][0]}({', '.join(fields)})"


def _source_mark(node: fx.Node) -> str:
    """The innermost frame that is the user's, or failing that, PyTorch's."""
    frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    frames = [frame for frame in frames if os.path.dirname(frame[0]) != os.path.dirname(__file__)]
    own = [frame for frame in frames if not frame[0].startswith(_TORCH_FOLDER)] or frames
    return ":".join(own[-1]) if own else ""


class _Importer:
    def __init__(self) -> None:
        self.graph = Graph()
        self._constants: dict[tuple[type, str], Value] = {}

    def run(self, module: fx.GraphModule, inputs: list[Any]) -> list[Any]:
        """Adds the nodes of `module`, and returns its outputs."""
        values: dict[fx.Node, Any] = {}
        given = iter(inputs)
        for node in module.graph.nodes:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            if node.op == "placeholder":
                values[node] = next(given)
            elif node.op == "get_attr":
                values[node] = getattr(module, node.target)
            elif node.op == "output":
                return list(args[0])
            else:
                values[node] = self._call(node, args, kwargs)
        return []

    def value(self, argument: Any) -> Value:
        if isinstance(argument, Value):
            return argument
        if isinstance(argument, list | tuple):
            items = [self.value(item) for item in argument]
            kinds = {"Tensor" if item.type.holds_tensor else str(item.type) for item in items}
            element = min(kinds - {"NoneType"}, default="int") + "?" * ("NoneType" in kinds)
            return self.graph.insert("prim::ListConstruct", items, [element + "[]"]).outputs[0]
        if isinstance(argument, torch.dtype | torch.layout | torch.memory_format):
            argument = _CODES.get(argument, argument)
        if not isinstance(argument, int | float | str | torch.device | None):
            raise Unsupported(f"the argument {argument!r} is not supported")
        key = type(argument), argument.hex() if isinstance(argument, float) else repr(argument)
        if key not in self._constants:
            self._constants[key] = self.graph.constant(argument)
        return self._constants[key]

    def _call(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        target: Any = node.target
        if target is operator.getitem:
            return args[0][args[1]]
        if target is torch.ops.aten._assert_tensor_metadata.default:
            return None  # The program's signature holds the same facts.
        if target is torch.ops.aten.detach_.default:
            return args[0]
        if target is torch.ops.higher_order.wrap_with_set_grad_enabled:
            return self.run(args[1], args[2:])
        if target is torch.ops.higher_order.wrap_with_autocast and not args[2]:
            return self.run(args[4], args[5:])
        if isinstance(target, torch._ops.HigherOrderOperator):
            raise Unsupported(f"{target.name()} is not supported\n  at {_source_mark(node)}")

        example = node.meta.get("val")
        if not isinstance(target, torch._ops.OpOverload):
            kind = "python::" + target.__name__
            return self._insert(node, kind, args, [example]).outputs[0]

        schema = target._schema
        arguments = [
            args[index]
            if index < len(args)
            else kwargs.get(parameter.name, parameter.default_value)
            for index, parameter in enumerate(schema.arguments)
        ]
        count = len(schema.returns)
        examples = [example] if count == 1 else example or [None] * count
        made = self._insert(node, schema.name, arguments, examples)
        if target.name() not in _known_overloads():
            made._add_attribute("overload", schema.overload_name)
        results = [
            self._insert(node, "prim::ListUnpack", [output], items).outputs
            if isinstance(items, list | tuple)
            else output
            for output, items in zip(made.outputs, examples, strict=True)
        ]
        return results[0] if count == 1 else results

    def _insert(self, node: fx.Node, kind: str, arguments: Any, examples: Any) -> Node:
        inputs = [self.value(argument) for argument in arguments]
        made = self.graph.insert(kind, inputs, [_type_text(example) for example in examples])
        made.source = _source_mark(node)
        for output in made.outputs:
            output.name = node.name
        if torch.get_default_dtype() != torch.float32:
            made._add_attribute("default_dtype", _CODES[torch.get_default_dtype()])
        return made


def import_program(
    exported: torch.export.ExportedProgram, names: list[str], weight: WeightLookup
) -> Graph:
    """`names` are those of the inputs, and `weight` gives a tensor's name and Fuseline's copy."""
    importer = _Importer()
    graph = importer.graph
    stored: dict[str, Any] = {**exported.state_dict, **exported.constants}
    placeholders = exported.graph.find_nodes(op="placeholder")
    given = iter(names)

    inputs: list[Value | None] = []
    for node, spec in zip(placeholders, exported.graph_signature.input_specs, strict=True):
        if spec.kind == InputKind.USER_INPUT:
            inputs.append(graph.add_input(next(given), _type_text(node.meta["val"])))
        elif not node.users:
            inputs.append(None)
        elif spec.target is not None and isinstance(stored.get(spec.target), torch.Tensor):
            name, copy = weight(spec.target, stored[spec.target])
            inputs.append(value := graph.constant(copy))
            value.name = name
            if stored[spec.target].dim() > 0:
                value.node._add_attribute("weight", name)
        else:
            raise Unsupported(
                f"the program's {spec.kind.name.lower()} {node.name} is not supported"
            )

    for output in importer.run(exported.graph_module, inputs):
        graph.add_output(importer.value(output))
    return graph
