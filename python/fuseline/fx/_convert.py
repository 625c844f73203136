"""Turns a `torch.fx.GraphModule` into a `Graph` and back. No tensor's data is touched."""

import copy
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from fuseline import _torch_private as private
from fuseline._aten import ATEN_CODES, is_known, type_text
from fuseline._core import GraphBuilder, Node, Unsupported, Value
from fuseline._operator_effects import Effects
from fuseline.fx._effects import effects_of

__all__ = ["FxGraph"]

# ATen's schemas take these as numbers.
_ENUMS = {"ScalarType": torch.dtype, "Layout": torch.layout, "MemoryFormat": torch.memory_format}
_IMMUTABLE = (int, complex, range, type(...), *_ENUMS.values())
_INDEXES = ("prim::TupleIndex", "aten::__getitem__")
_RESULT_TYPES = {"Tensor", "int", "float", "bool"}


def _example(node: fx.Node) -> Any:
    return node.meta.get("val", node.meta.get("example_value"))


def _type_of(example: object, default: str) -> str:
    if example is None:
        return default
    return "Any" if isinstance(example, list | tuple) else type_text(example)


def _result_type(result: Any, example: object) -> str:
    declared = str(result.type)
    if declared == "List[Tensor]":
        return "Tensor[]"
    return _type_of(example, declared if declared in _RESULT_TYPES else "Any")


def _is_tensor(value: Value) -> bool:
    text = str(value.type)
    return value.type.holds_tensor and text != "Any" and not text.endswith("[]")


def _decoded(parameter: Any, argument: Any) -> Any:
    """The dtype, layout or memory format that a number stands for."""
    if type(argument) is int:
        kind = _ENUMS.get(str(parameter.real_type).removeprefix("Optional[").removesuffix("]"))
        for item, code in ATEN_CODES.items():
            if type(item) is kind and code == argument:
                return item
    return argument


def _maker(aggregate: Any) -> Callable[..., Any]:
    """What makes a slice, a dictionary or a named tuple like this one from its items."""
    if isinstance(aggregate, dict):
        keys = list(aggregate)
        return lambda *items: dict(zip(keys, items, strict=True))
    return type(aggregate)


