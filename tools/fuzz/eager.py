"""Runs a graph in eager PyTorch."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch

import fuseline
from fuzz.memory import copied, differs, tensors_in
from fuzz.operators import REFUSALS, Operator, table
from fuzz.unspecified import Unspecified, run_if_specified

Step = Callable[[Operator, list[Any]], list[Any]]

_OF_SCRIPTS = {"prim::TupleConstruct", "prim::TupleUnpack", "aten::append", "aten::_set_item"}

DRAW_SEED = 1
"""PyTorch's seed for a call of Fuseline that draws random numbers."""


class Refused(Exception):
    """PyTorch raised `error` at `node`."""

    def __init__(self, node: fuseline.Node, error: Exception) -> None:
        first_line = str(error).strip().partition("\n")[0]
        super().__init__(f"{node.kind}: {type(error).__name__}: {first_line}")
        self.node, self.error = node, error


def apply(operator: Operator, arguments: list[Any]) -> list[Any]:
    """PyTorch's results, but with Fuseline's values where PyTorch leaves them open.

    Those of `empty` are zeros. Those of a random operator are what the interpreter gives as the
    first draw under `DRAW_SEED`, so a program may have only one.
    """
    drawn = _draw(operator, copied(arguments)) if operator.is_random else []
    results = run_if_specified(operator, arguments)
    if "empty" in operator.stem:
        results[0].zero_()
    for result, values in zip(results, drawn, strict=False):
        if result.shape == values.shape and differs(result, values).any():
            result.copy_(values)
    return results


def _draw(operator: Operator, arguments: list[Any]) -> list[torch.Tensor]:
    graph = fuseline.Graph()
    inputs = [graph.add_input("x", "Any") for _ in arguments]
    node = graph.insert(operator.kind, inputs, ["Tensor"] * len(operator.schema.returns))
    for value in node.outputs:
        graph.add_output(value)
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(DRAW_SEED)
            return list(tensors_in(fuseline.interpret(graph, *arguments)))
    except fuseline.Error:
        return []  # It will refuse the whole program too, and that is judged.


def evaluate(graph: fuseline.Graph, inputs: Sequence[Any], step: Step = apply) -> list[Any]:
    """The graph's outputs, with `step` running each operator."""
    if any(node.blocks or node.kind in _OF_SCRIPTS for node in graph.nodes):
        return _run_script(graph, inputs)
    values = dict(zip(graph.inputs, inputs, strict=True))
    for node in graph.nodes:
        arguments = [values[value] for value in node.inputs]
        values.update(zip(node.outputs, _run_node(node, arguments, step), strict=True))
    return [values[value] for value in graph.outputs]


def _run_script(graph: fuseline.Graph, inputs: Sequence[Any]) -> list[Any]:
    """TorchScript's own interpreter reads the graph's text."""
    # Its parser lacks the form in which it prints a node without results.
    text = re.sub(r"^( *) = ", r"\1", str(graph), flags=re.MULTILINE)
    try:
        parsed: Any = torch._C.parse_ir(text)
        parsed.makeMultiOutputIntoTuple()
        function = torch._C._create_function_from_graph("f", parsed)
    except RuntimeError as error:
        raise Unspecified("TorchScript cannot read the graph") from error
    try:
        with torch.jit._fuser.optimized_execution(False):
            return [function(*inputs)]
    except (*REFUSALS, torch.jit.Error) as error:
        if re.search(r"INTERNAL ASSERT|Expected \w+ but got None", str(error)):
            raise Unspecified("TorchScript's interpreter frees a value too early") from error
        raise Refused(graph.nodes[-1], error) from error


def _run_node(node: fuseline.Node, arguments: list[Any], step: Step) -> list[Any]:
    if node.kind == "prim::Constant":
        constant = node.outputs[0]._constant()
        return [torch.device(constant) if str(node.outputs[0].type) == "Device" else constant]
    if node.kind == "prim::ListConstruct":
        return [arguments]
    if node.kind == "prim::ListUnpack":
        if len(arguments[0]) != len(node.outputs):
            raise Unspecified("the list has another length than the graph was made for")
        return list(arguments[0])

    operator = table().get(node._schema() or "")
    if operator is None or not operator.is_in_pytorch:
        raise Unspecified("PyTorch lacks this form of an operator")
    try:
        return step(operator, arguments)
    except REFUSALS as error:
        raise Refused(node, error) from error
