"""What a symbolic recording calls in place of the built-in functions that insist on plain numbers.

Each keeps a size dynamic where the original would tie the graph to its value, or to a comparison.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from fuseline._capture.numbers import Float, Int, number_of
from fuseline._capture.stand_ins import StandIn


def _length(*args: Any, **kwargs: Any) -> Any:
    is_tensor = len(args) == 1 and type(args[0]) is StandIn and args[0].ndim > 0
    return args[0].shape[0] if is_tensor and not kwargs else len(*args, **kwargs)


def _extreme(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if len(args) == 1 and not kwargs:
        args = (list(args[0]),)  # An iterator can be read only once.
    items = args[0] if len(args) == 1 else args
    if kwargs or not {Int} <= set(map(type, items)) <= {Int, int}:
        return original(*args, **kwargs)
    first = next(item for item in items if type(item) is Int)
    node = first.node
    for item in items:
        if item is not first:
            other = item.node if type(item) is Int else node.constant(item)
            node = node.apply(original.__name__, other)
    return number_of(node)


def _square_root(*args: Any, **kwargs: Any) -> Any:
    is_dynamic = len(args) == 1 and type(args[0]) in (Int, Float) and not kwargs
    if is_dynamic and args[0] >= 0:
        return number_of(args[0].node.apply("sqrt"))
    return math.sqrt(*args, **kwargs)


def _power(*args: Any, **kwargs: Any) -> Any:
    is_dynamic = len(args) == 2 and type(args[0]) in (Int, Float) and not kwargs
    if is_dynamic and type(args[1]) in (int, float) and args[0] > 0:
        return torch.sym_float(args[0]) ** float(args[1])
    return math.pow(*args, **kwargs)


REPLACEMENTS: dict[Callable[..., Any], Callable[..., Any]] = {
    len: _length,
    min: functools.partial(_extreme, min),
    max: functools.partial(_extreme, max),
    math.sqrt: _square_root,
    math.pow: _power,
}
