"""Gives a final capture a branch for each size of 0 or 1 at which its code does something else."""

from typing import Any

import sympy
import torch
import torch.utils._pytree as pytree
from torch import fx

from fuseline._call import Call, Measure, as_tensor
from fuseline._capture import Branch, Capture, Source
from fuseline._core import Error
from fuseline._dynamic_shapes import Sizes
from fuseline._importer import makes_tensors
from fuseline._numbers import SYMBOLIC, expression_of, present_value


def _expressions(capture: Capture) -> dict[Measure, Any]:
    """That of each size and each int among the inputs."""
    found = {}
    for place, node in zip(capture.places, capture.inputs, strict=True):
        example = node.meta["val"]
        for dim, size in enumerate(example.shape if makes_tensors(node) else [example]):
            found[place, dim] = expression_of(size)
    return found


def _listing(capture: Capture, values: dict[Any, Any]) -> list[str]:
    """What `capture` does with tensors, where its symbols have these values."""
    names: dict[fx.Node, Any] = dict(zip(capture.inputs, capture.places, strict=True))
    names.update({node: id(weight) for node, (_, weight) in capture.weights.items()})

    def described(node: fx.Node) -> Any:
        number = node.meta.get("val")
        if not isinstance(number, SYMBOLIC):
            return "value", names.get(node, id(node))
        term = sympy.sympify(number.node.expr.xreplace(values))
        return type(present_value(number))(term) if not term.free_symbols else term

    listing: list[str] = []
    for node in filter(makes_tensors, capture.calls):
        if node.target is torch.ops.aten.contiguous.default:  # Export drops it where it can.
            names[node] = names.get(node.all_input_nodes[0])
            continue
        names[node] = f"call {len(listing)}"
        listing.append(f"{node.target}{fx.node.map_arg((node.args, node.kwargs), described)}")
    results = pytree.tree_leaves(capture.result(capture.outputs))
    return [*listing, repr(fx.node.map_arg(results, described))]


def _is_alike(variant: Capture, general: Capture, values: dict[Any, Any]) -> bool:
    known = general.assumptions.texts() if general.assumptions else set()
    assumes_more = variant.assumptions and not variant.assumptions.texts() <= known
    return not (variant.branches or assumes_more) and (
        _listing(variant, {}) == _listing(general, values)
    )


def _returns_alike(variant: Capture, general: Capture) -> bool:
    """Whether the results are of the same kinds, and equal where the general one is a constant."""
    ours, form = pytree.tree_flatten(variant.result(variant.outputs))
    theirs, general_form = pytree.tree_flatten(general.result(general.outputs))

    def kind(leaf: Any) -> Any:
        example = leaf.meta["val"] if isinstance(leaf, fx.Node) else leaf
        return torch.Tensor if isinstance(example, torch.Tensor) else type(present_value(example))

    return form == general_form and all(
        kind(a) is kind(b) and (isinstance(b, fx.Node) or a == b)
        for a, b in zip(ours, theirs, strict=True)
    )


def _call_with(source: Source, call: Call, measures: dict[Measure, int]) -> Call:
    leaves: dict[int, Any] = {}
    for place in {place for place, _ in measures}:
        if place in call.tensors:
            tensor = as_tensor(call.leaves[place])
            shape = [measures[place, dim] for dim in range(tensor.dim())]
            leaves[place] = torch.empty(shape, dtype=tensor.dtype)
        else:
            leaves[place] = measures[place, 0]
    return source.call(*call.with_values(leaves))


def add_branches(source: Source, call: Call, sizes: Sizes, general: Capture) -> None:
    """Captures the code again at each size that is in doubt, with the other sizes still open."""
    expressions, measures = _expressions(general), call.measures()
    open_sizes = {key: term for key, term in expressions.items() if key[0] in call.tensors}
    present = {term: measures[key] for key, term in expressions.items() if term.is_Symbol}
    general.questions.add_shapes(general.calls)
    for symbol, value in general.questions.doubts():
        key = next((key for key, term in open_sizes.items() if term == symbol), None)
        if key is None or not general.assumptions or not general.assumptions.allows(symbol, value):
            continue
        values = {symbol: sympy.Integer(value)}
        terms = {key: sympy.sympify(term.xreplace(values)) for key, term in expressions.items()}
        changed = {key: int(term.subs(present)) for key, term in terms.items()}
        if any(changed[key] < 0 for key in open_sizes):
            continue
        smaller = _call_with(source, call, changed)
        rest = {key: size for key, size in sizes.items() if terms[key].free_symbols}
        try:
            variant = source.capture(smaller, rest, is_final=True, is_trial=True)
        except Error:
            general.branches.append(Branch(key, value, None))
            continue
        add_branches(source, smaller, rest, variant)
        if not _returns_alike(variant, general) or (general.is_native and not variant.is_native):
            general.branches.append(Branch(key, value, None))
        elif not _is_alike(variant, general, values):
            general.branches.append(Branch(key, value, variant))
