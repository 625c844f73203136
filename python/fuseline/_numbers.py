"""Python's arithmetic on symbolic sizes, as calls in an FX graph and as nodes of a `Graph`."""

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import sympy
import torch
import torch.utils._pytree as pytree
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, has_free_symbols

from fuseline._core import Unsupported

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

# A power of an int with a constant exponent up to this is a product.
MOST_FACTORS = 8

# Takes the kind of a node and its operands, and returns its result.
_Insert = Callable[..., Any]


def _power(insert: _Insert, base: Any, exponent: Any) -> Any:
    if type(exponent) is int and 0 <= exponent <= MOST_FACTORS:
        return functools.reduce(functools.partial(insert, "aten::mul"), [base] * exponent, 1)
    return insert("aten::Int", insert("aten::pow", base, exponent))


def _choice(insert: _Insert, condition: Any, when_true: Any, when_false: Any) -> Any:
    options = insert("prim::TupleConstruct", when_false, when_true)
    return insert("prim::TupleIndex", options, insert("aten::Int", condition))


# For each function of numbers, the kind of its node or a way to make it of several.
NUMBER_OPERATORS: dict[object, str | Callable[..., Any]] = {
    **{
        getattr(operator, name): f"aten::{name}"
        for name in ["add", "sub", "mul", "floordiv", "neg", "eq", "ne", "lt", "le", "gt", "ge"]
    },
    operator.truediv: "aten::div",
    operator.mod: "aten::remainder",
    operator.and_: "aten::__and__",
    operator.or_: "aten::__or__",
    operator.not_: "aten::__not__",
    operator.pow: "aten::pow",
    operator.pos: lambda insert, x: x,
    operator.abs: lambda insert, x: insert("prim::max", x, insert("aten::neg", x)),
    math.floor: "aten::floor",
    math.ceil: "aten::ceil",
    math.trunc: "aten::Int",
    math.sqrt: "aten::sqrt",
    torch._sym_sqrt: "aten::sqrt",  # type: ignore[attr-defined]
    torch.sym_int: "aten::Int",
    torch.sym_float: "aten::Float",
    torch.sym_not: "aten::__not__",
    torch.sym_max: "prim::max",
    torch.sym_min: "prim::min",
    torch.sym_ite: _choice,
    torch.sym_sum: lambda insert, terms: functools.reduce(
        functools.partial(insert, "aten::add"), terms
    ),
    round: lambda insert, x, digits=None: insert("aten::Int", insert("aten::round", x)),
}

# The functions of SymPy and of PyTorch's extension of it, by name.
_FUNCTIONS: dict[str, Any] = {
    name: function
    for function, names in {
        operator.add: "Add",
        operator.mul: "Mul",
        operator.pow: "Pow PowByNatural FloatPow",
        operator.floordiv: "FloorDiv CleanDiv",
        operator.mod: "Mod PythonMod",
        operator.truediv: "IntTrueDiv FloatTrueDiv",
        operator.abs: "Abs",
        operator.eq: "Equality",
        operator.ne: "Unequality",
        operator.lt: "StrictLessThan",
        operator.le: "LessThan",
        operator.gt: "StrictGreaterThan",
        operator.ge: "GreaterThan",
        operator.and_: "And",
        operator.or_: "Or",
        operator.not_: "Not",
        math.floor: "floor FloorToInt",
        math.ceil: "ceiling CeilToInt",
        math.trunc: "TruncToInt",
        math.sqrt: "OpaqueUnaryFn_sqrt",
        round: "RoundToInt",
        torch.sym_float: "ToFloat",
        torch.sym_max: "Max",
        torch.sym_min: "Min",
    }.items()
    for name in names.split()
}


def is_number_call(node: fx.Node) -> bool:
    """Whether it is one of `NUMBER_OPERATORS`, in a form that `import_number` takes."""
    if node.target is round:
        return node.args[1:] in [(), (None,)]
    if node.target is operator.and_ or node.target is operator.or_:
        return not isinstance(node.meta.get("val"), torch.SymInt)
    return node.target in NUMBER_OPERATORS


def import_number(insert: _Insert, node: fx.Node, operands: Any) -> Any:
    is_integer = isinstance(node.meta.get("val"), torch.SymInt) or node.meta.get("is_integer")
    way = _power if node.target is operator.pow and is_integer else NUMBER_OPERATORS[node.target]
    return insert(way, *operands) if isinstance(way, str) else way(insert, *operands)


def add_expression(graph: fx.Graph, expression: Any, known: dict[Any, Any]) -> Any:
    """The node, or the number, for a SymPy expression. `known` has the nodes of its symbols."""
    if expression in known:
        return known[expression]
    if expression.is_Integer:
        return int(expression)
    if expression.is_Number:
        return float(expression)
    if expression in (sympy.true, sympy.false):
        return bool(expression)
    function = _FUNCTIONS.get(type(expression).__name__)
    if function is None:
        raise Unsupported(f"the condition on the sizes, {expression}, cannot be checked")
    first, *rest = (add_expression(graph, operand, known) for operand in expression.args)
    node = graph.call_function(function, (first, *rest[:1]))
    node.meta["is_integer"] = expression.is_integer
    for operand in rest[1:]:
        node = graph.call_function(function, (node, operand))
    known[expression] = node
    return node


def round_int(number: Any, digits: Any = None) -> Any:
    """Python's `round` of a symbolic int, whose own method ignores the digits."""
    if digits is None or digits >= 0:
        return number
    unit = 10 ** -int(digits)
    is_odd = number // unit % 2  # A half goes to the even neighbour.
    return (number + unit // 2 - 1 + is_odd) // unit * unit


@contextlib.contextmanager
def symbolic_functions() -> Iterator[None]:
    """Mends `round`, and `math.sqrt`, which asks a size for its value and so fixes it."""
    integer: Any = torch.SymInt
    plain_round, plain_sqrt = integer.__round__, math.sqrt
    integer.__round__ = round_int
    math.sqrt = lambda x: torch.sym_sqrt(x) if isinstance(x, SYMBOLIC) else plain_sqrt(x)
    try:
        yield
    finally:
        integer.__round__, math.sqrt = plain_round, plain_sqrt


def all_nodes(module: fx.GraphModule) -> list[fx.Node]:
    """Those of its subgraphs too."""
    graphs = (each.graph for each in module.modules() if isinstance(each, fx.GraphModule))
    return [node for graph in graphs for node in graph.nodes]


def expression_of(number: Any) -> Any:
    """An int, symbolic or not, for SymPy."""
    return number.node.expr if isinstance(number, torch.SymInt) else sympy.Integer(number)


def _traced(examples: list[Any]) -> list[Any]:
    leaves = pytree.tree_leaves(examples)
    return [leaf for leaf in leaves if isinstance(leaf, (torch.Tensor, *SYMBOLIC))]


def has_symbols(examples: list[Any]) -> bool:
    return has_free_symbols(_traced(examples))


def depends_on_data(examples: list[Any]) -> bool:
    """Whether a size or a number among `examples` is not known until the program runs."""
    return bool(free_unbacked_symbols(_traced(examples)))


def present_value(number: Any) -> Any:
    """A symbolic number's value in the call being captured. Asking adds no guard."""
    return number.node.hint if isinstance(number, SYMBOLIC) else number
