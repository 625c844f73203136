"""Compiles a graph of ATen calls from `torch.compile`, where Dynamo guards all that it assumes."""

import functools
import operator
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._subclasses import FakeTensor

from fuseline._assignments import share_memory
from fuseline._call import Call, Template
from fuseline._capture import Capture
from fuseline._core import Error, Graph, Unsupported, Weight
from fuseline._dynamic_shapes import add_range
from fuseline._flatten import flatten, written_inputs
from fuseline._importer import Importer, is_plain, type_text
from fuseline._numbers import all_nodes, depends_on_data, expression_of, has_symbols
from fuseline._overflow import Arithmetic, Limits, check_when_read
from fuseline._program import Program
from fuseline._regions import Regions, may_repeat

_aten = torch.ops.aten

# The higher-order operators that compile.
CONTROL_FLOW = torch.ops.higher_order.cond, torch.ops.higher_order.while_loop

# From a list of the arguments, which it may change, to one of the results.
Boxed = Callable[[list[Any]], list[Any]]


def picker(places: list[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """A fast function from a list to its items at `places`."""
    if len(places) > 1:
        return operator.itemgetter(*places)
    return operator.itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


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


def _sizes(node: fx.Node) -> list[Any]:
    value = node.meta.get("val")
    return [*map(expression_of, value.shape)] if isinstance(value, torch.Tensor) else []


def _with_sizes_of(places: list[int], arguments: list[Any]) -> torch.Tensor:
    return torch.empty_strided([arguments[place] for place in places], [0] * len(places))


def _empty(sizes: Any, strides: Any, dtype: torch.dtype, _: list[Any]) -> torch.Tensor:
    return torch.empty_strided(sizes, strides, dtype=dtype, device="cpu")


def _restore_addition(node: fx.Node) -> None:
    """Dynamo writes `addcmul_` and its kin with an operator of Inductor's."""
    term, factor, total = node.args
    if isinstance(factor, fx.Node) and isinstance(factor.meta["val"], torch.Tensor):
        node.target, node.args = _aten.addcmul.default, (total, term, factor)
    else:
        node.target, node.args, node.kwargs = _aten.add.Tensor, (total, term), {"alpha": factor}


class _Opaque:
    """A higher-order operator as a plain function, which runs in PyTorch like any other."""

    def __init__(self, target: torch._ops.HigherOrderOperator) -> None:
        self._target, self.__name__ = target, target.name()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._target(*args, **kwargs)


class Traced:
    """The graph as the importer takes it. Its inputs are the arguments, and then a few more that
    are derived from them."""

    def __init__(
        self, module: fx.GraphModule, *, strict: bool, exact: bool, may_guard: bool = True
    ) -> None:
        """`may_guard` is false for a backward pass, which is compiled after Dynamo's guards."""
        self._module, self._strict, self._exact = module, strict, exact
        self._threads = torch.get_num_threads()
        self._inputs = list(module.graph.find_nodes(op="placeholder"))
        self._derived: list[Callable[[list[Any]], Any]] = []
        self._literals: dict[int, torch.Tensor] = {}

        for node in module.graph.nodes:
            is_higher = isinstance(node.target, torch._ops.HigherOrderOperator)
            if is_higher and node.target not in CONTROL_FLOW and not strict:
                node.target = _Opaque(node.target)
            elif str(node.target) == "prims.fma.default":
                _restore_addition(node)
        self._lift_literals()
        self._flat: fx.Graph | None = None
        try:
            self._lift_items()
            self._lift_empty_results()
            self._read_sizes_from_tensors()
            limits = self._prevent_overflow(may_guard)
            self._flat = flatten(module)
        except Exception as obstacle:
            self._give_up(obstacle)
            return
        check_when_read(self._flat, limits)
        self._inputs = list(self._flat.find_nodes(op="placeholder"))
        self._results: list[Any] = list(self._flat.output_node().args[0])  # type: ignore[arg-type]

    def written(self) -> set[int]:
        """The places of the arguments that a call may write."""
        nodes = written_inputs(self._flat) if self._flat else set(self._inputs)
        return {place for place, node in enumerate(self._inputs) if node in nodes}

    def compile(self, frozen: dict[int, torch.Tensor] | None = None) -> Boxed:
        """`frozen` has the arguments that are to be constants, by their places."""
        if self._flat is None:
            return self._run_in_pytorch

        # A result that is an argument or a literal need not pass through the program.
        results = self._results
        nodes = [result for result in results if isinstance(result, fx.Node)]
        computed = [node for node in dict.fromkeys(nodes) if node.op != "placeholder"]
        self._flat.output_node().args = (tuple(computed),)
        place_of = {node: place for place, node in enumerate([*self._inputs, *computed])}
        picks = [
            place_of[result] if isinstance(result, fx.Node) else len(place_of) + index
            for index, result in enumerate(results)
        ]

        constants = {**self._literals, **(frozen or {})}
        used = [place for place, node in enumerate(self._inputs) if node.users]
        passed = [place for place in used if place not in constants]
        try:
            run = self._build(self._flat, passed, {p: constants[p] for p in used if p in constants})
        except Error as obstacle:
            self._give_up(obstacle)
            return self._run_in_pytorch
        derived, pick_inputs, pick_results = self._derived, picker(passed), picker(picks)
        is_single = len(computed) == 1 and not isinstance(run, Regions)
        returns_only_made = results == computed

        def call(values: list[Any]) -> list[Any]:
            if self._flat is None:
                return self._run_in_pytorch(values)
            if derived:
                values = values + [derive(values) for derive in derived]
            try:
                made = run(*pick_inputs(values))
            except Error as refusal:
                return self._retry(run, [*pick_inputs(values)], values, refusal)
            made = (made,) if is_single else made or ()
            return [*(made if returns_only_made else pick_results([*values, *made, *results]))]

        return call

    def _give_up(self, obstacle: Exception) -> None:
        report_refusal(obstacle, strict=self._strict)
        self._module.recompile()
        self._flat = None

    def _run_in_pytorch(self, given: list[Any]) -> list[Any]:
        return [*self._module.forward(*given, *(derive(given) for derive in self._derived))]

    def _retry(self, run: Any, inputs: list[Any], values: list[Any], refusal: Error) -> list[Any]:
        """If PyTorch takes a call that the program has refused, it gets all later ones too."""
        is_whole = not self._strict and isinstance(run, Program)
        if not (is_whole and may_repeat(run, inputs, writes=bool(self.written()))):
            raise refusal
        self._module.recompile()
        try:
            results = [*self._module.forward(*values)]
        except Exception:
            raise refusal from None
        self._give_up(refusal)
        return results

    def _prevent_overflow(self, may_guard: bool) -> Limits:
        """Has Dynamo guard the ranges in which ints do not overflow, or leaves them to Python."""
        arithmetic = Arithmetic(self._module, with_guards=False)
        environment, limits = arithmetic.environment, arithmetic.limits()
        guarded = {x: most for x, most in (limits or {}).items() if arithmetic.is_input(x)}
        # Dynamo fails on a guard that narrows a range from `mark_dynamic`.
        is_narrowed = any(environment.var_to_range[x].upper.is_Integer for x in guarded)
        if limits is None or is_narrowed or (guarded and not may_guard):
            for node in all_nodes(self._module):
                node.meta["may_overflow"] = True
            return {}
        for symbol, most in guarded.items():
            environment.evaluate_expr(symbol <= most)
            environment.evaluate_expr(symbol >= -most)
        return limits

    def _add_input(self, example: Any, derive: Callable[[list[Any]], Any]) -> fx.Node:
        graph = self._module.graph
        with graph.inserting_after(self._inputs[-1]) if self._inputs else graph.inserting_before():
            node = graph.placeholder(f"derived_{len(self._derived)}")
        node.meta["val"] = example
        self._inputs.append(node)
        self._derived.append(derive)
        return node

    def _replace(self, node: fx.Node, other: fx.Node) -> None:
        node.replace_all_uses_with(other)
        self._module.graph.erase_node(node)

    def _lift_literals(self) -> None:
        for node in self._module.graph.find_nodes(op="get_attr"):
            value = operator.attrgetter(node.target)(self._module)
            if isinstance(value, FakeTensor):
                raise Unsupported("PyTorch's tracer has lost one of its tensors")
            if isinstance(value, torch.Tensor):
                if is_plain(value):
                    self._literals[len(self._inputs)] = value
                give = functools.partial(lambda value, _: value, value)
                self._replace(node, self._add_input(node.meta["val"], give))

    def _lift_items(self) -> None:
        """Dynamo passes a float that has varied as a tensor, and guards on an index that is one."""
        for place, holder in enumerate(list(self._inputs)):
            for node in list(holder.users):
                is_item = node.target in (_aten.item.default, _aten._local_scalar_dense.default)
                if is_item and not node.users:
                    self._module.graph.erase_node(node)
                elif is_item and not depends_on_data([node.meta["val"]]):
                    read = functools.partial(lambda place, given: given[place].item(), place)
                    self._replace(node, self._add_input(node.meta["val"], read))

    def _lift_empty_results(self) -> None:
        """Dynamo breaks the graph where an empty tensor grows, so PyTorch must have made that."""
        output = self._module.graph.output_node()
        for node in output.all_input_nodes:
            value = node.meta.get("val")
            if not isinstance(value, torch.Tensor) or not is_plain(value) or has_symbols([value]):
                continue
            values = (other.meta.get("val") for other in self._module.graph.nodes if other != node)
            if (
                node.op == "placeholder"
                or value.numel()
                or any(share_memory(value, x) for x in values)
            ):
                continue
            make = functools.partial(_empty, value.shape, value.stride(), value.dtype)
            output.replace_input_with(node, self._add_input(value, make))

    def _read_sizes_from_tensors(self) -> None:
        """A plan would not know that an int is one of the tensors' sizes, or a factor of one. Only
        a size can have a name, so an empty tensor brings along those that no other has."""
        sizes = {
            size: (node, dim) for node in self._inputs for dim, size in enumerate(_sizes(node))
        }
        symbols = set().union(*(size.free_symbols for size in sizes))
        integers = {
            place: node.meta["val"]
            for place, node in enumerate(self._inputs)
            if isinstance(node.meta.get("val"), torch.SymInt)
            and expression_of(node.meta["val"]) in symbols
        }
        if lacking := [place for place in integers if expression_of(integers[place]) not in sizes]:
            with next(iter(sizes.values()))[0].meta["val"].fake_mode:
                example = _with_sizes_of(lacking, [node.meta.get("val") for node in self._inputs])
            carrier = self._add_input(example, functools.partial(_with_sizes_of, lacking))
            sizes.update({size: (carrier, dim) for dim, size in enumerate(_sizes(carrier))})

        for place, value in integers.items():
            with self._module.graph.inserting_after(self._inputs[-1]):
                size = self._module.graph.call_function(
                    _aten.sym_size.int, sizes[expression_of(value)]
                )
            size.meta["val"] = value
            self._inputs[place].replace_all_uses_with(size)

    def _build(
        self, graph: fx.Graph, passed: list[int], constants: dict[int, torch.Tensor]
    ) -> Callable[..., Any]:
        for node in self._inputs:
            node.meta["is_argument"] = False
        for place in passed:
            self._inputs[place].meta["is_argument"] = True
        weights: dict[fx.Node, tuple[str, Any]] = {
            self._inputs[place]: (self._inputs[place].name, Weight(tensor, self._threads))
            for place, tensor in constants.items()
        }
        call = Call([], (None,) * len(passed), {})
        capture = Capture(graph, call, [*range(len(passed))], weights, Template.of(())[0])
        opaque = {n.target.__name__ for n in capture.calls if isinstance(n.target, _Opaque)}
        names = ", ".join(sorted(capture.fallbacks | opaque))
        if capture.is_native or (names and self._strict):
            return self._program(_imported(capture))
        if names:
            warnings.warn(f"Fuseline runs these in PyTorch: {names}", stacklevel=1)
        return Regions(capture, self._program, set())

    def _program(self, graph: Graph) -> Program:
        program = Program(graph, self._threads, True, self._exact)
        program._shares_threads = True
        return program


def _imported(capture: Capture) -> Graph:
    """Each symbolic size and int is open from the first call."""
    sizes = dict.fromkeys(size for node in capture.inputs for size in _sizes(node))
    names = {size: f"size{index}" for index, size in enumerate(sizes)}

    def text(size: Any) -> str:
        if size.is_Integer:
            return str(size)
        if size.is_Add or size.is_Mul:
            parts = [text(part) for part in size.args]
            if all(parts):
                return f"({(' + ' if size.is_Add else '*').join(parts)})"
        if size.is_Pow and size.exp.is_Integer and size.exp > 0 and text(size.base):
            return "*".join([text(size.base)] * int(size.exp))
        return names.get(size, "")

    importer = Importer()
    for node in capture.inputs:
        example = node.meta["val"]
        importer.add_input(node, node.name, type_text(example, [*map(text, _sizes(node))]))
        if isinstance(example, torch.SymInt):
            add_range(importer.graph, importer.values[node], None, None)
    for node, (name, weight) in capture.weights.items():
        assert isinstance(weight, Weight)
        importer.add_weight(node, name, weight)
    return importer.finish(capture.calls, capture.output.args[0])  # type: ignore[arg-type]
