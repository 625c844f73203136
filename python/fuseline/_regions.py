"""Runs a program as regions of generated code, with the calls between them in PyTorch."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from fuseline._assignments import memory_of
from fuseline._capture import Capture, operator_names
from fuseline._core import Error, Graph, Weight, share
from fuseline._importer import Importer, makes_tensors, open_type_text


def may_repeat(program: Any, inputs: list[Any], *, writes: bool) -> bool:
    """Whether a call that has just failed left its inputs as they were."""
    try:
        program._prepare(tuple(inputs), {})
    except Error:
        return True
    return not writes


def _writes(node: fx.Node) -> bool:
    is_operator = isinstance(node.target, torch._ops.OpOverload)
    return node.target._schema.is_mutable if is_operator else "blocks" in node.meta  # type: ignore[union-attr]


class Region:
    """Native calls in a row. Its inputs are untyped, so its sizes open up as they vary."""

    def __init__(
        self,
        calls: list[fx.Node],
        weights: dict[fx.Node, tuple[str, Weight]],
        compile: Callable[[Graph], Any],
        fallbacks: set[str],
    ) -> None:
        """If its program refuses a call that PyTorch takes, it adds itself to `fallbacks`."""
        self.calls, self.is_refused, self._fallbacks = calls, False, fallbacks
        inside = set(calls)
        used = dict.fromkeys(
            given for node in calls for given in node.all_input_nodes if given not in inside
        )
        self.inputs = [node for node in used if node not in weights]
        self._weights = {node: weights[node][1] for node in used if node in weights}
        self.outputs = [node for node in calls if not inside.issuperset(node.users)]

        importer = Importer()
        for node in used:
            if node in weights:
                importer.add_weight(node, *weights[node])
            else:
                importer.add_input(node, node.name, open_type_text(node))
        self.program = compile(importer.finish(calls, self.outputs))

    def __call__(self, values: dict[fx.Node, Any]) -> None:
        if self.is_refused:
            return self._run_in_pytorch(values)
        inputs = [values[node] for node in self.inputs]
        try:
            results = self.program(*inputs)
        except Error as refusal:
            if not may_repeat(self.program, inputs, writes=any(map(_writes, self.calls))):
                raise
            try:
                self._run_in_pytorch(values)
            except Exception:
                raise refusal from None
            self.is_refused = True
            return self._fallbacks.update(operator_names(self.calls))
        values.update(
            zip(self.outputs, [results] if len(self.outputs) == 1 else results or [], strict=True)
        )

    def _run_in_pytorch(self, values: dict[fx.Node, Any]) -> None:
        own = {node: values[node] for node in self.inputs}
        own.update({node: share(weight) for node, weight in self._weights.items()})
        for node in self.calls:
            if not node.meta.get("checks_limit"):
                Foreign(node)(own)
        values.update({node: own[node] for node in self.outputs})


class Foreign:
    def __init__(self, node: fx.Node) -> None:
        self.node, self.inputs = node, node.all_input_nodes

    def __call__(self, values: dict[fx.Node, Any]) -> None:
        node: Any = self.node
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
        values[node] = node.target(*args, **kwargs)


class Regions:
    def __init__(
        self, capture: Capture, compile: Callable[[Graph], Any], fallbacks: set[str]
    ) -> None:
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
            if native and any(map(makes_tensors, calls)):
                self._steps.append(Region(calls, fixed, compile, fallbacks))
            else:
                self._steps += map(Foreign, calls)
        self.programs = [step.program for step in self._steps if isinstance(step, Region)]

        last_use = {node: step for step in self._steps for node in step.inputs}
        returned = set(capture.output.all_input_nodes)
        self._spent = [
            [node for node in step.inputs if last_use[node] is step and node not in returned]
            for step in self._steps
        ]

    def start(self, inputs: Sequence[Any]) -> dict[fx.Node, Any]:
        """The values that a call starts from."""
        return {**self._stored, **dict(zip(self.capture.inputs, inputs, strict=True))}

    def run(self, values: dict[fx.Node, Any], run_step: Callable[[Any, Any], None]) -> None:
        with torch.no_grad():
            for step, spent in zip(self._steps, self._spent, strict=True):
                run_step(step, values)
                for node in spent:
                    del values[node]

    def __call__(self, *inputs: Any) -> tuple[Any, ...]:
        values = self.start(inputs)
        self.run(values, lambda step, values: step(values))
        results: Any = fx.node.map_arg(self.capture.output.args[0], values.__getitem__)
        return tuple(self._detached(result) for result in results)

    def _detached(self, result: Any) -> Any:
        """The caller gets a copy of a weight, and so cannot change the program."""
        return result.clone() if memory_of(result) in self._storages else result
