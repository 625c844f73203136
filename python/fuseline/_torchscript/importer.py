"""Turns a TorchScript function or method into a `Graph`, node by node."""

import re
from collections.abc import Iterable
from typing import Any

import torch

from fuseline import _torch_private as private
from fuseline._aten import TORCH_FOLDER, is_known, type_text
from fuseline._core import Graph, GraphBuilder, Node, Unsupported, Value
from fuseline._torchscript.attributes import Attributes, Module
from fuseline._torchscript.values import Constants, script_type

_IGNORED = {"aten::warn", "aten::set_grad_enabled"}
_RENAMED = {
    "prim::abs": "aten::abs",
    "aten::copy_.int": "aten::fill_",
    "aten::copy_.float": "aten::fill_",
    "aten::copy_.Tensor": "aten::copy_",
    "aten::split": "aten::split_with_sizes",
    "aten::index.Tensor_hacked_twin": "aten::index",
    "aten::index_put.hacked_twin": "aten::index_put",
    "aten::index_put_.hacked_twin": "aten::index_put_",
    "aten::cpu": "aten::lift_fresh",
    "prim::NumToTensor.bool": "prim::NumToTensor",
}
# The parameters of TorchScript's own forms of `to`, after the tensor.
_CONVERSIONS = {
    "aten::to.prim_Device": ["device", "dtype", "non_blocking", "copy"],
    "aten::to.prim_dtype": ["dtype", "non_blocking", "copy"],
    "aten::as_tensor": ["dtype", "device"],
    "aten::to.prim_other": ["non_blocking", "copy"],
}


def _source_mark(node: Any) -> str:
    """A script has one place for a node. A trace has a stack, of which the user's frame is best."""
    text = node.sourceRange()
    if not text.strip() and (uses := [use for x in node.outputs() for use in x.uses()]):
        text = uses[0].user.sourceRange()  # As for `isinstance` and `x.dtype`.
    if scripted := re.search(r'File "(.*)", line (\d+)', text):
        return ":".join(scripted.groups())
    frames = re.findall(r"^(.*)\((\d+)\): ", text, re.MULTILINE)
    own = [frame for frame in frames if not frame[0].startswith(TORCH_FOLDER)] or frames
    return ":".join(own[0]) if own else ""