class FxGraph:
    """A `GraphModule` as a `Graph`, which passes may edit before it is exported again.

    ATen overloads become ATen nodes, and all other calls `fx::call` nodes. A call for which
    `keep_apart` is true is never merged with another. The module is left as it is.
    """

    def __init__(
        self, module: fx.GraphModule, keep_apart: Callable[[fx.Node], bool] = lambda node: False
    ) -> None:
        self._builder = GraphBuilder()
        self.graph = self._builder.graph
        self._module = module
        self._keep_apart = keep_apart
        self._values: dict[fx.Node, Value] = {}
        self._origins: dict[Node | Value, tuple[str, fx.Node]] = {}  # With the kind it was given.
        self._literals: dict[object, Value] = {}
        self._objects: dict[Value, Any] = {}
        self._makers: dict[Node, Callable[..., Any]] = {}
        self._forms: dict[object, int] = {}
        self._mode = 0
        for node in module.graph.nodes:
            if node.op == "output":
                self._import_output(node)
            else:
                self._values[node] = value = self._import(node)
                value.name = node.name

    def export(self) -> fx.GraphModule:
        """A new module that shares the first one's parameters and submodules."""
        made = fx.Graph()
        made.set_codegen(copy.copy(private.code_generator(self._module.graph)))
        values: dict[Value, Any] = {}
        for value in self.graph.inputs:
            known = self._origins.get(value)
            values[value] = made.node_copy(known[1]) if known else made.placeholder(value.name)
        tuples: dict[tuple[Value, ...], fx.Node] = {}
        for node in self.graph.nodes:
            self._export(made, node, values, tuples)

        outputs = [_read(made, values, value) for value in self.graph.outputs]
        result = outputs[0] if self._gather is None and len(outputs) == 1 else tuple(outputs)
        _copy(made, self._output, (outputs if self._gather is list else result,), {})
        module = fx.GraphModule(self._module, made, type(self._module).__name__)
        module.meta.update(self._module.meta)
        return module

    def _import(self, node: fx.Node) -> Value:
        if node.op == "placeholder":
            presumed = "Tensor" if node.type in (None, torch.Tensor) else "Any"
            value = self.graph.add_input(node.name, _type_of(_example(node), presumed))
            self._origins[value] = "", node
            return value
        if node.op == "get_attr":
            attribute = operator.attrgetter(str(node.target))(self._module)
            result = "Tensor" if isinstance(attribute, torch.Tensor) else "Any"
            state = Effects("fx::get_attr() -> Tensor(*)")
            return self._insert(node, "fx::get_attr", [], [result], state).outputs[0]

        if isinstance(node.target, private.OpOverload) and (effects := effects_of(node, [])):
            return self._import_overload(node, node.target, effects)
        arguments = [self._value(item) for item in (*node.args, *node.kwargs.values())]
        if kind := self._index_kind(node, arguments):
            made = self._builder.insert(kind, arguments, [_type_of(_example(node), "Any")])
            self._origins[made] = kind, node
            return made.outputs[0]

        effects = effects_of(node, [_is_tensor(value) for value in arguments[: len(node.args)]])
        result = _type_of(_example(node), "Tensor" if effects and effects.gives_tensor else "Any")
        made = self._insert(node, "fx::call", arguments, [result], effects)
        if effects is None and not (node.users and node.all_input_nodes):
            self._mode += 1  # It may switch autocast or gradients, which changes all that follows.
        return made.outputs[0]

    def _index_kind(self, node: fx.Node, arguments: list[Value]) -> str | None:
        if node.target is not operator.getitem or type(node.args[1]) is not int:
            return None
        if self._keep_apart(node):
            return None
        if arguments[0].node.kind == "prim::TupleConstruct":
            return _INDEXES[0]
        return _INDEXES[1] if str(arguments[0].type).endswith("[]") else None

    def _import_overload(self, node: fx.Node, op: Any, effects: Effects) -> Value:
        schema = private.schema_of(op)
        given = [*node.args]
        given += [node.kwargs.get(p.name, p.default_value) for p in schema.arguments[len(given) :]]
        arguments = [self._value(argument, for_schema=True) for argument in given]

        count, example = len(schema.returns), _example(node)
        examples = [example] if count == 1 else example or [None] * count
        types = [_result_type(*pair) for pair in zip(schema.returns, examples, strict=True)]
        overload = {} if is_known(op.name()) else {"overload": schema.overload_name}
        made = self._insert(node, schema.name, arguments, types, effects, **overload)
        if count == 0:
            return self._value(None)
        if count == 1:
            return made.outputs[0]
        return self._builder.insert("prim::TupleConstruct", made.outputs, ["Any"]).outputs[0]

    def _import_output(self, node: fx.Node) -> None:
        result: Any = node.args[0]
        self._output = node
        self._gather = (
            list if isinstance(result, list) else tuple if type(result) is tuple else None
        )
        for item in result if self._gather else [result]:
            self.graph.add_output(self._value(item))

    def _insert(
        self,
        origin: fx.Node,
        kind: str,
        inputs: list[Value],
        types: list[str],
        effects: Effects | None,
        **others: object,
    ) -> Node:
        attributes = effects.attributes() if effects else {}
        if kind.startswith("fx::"):
            target = origin.target
            attributes["target"] = getattr(target, "__name__", str(target))
            identity = target if isinstance(target, str) else id(target)
            attributes["form"] = self._form((origin.op, identity, *origin.kwargs))
        if self._keep_apart(origin):
            attributes["unique"] = origin.name
        if self._mode:
            attributes["mode"] = self._mode
        made = self._builder.insert(kind, inputs, types, {**attributes, **others})
        self._origins[made] = kind, origin
        return made

    def _form(self, key: object) -> int:
        """Numbers what the graph's text cannot hold, so that equal things look equal to passes."""
        return self._forms.setdefault(key, len(self._forms))

    def _value(self, argument: Any, for_schema: bool = False) -> Value:
        if isinstance(argument, fx.Node):
            return self._values[argument]
        if isinstance(argument, list | tuple | dict | slice):
            return self._aggregate(argument, for_schema)
        if for_schema and isinstance(argument, tuple(_ENUMS.values())):
            argument = ATEN_CODES.get(argument, argument)

        kind = type(argument)
        is_constant = kind in (type(None), bool, float, str, torch.device)
        is_constant |= kind is int and -(2**63) <= argument < 2**63
        is_immutable = is_constant or isinstance(argument, _IMMUTABLE)
        key = (kind, repr(argument)) if is_immutable else id(argument)
        if key not in self._literals:
            if is_constant:
                value = self._builder.constant(argument)
            else:
                result = "Scalar" if is_immutable else "Any"
                attributes = {"schema": f"fx::object() -> {result}(*)", "form": self._form(key)}
                value = self._builder.insert("fx::object", [], [result], attributes).outputs[0]
            self._literals[key] = value
            self._objects[value] = argument
        return self._literals[key]

    def _aggregate(self, argument: Any, for_schema: bool) -> Value:
        parts = argument.values() if isinstance(argument, dict) else argument
        if isinstance(argument, slice):
            parts = argument.start, argument.stop, argument.step
        items = [self._value(part, for_schema) for part in parts]

        if isinstance(argument, list) or (for_schema and isinstance(argument, tuple)):
            kinds = {"Tensor" if _is_tensor(item) else str(item.type) for item in items} or {"int"}
            element = kinds.pop() if len(kinds) == 1 else "Any"
            return self._builder.insert("prim::ListConstruct", items, [element + "[]"]).outputs[0]
        if isinstance(argument, tuple) and not hasattr(argument, "_fields"):
            return self._builder.insert("prim::TupleConstruct", items, ["Any"]).outputs[0]

        keys = repr(list(argument)) if isinstance(argument, dict) else ""
        form = self._form((type(argument), keys))
        attributes = {"schema": "fx::aggregate(...) -> Any", "form": form}
        made = self._builder.insert("fx::aggregate", items, ["Any"], attributes)
        self._makers[made] = _maker(argument)
        return made.outputs[0]

    def _export(
        self,
        made: fx.Graph,
        node: Node,
        values: dict[Value, Any],
        tuples: dict[tuple[Value, ...], fx.Node],
    ) -> None:
        outputs = node.outputs
        if node.kind in ("prim::Constant", "fx::object"):
            values[outputs[0]] = self._literal(made, outputs[0])
            return
        if node.kind == "prim::TupleConstruct" and tuple(node.inputs) in tuples:
            values[outputs[0]] = tuples[tuple(node.inputs)]
            return

        result = self._export_result(made, node, [_read(made, values, v) for v in node.inputs])
        if len(outputs) == 1:
            values[outputs[0]] = result
        elif outputs:
            tuples[tuple(outputs)] = result
            values.update({value: _Item(result, index) for index, value in enumerate(outputs)})

    def _literal(self, made: fx.Graph, value: Value) -> Any:
        if value in self._objects:
            return self._objects[value]
        constant = value._constant()
        if not isinstance(constant, torch.Tensor):
            return constant
        options: dict[str, Any] = {"dtype": constant.dtype, "device": constant.device}
        flat = made.call_function(torch.tensor, (constant.flatten().tolist(),), options)
        return made.call_function(torch.ops.aten.view.default, (flat, list(constant.shape)))

    def _export_result(self, made: fx.Graph, node: Node, inputs: list[Any]) -> Any:
        if node in self._makers:
            return self._makers[node](*inputs)
        if node.kind in ("prim::ListConstruct", "prim::TupleConstruct"):
            return inputs if node.kind == "prim::ListConstruct" else tuple(inputs)

        kind, origin = self._origins.get(node, ("", None))
        if origin is None or kind != node.kind:
            return _new_call(made, node, inputs)
        count = len(origin.args)
        if kind.startswith("fx::") or kind in _INDEXES:
            keywords = dict(zip(origin.kwargs, inputs[count:], strict=True))
            return _copy(made, origin, tuple(inputs[:count]), keywords)
        schema = private.schema_of(origin.target)
        return _copy(made, origin, *_spelled(schema, inputs, count, origin.kwargs))


