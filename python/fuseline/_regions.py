"""Runs a program as regions of generated code, with the calls between them in PyTorch."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from fuseline._assignments import memory_of
from fuseline._capture import Capture
from fuseline._core import Graph, Weight, share
from fuseline._importer import Importer, makes_tensors, type_text


class Region:
    """Native calls in a row. Its inputs are untyped, so its sizes open up as they vary."""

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
                    "Tensor" if makes_tensors(node) else type_text(node.meta.get("val")),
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
        self._storages = {memory_of(stored) for stored in self._stored.values()} - {None}

        self._steps: list[Region | Foreign] = []
        for native, run in itertools.groupby(capture.calls, lambda node: node.meta["native"]):
            calls = list(run)
            is_compiled = native and any(map(makes_tensors, calls))
            self._steps += [Region(calls, fixed, compile)] if is_compiled else map(Foreign, calls)
        self.programs = [step.program for step in self._steps if isinstance(step, Region)]

        last_use = {node: step for step in self._steps for node in step.inputs}
        returned = set(capture.output.all_input_nodes)
        self._spent = [
            [node for node in step.inputs if last_use[node] is step and node not in returned]
            for step in self._steps
        ]

    def start(self, inputs: list[Any]) -> dict[fx.Node, Any]:
        """The values that a call starts from."""
        return {**self._stored, **dict(zip(self.capture.inputs, inputs, strict=True))}

    def run(self, values: dict[fx.Node, Any], run_step: Callable[[Any, Any], None]) -> None:
        with torch.no_grad():
            for step, spent in zip(self._steps, self._spent, strict=True):
                run_step(step, values)
                for node in spent:
                    del values[node]

    def __call__(self, inputs: list[Any]) -> tuple[Any, ...]:
        values = self.start(inputs)
        self.run(values, lambda step, values: step(values))
        results: Any = fx.node.map_arg(self.capture.output.args[0], values.__getitem__)
        return tuple(self._detached(result) for result in results)

    def _detached(self, result: Any) -> Any:
        """The caller gets a copy of a weight, and so cannot change the program."""
        return result.clone() if memory_of(result) in self._storages else result
