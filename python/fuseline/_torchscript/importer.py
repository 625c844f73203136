"""Writes down the nodes of a TorchScript function or method, for the core's `lower_script`."""

import re
from collections.abc import Iterable
from typing import Any

import torch

from fuseline import _torch_private as private
from fuseline._aten import TORCH_FOLDER, is_known
from fuseline._core import Graph, GraphBuilder, Node, Unsupported, Value, lower_script
from fuseline._torchscript.calling import ScriptCalling
from fuseline._torchscript.plain import to_plain
from fuseline._torchscript.values import Constants, is_converted, recipe_for, script_type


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
    def __init__(self, threads: int | None) -> None:
        self._builder = GraphBuilder()
        self._constants = Constants(self._builder, threads)
        self._values: dict[int, Value] = {}
        self._modules: dict[int, tuple[Any, str]] = {}  # Each, and how its attributes' paths start.
        self._initial: dict[str, Value] = {}

    def run(self, function: Any) -> Graph:
        source = function.inlined_graph
        private.inline_forks(source)
        private.inline(source)
        graph = self._builder.graph
        inputs = list(zip(source.inputs(), function.schema.arguments, strict=True))
        if isinstance(function, torch.ScriptMethod):
            self._modules[inputs.pop(0)[0].unique()] = function.owner, ""
        for value, parameter in inputs:
            self._bind(value, graph.add_input(parameter.name, script_type(parameter.type)))
        for output in self._block(source):
            graph.add_output(output)
        return graph

    def _bind(self, value: Any, ours: Value) -> None:
        self._values[value.unique()] = ours
        if not ours.name and not value.debugName().isdigit():
            ours.name = re.sub(r"\.\d+$", "", value.debugName())

    def _value(self, value: Any) -> Value:
        if value.unique() in self._values:
            return self._values[value.unique()]
        if value.node().kind() == "prim::Constant":
            return self._constants.value(value.toIValue(), value.type(), value.debugName())
        # A module, of which only the attributes can be used.
        return self._insert("prim::ModuleAsValue", [], [value]).outputs[0]

    def _insert(
        self, kind: str, inputs: Iterable[object], outputs: Iterable[Any], **attributes: object
    ) -> Node:
        types = [script_type(output.type()) for output in outputs]
        return self._builder.insert(kind, [*inputs], types, attributes)

    def _block(self, block: Any) -> list[Value]:
        for node in block.nodes():
            if node.kind() == "prim::Constant":
                continue
            self._builder.locate(_source_mark(node), node.scopeName())
            is_access = node.kind() in ("prim::GetAttr", "prim::SetAttr")
            module = self._modules.get(node.inputsAt(0).unique()) if is_access else None
            results = self._access(node, *module) if module else self._operator(node)
            for output, result in zip(node.outputs(), results, strict=False):
                self._bind(output, result)
        return [*map(self._value, block.outputs())]

    def _access(self, node: Any, module: Any, start: str) -> list[Value]:
        path = start + node.s("name")
        if node.kind() == "prim::SetAttr":
            self._insert("prim::SetModuleAttr", [self._value(node.inputsAt(1))], [], name=path)
            return []
        value, output = module.getattr(node.s("name")), node.output()
        if isinstance(value, private.CompiledModule):
            self._modules[output.unique()] = value, f"{path}."
            return []
        if path not in self._initial:
            self._initial[path] = self._constants.value(value, output.type(), path)
        return self._insert(
            "prim::GetModuleAttr", [self._initial[path]], [output], name=path
        ).outputs

    def _operator(self, node: Any) -> list[Value]:
        inputs = list[object](map(self._value, node.inputs()))
        if node.kind() == "prim::isinstance":
            listed = re.findall(r"\[types=\[(.*)\]\]\(", str(node))[0]
            inputs.append(f"({listed})")
        made = self._insert(node.kind(), inputs, node.outputs(), **_attributes_of(node))
        for block in node.blocks():
            self._add_block(made, block)
        return made.outputs

    def _add_block(self, made: Node, block: Any) -> None:
        def body(inputs: list[Value]) -> list[Value]:
            for given, ours in zip(block.inputs(), inputs, strict=True):
                self._bind(given, ours)
            return self._block(block)

        self._builder.add_block(made, [script_type(x.type()) for x in block.inputs()], body)


def _attributes_of(node: Any) -> dict[str, object]:
    kind, schema = node.kind(), node.schema()
    if kind in ("prim::GetAttr", "prim::SetAttr"):
        return {"name": node.s("name")}
    if kind == "prim::ConstantChunk":
        return {"chunks": node.i("chunks"), "dim": node.i("dim")}
    if kind in ("prim::Enter", "prim::Exit"):
        return {"context": str(node.input().type())}
    name = schema.partition("(")[0]
    if not name or is_known(name):
        return {}
    attributes: dict[str, object] = {"overload": name.partition(".")[2], "schema": schema}
    return {**attributes, "random": 1} if node.isNondeterministic() else attributes


def import_script(function: Any, threads: int | None) -> tuple[Graph, ScriptCalling]:
    """The graph of a `ScriptFunction` or a `ScriptMethod`, with a copy of its weights."""
    lower_script(graph := _Importer(threads).run(function))
    parameters = function.schema.arguments[isinstance(function, torch.ScriptMethod) :]
    return graph, ScriptCalling(
        [parameter.name for parameter in parameters],
        sum(not parameter.kwarg_only for parameter in parameters),
        {x.name: to_plain(x.default_value) for x in parameters if x.has_default_value()},
        any(is_converted(parameter.type) for parameter in parameters),
        recipe_for(function.schema.returns[0].type),
    )


def function_of(source: Any) -> Any:
    """What calling a scripted or traced object runs."""
    if not isinstance(source, torch.nn.Module):
        return source
    if private.has_hooks(source):
        raise Unsupported("the module has hooks of its own; compile a module that holds it")
    if (forward := private.script_method(source, "forward")) is None:
        raise Unsupported("the module has no forward; compile one of its methods")
    return forward