class _Item:
    """One of a call's several results, which gets a node only if it is read."""

    def __init__(self, call: fx.Node, index: int) -> None:
        self.arguments = call, index


def _read(made: fx.Graph, values: dict[Value, Any], value: Value) -> Any:
    if isinstance(item := values[value], _Item):
        values[value] = made.call_function(operator.getitem, item.arguments)
    return values[value]


def _copy(made: fx.Graph, origin: fx.Node, args: Any, kwargs: dict[str, Any]) -> fx.Node:
    node = made.create_node(origin.op, origin.target, args, kwargs, origin.name, origin.type)
    node.meta = copy.copy(origin.meta)
    return node


def _spelled(
    schema: Any, inputs: list[Any], positional: int, named: Any
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A call's arguments, without the defaults that are not among the `named`."""
    pairs = list(zip(schema.arguments, inputs, strict=False))
    kwargs = {
        parameter.name: _decoded(parameter, argument)
        for parameter, argument in pairs[positional:]
        if parameter.name in named
        or not parameter.has_default_value()
        or repr(argument) != repr(parameter.default_value)
    }
    order = {name: kwargs[name] for name in named if name in kwargs}
    return tuple(_decoded(*pair) for pair in pairs[:positional]), order | kwargs


def _new_call(made: fx.Graph, node: Node, inputs: list[Any]) -> fx.Node:
    """A node that a pass made names no overload, so PyTorch chooses one when it runs."""
    namespace, _, name = node.kind.partition("::")
    packet = getattr(getattr(torch.ops, namespace), name, None)
    if isinstance(packet, private.OpOverloadPacket) and not node.blocks:
        schemas = [private.schema_of(getattr(packet, overload)) for overload in packet.overloads()]
        for schema in sorted(schemas, key=lambda schema: len(schema.arguments)):
            if len(schema.arguments) >= len(inputs) and len(schema.returns) == len(node.outputs):
                positional = sum(not parameter.kwarg_only for parameter in schema.arguments)
                return made.call_function(packet, *_spelled(schema, inputs, positional, ()))
    raise Unsupported(f"{node.kind} cannot be exported to torch.fx")
