"""Makes a program of a graph from `torch.compile`, where Dynamo guards all that the code reads.

The graph is recorded at its first call, like any other Python code.
"""

import operator
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from fuseline import _torch_private as private
from fuseline._capture.declarations import Declaration
from fuseline._capture.outside_weights import OutsideWeights
from fuseline._capture.recorded_call import RecordedCall
from fuseline._capture.source import Source
from fuseline._capture.tensors import Resources
from fuseline._core import Error, ProgramCache, Unsupported
from fuseline._program import Program
from fuseline._program.fallback import Fallback
from fuseline._program.options import Options

# From a list of the arguments, which it may change, to one of the results.
Boxed = Callable[[list[Any]], list[Any]]


def picker(places: list[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """A fast function from a list to its items at `places`."""
    if len(places) > 1:
        return operator.itemgetter(*places)
    return operator.itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


def all_nodes(module: fx.GraphModule) -> list[fx.Node]:
    """The nodes of `module` and of its subgraphs."""
    graphs = (each.graph for each in module.modules() if isinstance(each, fx.GraphModule))
    return [node for graph in graphs for node in graph.nodes]


def example_of(node: fx.Node) -> Any:
    return node.meta.get("example_value", node.meta.get("val"))


def report_refusal(obstacle: Exception, *, strict: bool) -> None:
    """Warns that a graph runs in PyTorch, or raises if it may not."""
    if strict and isinstance(obstacle, Error):
        raise obstacle
    reason = next(iter(str(obstacle).strip().splitlines()), "")
    if not isinstance(obstacle, Error):
        reason = f"tracing it fails ({type(obstacle).__name__}: {reason})"
    if strict:
        raise Unsupported(f"a graph would run in PyTorch, because {reason}") from obstacle
    warnings.warn(f"Fuseline leaves a graph to PyTorch, because {reason}", stacklevel=1)


def _respell(node: fx.Node) -> None:
    if str(node.target) == "prims.fma.default":
        # Dynamo writes `addcmul_` and the like with an operator of Inductor's.
        term, factor, total = node.args
        if isinstance(factor, fx.Node) and isinstance(example_of(factor), torch.Tensor):
            node.target, node.args = torch.addcmul, (total, term, factor)
        else:
            node.target, node.args, node.kwargs = torch.add, (total, term), {"alpha": factor}


class TracedGraph:
    def __init__(self, module: fx.GraphModule, options: Options) -> None:
        self._module, self._options = module, options._replace(threads=torch.get_num_threads())
        self._inputs = list(module.graph.find_nodes(op="placeholder"))
        self._is_refused = False
        for node in module.graph.find_nodes(op="get_attr"):
            if isinstance(operator.attrgetter(node.target)(module), private.FakeTensor):
                raise Unsupported("PyTorch's tracer has lost one of its tensors")
        for node in all_nodes(module):
            _respell(node)

        # A result that is an argument or a constant need not pass through the program.
        self._results: list[Any] = list(module.graph.output_node().args[0])  # type: ignore[arg-type]
        nodes = dict.fromkeys(result for result in self._results if isinstance(result, fx.Node))
        self._computed = [node for node in nodes if node.op != "placeholder"]
        for each in module.modules():
            if isinstance(each, fx.GraphModule):
                each.recompile()

    def written(self, arguments: list[Any]) -> set[int]:
        """The places of the arguments that a call may write."""
        places = [*range(len(arguments))]
        source = self._source(places, {})
        resources = Resources(
            source.own, OutsideWeights(), ProgramCache(Options(threads=1, exact=True), Fallback())
        )
        call = source.call(tuple(arguments), {})
        with RecordedCall(source, resources, call, is_trial=True) as trial:
            trial.run({})
            written = {id(tensor) for tensor in trial.recording.effects.written}
        return {place for place in places if id(arguments[place]) in written}

    def compile(self, frozen: dict[int, torch.Tensor] | None = None) -> Boxed:
        """`frozen` has the arguments that are to be constants, by their places."""
        used = [place for place, node in enumerate(self._inputs) if node.users]
        constants = {place: x for place, x in (frozen or {}).items() if place in used}
        passed = [place for place in used if place not in constants]
        program, results = self._program(passed, constants), self._results

        place_of = {node: place for place, node in enumerate([*self._inputs, *self._computed])}
        picks = [
            place_of[result] if isinstance(result, fx.Node) else len(place_of) + index
            for index, result in enumerate(results)
        ]
        pick_inputs, pick_results = picker(passed), picker(picks)
        is_single, returns_only_made = len(self._computed) == 1, results == self._computed

        def call(values: list[Any]) -> list[Any]:
            if self._is_refused:
                return [*self._module.forward(*values)]
            try:
                made = program(*pick_inputs(values))
            except Unsupported as refusal:
                report_refusal(refusal, strict=self._options.strict)
                self._is_refused = True
                return call(values)
            made = (made,) if is_single else made
            return [*(made if returns_only_made else pick_results([*values, *made, *results]))]

        return call

    def _program(self, passed: list[int], frozen: dict[int, torch.Tensor]) -> Program:
        return Program(self._source(passed, frozen), **self._options._asdict())

    def _source(self, passed: list[int], frozen: dict[int, torch.Tensor]) -> Source:
        """It takes the arguments at `passed`, and returns what is computed."""
        module, values = self._module, list[Any]([None] * len(self._inputs))
        picks = [self._results.index(node) for node in self._computed]

        def forward(*given: Any) -> Any:
            arguments = values.copy()
            for place, value in zip(passed, given, strict=True):
                arguments[place] = value
            results = module.forward(*arguments)
            return results[picks[0]] if len(picks) == 1 else tuple(results[pick] for pick in picks)

        source = Source(forward, None, self._options.threads)
        source.is_trusted = True
        examples = tuple(example_of(self._inputs[place]) for place in passed)
        source.declaration = Declaration.of_examples(source.call(examples, {}), {})
        for place, tensor in frozen.items():
            values[place] = source.own.copy_tensor(tensor)
        return source
