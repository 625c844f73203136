"""Runs a program as regions of generated code, with the calls between them in PyTorch."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch import fx

from fuseline._assignments import share_memory
from fuseline._capture import Capture
from fuseline._core import Graph, Weight, share
from fuseline._importer import Importer, type_text


def _makes_tensors(node: fx.Node) -> bool:
    return any(isinstance(leaf, torch.Tensor) for leaf in pytree.tree_leaves(node.meta.get("val")))


class Region:
    """Native calls in a row. Its inputs are untyped, so it is compiled for the sizes that come."""

    def __init__(
        self,
        calls: list[fx.Node],
        weights: dict[fx.Node, tuple[str, Weight]],
        compile: Callable[[Graph], Any],
    ) -> None:
        inside = set(calls)
        used = dict.fromkeys(
            given for node in calls for given in node.all_input_nodes if given not in inside
        )
        self.inputs = [node for node in used if node not in weights]
        self.outputs = [node for node in calls if not inside.issuperset(node.users)]

        importer = Importer()
        for node in used:
            if node in weights:
                importer.add_weight(node, *weights[node])
            else:
                importer.add_input(
                    node,
                    node.name,
                    "Tensor" if _makes_tensors(node) else type_text(node.meta.get("val")),
                )
        self.program = compile(importer.finish(calls, self.outputs))

    def __call__(self, values: dict[fx.Node, Any]) -> None:
        results = self.program(*(values[node] for node in self.inputs))
        values.update(
            zip(self.outputs, [results] if len(self.outputs) == 1 else results or [], strict=True)
        )


class Foreign:
    def __init__(self, node: fx.Node) -> None:
        self.node, self.inputs = node, node.all_input_nodes

    def __call__(self, values: dict[fx.Node, Any]) -> None:
        node: Any = self.node
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
        values[node] = node.target(*args, **kwargs)


class Regions:
    def __init__(self, capture: Capture, compile: Callable[[Graph], Any]) -> None:
        self.capture = capture
        foreign = [node for node in capture.calls if not node.meta["native"]]
        self.fallbacks = sorted(
            {
                node.target._schema.name
                for node in foreign
                if isinstance(node.target, torch._ops.OpOverload) and _makes_tensors(node)
            }
        )

        # A weight that may change is an input of the regions, so that none of them folds it.
        exposed = capture.written.union(
            *(node.all_input_nodes for node in foreign), capture.output.all_input_nodes
        )
        fixed = {
            node: (name, weight)
            for node, (name, weight) in capture.weights.items()
            if node not in exposed and isinstance(weight, Weight)
        }
        self._stored = {
            node: share(weight) if isinstance(weight, Weight) else weight
            for node, (_, weight) in capture.weights.items()
            if node not in fixed
        }

        self._steps: list[Region | Foreign] = []
        for native, run in itertools.groupby(capture.calls, lambda node: node.meta["native"]):
            calls = list(run)
            self._steps += [Region(calls, fixed, compile)] if native else map(Foreign, calls)
        self.programs = [step.program for step in self._steps if isinstance(step, Region)]

        last_use = {node: step for step in self._steps for node in step.inputs}
        returned = set(capture.output.all_input_nodes)
        self._spent = [
            [node for node in step.inputs if last_use[node] is step and node not in returned]
            for step in self._steps
        ]

    def start(self, tensors: list[torch.Tensor]) -> dict[fx.Node, Any]:
        """The values that a call starts from."""
        return {**self._stored, **dict(zip(self.capture.inputs, tensors, strict=True))}

    def run(self, values: dict[fx.Node, Any], run_step: Callable[[Any, Any], None]) -> None:
        with torch.no_grad():
            for step, spent in zip(self._steps, self._spent, strict=True):
                run_step(step, values)
                for node in spent:
                    del values[node]

    def __call__(self, tensors: list[torch.Tensor]) -> tuple[Any, ...]:
        values = self.start(tensors)
        self.run(values, lambda step, values: step(values))
        results: Any = fx.node.map_arg(self.capture.output.args[0], values.__getitem__)
        return tuple(self._detached(result) for result in results)

    def _detached(self, result: Any) -> Any:
        """The caller gets a copy of a weight, and so cannot change the program."""
        is_weight = any(share_memory(result, stored) for stored in self._stored.values())
        return result.clone() if is_weight else result
