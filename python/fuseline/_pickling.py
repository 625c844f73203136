"""Pickles closures, with PyTorch's operators and FX graphs in them, for a worker process."""

import functools
import operator
import types
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle  # type: ignore[import-untyped]
import torch
from torch import fx

from fuseline import _torch_private as private

# The classes that this process has pickled by value.
_originals: "weakref.WeakSet[type]" = weakref.WeakSet()


class _Reference:
    """Stands for a node among another's arguments."""

    def __init__(self, node: fx.Node) -> None:
        self.name = node.name


class _Call(NamedTuple):
    op: str
    target: Any
    name: str
    arguments: Any


def attributes_of(module: fx.GraphModule) -> dict[str, Any]:
    """The submodules, tensors and other objects that its graph names."""
    nodes = [node for node in module.graph.nodes if node.op in ("get_attr", "call_module")]
    return {node.target: operator.attrgetter(node.target)(module) for node in nodes}


def _find_operator(path: str) -> Any:
    return operator.attrgetter(path)(torch.ops)


def _build_module(attributes: dict[str, Any], calls: list[_Call], codegen: Any) -> fx.GraphModule:
    graph = fx.Graph()
    graph.set_codegen(codegen)
    nodes: dict[str, fx.Node] = {}
    for op, target, name, arguments in calls:
        args, kwargs = fx.node.map_aggregate(
            arguments, lambda leaf: nodes[leaf.name] if isinstance(leaf, _Reference) else leaf
        )
        nodes[name] = graph.create_node(op, target, args, kwargs, name)
    return fx.GraphModule(attributes, graph)


def _fill_class(fill: Callable[[type, Any], object], kind: type, state: Any) -> None:
    """Where a class was pickled, cloudpickle finds it again, and would replace its methods."""
    if kind not in _originals:
        fill(kind, state)


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, private.OpOverload | private.OpOverloadPacket):
            return _find_operator, (str(value),)
        if isinstance(value, private.HigherOrderOperator):
            return _find_operator, (f"higher_order.{value.name()}",)
        if isinstance(value, private.pytree.TreeSpec) and value.is_leaf():
            return private.pytree.tree_structure, (0,)  # Its class warns when it is unpickled.
        if type(value).__name__ == "DynamoConfigPatchProxy":  # In an exported program's checks.
            return private.patch_dynamo_config, (value.changes,)
        if isinstance(value, fx.GraphModule):
            # FX's own pickling traces the code again, which folds calls and drops others.
            reference: Any = _Reference
            calls = [
                _Call(n.op, n.target, n.name, fx.node.map_arg((n.args, n.kwargs), reference))
                for n in value.graph.nodes
            ]
            return _build_module, (attributes_of(value), calls, private.code_generator(value.graph))
        reduced = super().reducer_override(value)
        if isinstance(value, type) and reduced is not NotImplemented and len(reduced) == 6:
            _originals.add(value)
            return *reduced[:5], functools.partial(_fill_class, reduced[5])
        return reduced


def save(value: object, path: Path) -> None:
    """Writes what `torch.load` reads. Tensors that share memory still do afterwards."""
    torch.save(value, path, pickle_module=types.SimpleNamespace(__name__="", Pickler=Pickler))