class _Importer:
    def __init__(self, source: Any, owner: Any, threads: int | None) -> None:
        self._builder = GraphBuilder()
        self.graph = self._builder.graph
        self._constants = Constants(self._builder, threads)
        self._attributes = Attributes(source, owner)
        self._values: dict[int, Value] = {}

        self._variables: dict[str, Value] = {}
        for path, (value, kind) in self._attributes.variables.items():
            initial = self._constants.value(value, kind, path)
            (state,) = self._insert("prim::GetState", [initial], [kind], name=path).outputs
            state.name, self._variables[path] = path, state

    def bind(self, value: Any, ours: Value) -> None:
        self._values[value.unique()] = ours
        if not ours.name and not value.debugName().isdigit():
            ours.name = re.sub(r"\.\d+$", "", value.debugName())

    def finish(self, source: Any) -> Graph:
        self._nodes(source)
        self._builder.locate("", "")
        for output in source.outputs():
            self.graph.add_output(self._value(output))
        for path, value in self._variables.items():
            self._insert("prim::SetState", [value], [], name=path)
        return self.graph

    def constant(self, value: object, kind: Any) -> Value:
        return self._constants.value(value, kind)

    def _value(self, value: Any) -> Value:
        if value.unique() in self._values:
            return self._values[value.unique()]
        if value.node().kind() == "prim::Constant":
            return self._constants.value(value.toIValue(), value.type(), value.debugName())
        # A module, of which only the attributes can be used.
        return self._one("prim::ModuleAsValue", [], value.type())

    def _insert(
        self, kind: str, inputs: Iterable[object], types: Iterable[Any], **attributes: object
    ) -> Node:
        return self._builder.insert(kind, [*inputs], [*map(script_type, types)], attributes)

    def _one(self, kind: str, inputs: Iterable[object], result: Any) -> Value:
        return self._insert(kind, inputs, [result]).outputs[0]

    def _nodes(self, block: Any) -> None:
        for node in block.nodes():
            kind = node.kind()
            if kind == "prim::Constant" or kind in _IGNORED:
                continue
            self._builder.locate(_source_mark(node), node.scopeName())
            special = getattr(self, "_" + kind.removeprefix("prim::").lower() + "_node", None)
            results = special(node) if special else self._operator(node)
            for output, result in zip(node.outputs(), results, strict=False):
                self.bind(output, result)

    def _inputs(self, node: Any) -> list[Value]:
        return [self._value(value) for value in node.inputs()]

    def _operator(self, node: Any) -> list[Value]:
        schema, inputs = node.schema(), list[object](self._inputs(node))
        name, _, rest = schema.partition("(")
        types = [output.type() for output in node.outputs()]
        if name in _CONVERSIONS:
            given: dict[str, object] = {"non_blocking": False, "copy": False}
            given.update(zip(_CONVERSIONS[name], inputs[1:], strict=True))
            order = ["dtype", "layout", "device", "pin_memory", "non_blocking", "copy", "format"]
            return self._insert("aten::to", [inputs[0], *map(given.get, order)], types).outputs

        if name.endswith(".enum"):
            inputs = [
                self._one("prim::TupleIndex", [x, 0], private.StringType.get()) for x in inputs
            ]
        # The table has its own overloads for numbers and containers, and ATen's for tensors.
        attributes: dict[str, object] = {}
        if name and not is_known(name) and name not in _RENAMED:
            is_on_tensors = "Tensor" in rest and not rest.startswith("Dict")
            if is_on_tensors:
                attributes["overload"] = name.partition(".")[2]
            if is_on_tensors or not self._is_in_table(node.kind(), inputs, types):
                attributes["schema"] = schema
            if node.isNondeterministic():
                attributes["random"] = 1
        return self._insert(_RENAMED.get(name, node.kind()), inputs, types, **attributes).outputs

    def _is_in_table(self, kind: str, inputs: list[object], types: list[Any]) -> bool:
        trial = self._insert(kind, inputs, types)
        is_there = trial._schema() is not None
        trial.erase()
        return is_there

    def _add_block(self, made: Node, source: Any, paths: list[str], types: list[str]) -> None:
        """The last of a loop's inputs, which have these `types`, are the attributes at `paths`."""

        def body(inputs: list[Value]) -> list[Value]:
            for given, ours in zip(source.inputs(), inputs, strict=False):
                self.bind(given, ours)
            self._variables.update(zip(paths, inputs[len(inputs) - len(paths) :], strict=False))
            self._nodes(source)
            return [*map(self._value, source.outputs()), *map(self._variables.__getitem__, paths)]

        outer = self._variables.copy()
        self._builder.add_block(made, types, body)
        self._variables = outer

    def _if_node(self, node: Any) -> list[Value]:
        """An attribute that is assigned within is a further result, and a loop carries it."""
        paths, is_loop = self._attributes.assigned_in(node), node.kind() == "prim::Loop"
        types = [output.type() for output in node.outputs()]
        types += [self._attributes.variables[path][1] for path in paths]
        carried = [self._variables[path] for path in paths if is_loop]
        made = self._insert(node.kind(), [*self._inputs(node), *carried], types)
        for source in node.blocks():
            inputs = ["int", *map(script_type, types)] if is_loop else []
            self._add_block(made, source, paths, inputs)
        self._variables.update(zip(paths, made.outputs[node.outputsSize() :], strict=True))
        return made.outputs

    _loop_node = _if_node

    def _getattr_node(self, node: Any) -> list[Value]:
        name, kind = node.s("name"), node.output().type()
        module = self._attributes.module_of(node.input())
        if module is None:
            return [self._one("aten::__getitem__", [*self._inputs(node), name], kind)]
        if self._attributes.module_of(node.output()):
            return []
        path = module.path_of(name)
        return [self._variables.get(path) or self._constants.value(module.get(name), kind, path)]

    def _setattr_node(self, node: Any) -> list[Value]:
        owner, value = node.inputs()
        module = self._attributes.module_of(owner)
        if module is None:
            self._insert(
                "aten::_set_item", [self._value(owner), node.s("name"), self._value(value)], []
            )
        elif module.path_of(node.s("name")) in self._variables:
            self._variables[module.path_of(node.s("name"))] = self._value(value)
        return []

    def _createobject_node(self, node: Any) -> list[Value]:
        return [self._one("prim::DictConstruct", [], node.output().type())]

    def _enter_node(self, node: Any) -> list[Value]:
        """Of the context managers, only `torch.no_grad` is known, and it changes nothing here."""
        is_known = str(node.input().type()).endswith("grad_mode.no_grad")
        return [self._builder.constant(None)] if is_known else self._operator(node)

    _exit_node = _enter_node

    def _enumname_node(self, node: Any) -> list[Value]:
        place = ["prim::EnumName", "prim::EnumValue"].index(node.kind())
        return [self._one("prim::TupleIndex", [*self._inputs(node), place], node.output().type())]

    _enumvalue_node = _enumname_node

    def _isinstance_node(self, node: Any) -> list[Value]:
        listed = re.findall(r"\[types=\[(.*)\]\]\(", str(node))[0]
        return [self._one(node.kind(), [*self._inputs(node), f"({listed})"], node.output().type())]

    def _constantchunk_node(self, node: Any) -> list[Value]:
        arguments = [*self._inputs(node), node.i("chunks"), node.i("dim")]
        parts = self._one("aten::chunk", arguments, private.ListType.ofTensors())
        return self._insert("prim::ListUnpack", [parts], [x.type() for x in node.outputs()]).outputs


def import_script(
    function: Any, threads: int | None, examples: dict[str, Any] | None = None
) -> Graph:
    """The graph of a `ScriptFunction` or a `ScriptMethod`, with a copy of its weights.

    With `examples`, its inputs are only those, and tensors among them give it their types.
    """
    source = function.inlined_graph
    private.inline_forks(source)
    private.inline(source)
    inputs, parameters = list(source.inputs()), function.schema.arguments
    owner = Module(function.owner, "") if isinstance(function, torch.ScriptMethod) else None
    importer = _Importer(source, owner, threads)
    for value, parameter in list(zip(inputs, parameters, strict=True))[1 if owner else 0 :]:
        if examples is not None and parameter.name not in examples:
            importer.bind(value, importer.constant(parameter.default_value, parameter.type))
            continue
        example = (examples or {}).get(parameter.name)
        text = (
            type_text(example) if isinstance(example, torch.Tensor) else script_type(parameter.type)
        )
        importer.bind(value, importer.graph.add_input(parameter.name, text))
    return importer.finish(source)


def function_of(source: Any) -> Any:
    """What calling a scripted or traced object runs."""
    if not isinstance(source, torch.nn.Module):
        return source
    if private.has_hooks(source):
        raise Unsupported("the module has hooks of its own; compile a module that holds it")
    if (forward := private.script_method(source, "forward")) is None:
        raise Unsupported("the module has no forward; compile one of its methods")
    return forward
