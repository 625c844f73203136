"""What export assumed of symbolic sizes: the calls for which a capture is right."""

import copy
import itertools
import operator
import re
from typing import Any

import sympy
import torch
from torch import fx
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.value_ranges import bound_sympy

from fuseline._core import Value
from fuseline._dynamic_shapes import Size, Sizes, add_range, bound, size_name
from fuseline._importer import Importer
from fuseline._numbers import add_expression, expression_of
from fuseline._overflow import Limits

_SIZE, _STRIDE = torch.ops.aten.sym_size.int, torch.ops.aten.sym_stride.int
_NUMEL = torch.ops.aten.sym_numel.default
_CONSTANT_SIZE = re.compile(r".*\.size\(\d+\) == \d+")


def _as_module(graph: fx.Graph) -> fx.GraphModule:
    """Asks tensors by their methods, which is faster than by their operators."""
    methods = {_SIZE: "size", _STRIDE: "stride", _NUMEL: "numel"}
    plain = copy.deepcopy(graph)
    for node in plain.nodes:
        if node.target in methods:
            node.op, node.target = "call_method", methods[node.target]
    return fx.GraphModule({}, plain)


class Assumptions:
    """Conditions on the inputs, as an FX graph. Python runs it to choose a capture. In a `Graph`
    they are the inputs' types, ranges and assertions, and so become part of each plan's signature.
    """

    def __init__(
        self,
        examples: list[Any],
        names: list[str],
        declared: Sizes,
        limits: Limits,
        *,
        from_two: bool,
        with_strides: bool,
    ) -> None:
        """Export assumes that a symbolic size is at least 2. Only `from_two` makes that binding."""
        self._graph = fx.Graph()
        self._inputs = [self._graph.placeholder(f"input{index}") for index in range(len(examples))]
        self._known: dict[Any, Any] = {}
        self._labels: dict[Any, Any] = {}  # What each symbol is called in messages.
        self._named: dict[Any, Any] = {}  # Each symbol that is a size, in terms of a name.
        self._least: dict[Any, int] = {}
        self._ranges: list[tuple[str | int, int | None, int | None]] = []
        self._conditions: list[tuple[Any, str]] = []
        self._assertions: list[tuple[Any, str]] = []  # Those that types and ranges do not state.

        tensors = {i: x for i, x in enumerate(examples) if isinstance(x, torch.Tensor)}
        sizes = {(i, dim): size for i, x in tensors.items() for dim, size in enumerate(x.shape)}
        integers = {i: value for i, value in enumerate(examples) if i not in tensors}
        strides = {
            (i, dim): tensors[i].stride(dim)
            for i, dim in sizes
            if expression_of(sizes[i, dim]) != 1
        }
        numbers = [*sizes.values(), *integers.values()]
        symbolic = [number for number in numbers if isinstance(number, torch.SymInt)]
        self._environment: Any = symbolic[0].node.shape_env if symbolic else None

        wanted = {key: declared.get(key) or Size(size_name(names[key[0]], key[1])) for key in sizes}
        for key in sorted(sizes, key=lambda key: not wanted[key].must_vary):
            self._define_size(expression_of(sizes[key]), key, wanted[key], from_two)
        for index, value in integers.items():
            self._define_integer(expression_of(value), index, names[index])
        for (index, dim), stride in strides.items() if with_strides else []:
            self._define_stride(expression_of(stride), index, dim, names[index])

        # These come before any condition whose arithmetic could overflow.
        for symbol in sorted(limits.keys() & self._known.keys(), key=str):
            for limit in symbol <= limits[symbol], symbol >= -limits[symbol]:
                if limit is not sympy.true:
                    self._require(self._node(limit), self._text(limit))

        # The text of each size of each input.
        self.sizes: list[list[str]] = [[] for _ in examples]
        for (index, dim), size in sizes.items():
            self.sizes[index].append(
                self._check_size(expression_of(size), index, dim, names[index])
            )
        for index, value in integers.items():
            self._check_equal(self._inputs[index], expression_of(value), names[index])
        for (index, dim), stride in strides.items() if with_strides else []:
            self._check_stride(expression_of(stride), index, dim, names[index])
        self._check_guards(with_strides)

        self._graph.output([condition for condition, _ in self._conditions])
        self._evaluate = _as_module(self._graph)

    def __getstate__(self) -> dict[str, Any]:
        """Only what `violation` needs, since PyTorch's symbols do not pickle."""
        conditions = [(None, text) for _, text in self._conditions]
        return {"_conditions": conditions, "_evaluate": self._evaluate}

    def violation(self, inputs: list[Any]) -> str | None:
        """The first condition that does not hold."""
        try:
            results = self._evaluate.forward(*inputs)
        except (ArithmeticError, ValueError):
            return "sizes that it can compute with"
        texts = (text for _, text in self._conditions)
        return next((text for text, holds in zip(texts, results, strict=True) if not holds), None)

    def declare(self, importer: Importer) -> None:
        """Adds the ranges and the assertions to a graph that has its inputs."""
        inputs = importer.graph.inputs
        for subject, low, high in self._ranges:
            add_range(
                importer.graph, subject if isinstance(subject, str) else inputs[subject], low, high
            )
        self._assert(importer, inputs, self._assertions)

    def check(self, importer: Importer, inputs: list[Value]) -> None:
        """Adds an assertion of each condition, for a branch of a graph with other types."""
        self._assert(importer, inputs, self._conditions)

    def texts(self) -> set[str]:
        """The conditions that say more than that a size is a constant."""
        return {text for _, text in self._conditions if not _CONSTANT_SIZE.fullmatch(text)}

    def allows(self, symbol: Any, value: int) -> bool:
        """Whether the range of a size includes this small value."""
        return symbol in self._least and value >= self._least[symbol]

    def _assert(
        self, importer: Importer, inputs: list[Value], assertions: list[tuple[Any, str]]
    ) -> None:
        needed = {condition for condition, _ in assertions}
        for node in reversed(self._graph.nodes):
            if node in needed:
                needed.update(node.all_input_nodes)
        importer.values.update(zip(self._inputs, inputs, strict=True))
        importer.add_calls(
            node for node in self._graph.nodes if node in needed and node.op == "call_function"
        )
        for condition, text in assertions:
            importer.assume(importer.values[condition], text)

    def _call(self, function: Any, *operands: Any) -> fx.Node:
        return self._graph.call_function(function, operands)

    def _require(self, condition: fx.Node, text: str, *, is_declared: bool = False) -> None:
        self._conditions.append((condition, text))
        if not is_declared:
            self._assertions.append((condition, text))

    def _is_new(self, expression: Any) -> bool:
        return expression.is_Symbol and expression not in self._known

    def _range(self, symbol: Any) -> tuple[int | None, int | None]:
        values = self._environment.var_to_range[symbol]
        return bound(values.lower), bound(values.upper)

    def _define(
        self, symbol: Any, node: fx.Node, label: Any, low: Any, high: Any, *, is_declared: bool
    ) -> None:
        self._known[symbol], self._labels[symbol] = node, label
        for compare, sign, limit in (operator.ge, ">=", low), (operator.le, "<=", high):
            if limit is not None:
                condition = self._call(compare, node, limit)
                self._require(condition, f"{label} {sign} {limit}", is_declared=is_declared)

    def _define_size(self, symbol: Any, key: tuple[int, int], size: Size, from_two: bool) -> None:
        if not self._is_new(symbol):
            return
        low, high = self._range(symbol)
        if not from_two and (low or 0) <= 2:
            low = 0
        low = self._least[symbol] = max(low or 0, size.at(size.low or 0))
        named = self._named[symbol] = size.at(sympy.Symbol(size.name, integer=True))
        node = self._call(_SIZE, self._inputs[key[0]], key[1])
        self._define(symbol, node, named, low, high, is_declared=True)
        most = None if high is None else size.root(high)
        self._ranges.append((size.name, size.root(low + size.factor - 1), most))

    def _define_integer(self, symbol: Any, index: int, name: str) -> None:
        low = high = None
        if self._is_new(symbol):
            low, high = self._range(symbol)
            label = sympy.Symbol(name, integer=True)
            self._define(symbol, self._inputs[index], label, low, high, is_declared=True)
        self._ranges.append((index, low, high))

    def _define_stride(self, symbol: Any, index: int, dim: int, name: str) -> None:
        if self._is_new(symbol):
            node = self._call(_STRIDE, self._inputs[index], dim)
            label = sympy.Symbol(f"{name}.stride({dim})", integer=True)
            self._define(symbol, node, label, *self._range(symbol), is_declared=False)

    def _closed(self, expression: Any) -> Any:
        """With the present value for each symbol that no call is asked for, such as an offset."""
        values = self._environment.backed_var_to_val if expression.free_symbols else {}
        return expression.xreplace(
            {symbol: values[symbol] for symbol in expression.free_symbols - self._known.keys()}
        )

    def _node(self, expression: Any) -> Any:
        return add_expression(self._graph, self._closed(expression), self._known)

    def _text(self, expression: Any) -> str:
        symbols = {
            symbol: sympy.Symbol(f"({label})" if not label.is_Symbol else str(label), integer=True)
            for symbol, label in self._labels.items()
        }
        return str(PythonPrinter().doprint(self._closed(expression).xreplace(symbols)))

    def _check_equal(
        self, node: fx.Node, expression: Any, name: str, *, is_declared: bool = False
    ) -> None:
        if self._known.get(expression) is not node:
            condition = self._call(operator.eq, node, self._node(expression))
            self._require(condition, f"{name} == {self._text(expression)}", is_declared=is_declared)

    def _check_size(self, expression: Any, index: int, dim: int, name: str) -> str:
        """Returns the size as it is written in a type."""
        is_linear = expression.free_symbols <= self._named.keys() and all(
            factor.is_Integer and (term == 1 or term.is_Symbol)
            for term, factor in expression.as_coefficients_dict().items()
        )
        node = self._call(_SIZE, self._inputs[index], dim)
        self._check_equal(node, expression, f"{name}.size({dim})", is_declared=is_linear)
        return (
            str(sympy.expand(expression.xreplace(self._named)))
            if is_linear
            else size_name(name, dim)
        )

    def _check_stride(self, expression: Any, index: int, dim: int, name: str) -> None:
        """A stride does not count if its size is 1 or the tensor is empty. As one product, that
        costs a plan no guard when the stride has the form that it has here."""
        tensor = self._inputs[index]
        error = self._call(operator.sub, self._call(_STRIDE, tensor, dim), self._node(expression))
        steps = self._call(operator.sub, self._call(_SIZE, tensor, dim), 1)
        filled = self._call(torch.sym_min, self._call(_NUMEL, tensor), 1)
        product = self._call(operator.mul, self._call(operator.mul, error, steps), filled)
        text = f"{name}.stride({dim}) == {self._text(expression)}"
        self._require(self._call(operator.eq, product, 0), text)

    def _check_guards(self, with_strides: bool) -> None:
        environment = self._environment
        if environment is None:
            return
        records = itertools.chain(
            environment.guards, *environment.deferred_runtime_asserts.values()
        )
        # What depends on the data is asserted in the graph, and the ranges are checked already.
        symbols = environment.backed_var_to_val if with_strides else self._known
        for guard in dict.fromkeys(environment.replace(record.expr) for record in records):
            if not guard.free_symbols <= symbols.keys():
                continue
            closed = self._closed(guard)
            if closed.free_symbols and not bound_sympy(closed, environment.var_to_range).lower:
                self._require(self._node(closed), self._text(closed))
