"""The result of a recorded call, with holes where it has what the graph computes."""

import enum
import io
import operator
import pickle
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from fuseline._capture.arguments import IMMUTABLE, Call, labelled_parts

_SHARED = (
    *(type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType, enum.Enum),
    *(torch.dtype, torch.layout, torch.memory_format, torch.device),
)
_ATOMS = frozenset({type(None), bool, int, float, str, bytes})
COMPUTED = torch.Tensor, torch.SymInt, torch.SymFloat


class _Argument(NamedTuple):
    """Stands for an object that was passed in, by its place among those of a call."""

    place: int


class Template:
    """It is a pickle, so it makes all objects of a result anew, as the code has made them."""

    def __init__(self, result: object, call: Call, is_older: Callable[[object], bool]) -> None:
        """An object that `is_older` than the call is not copied."""
        self._holes: list[Any] = []
        self._kept: list[Any] = []
        self.is_plain = isinstance(result, torch.Tensor) or (
            type(result) is tuple
            and len({id(item) for item in result if isinstance(item, COMPUTED)}) == len(result)
            and len(result) > 1
        )
        # A hole has a place from 0 up, and an object that is kept has one from -1 down.
        places: dict[int, int] = {}
        arguments = {id(value): _Argument(place) for place, value in enumerate(call.objects)}

        def place_of(value: object) -> int | None:
            if type(value) in _ATOMS or id(value) in places:
                return places.get(id(value))
            if isinstance(value, COMPUTED):
                self._holes.append(value)
                return places.setdefault(id(value), len(self._holes) - 1)
            is_mutable_argument = id(value) in arguments and not isinstance(value, tuple)
            is_kept = isinstance(value, _SHARED) or (is_older(value) and type(value) is not tuple)
            if is_mutable_argument or is_kept:
                self._kept.insert(0, arguments[id(value)] if is_mutable_argument else value)
                return places.setdefault(id(value), -len(self._kept))
            return None

        file = io.BytesIO()
        pickler = _Pickler(file)
        pickler.place_of = place_of
        pickler.dump(result)
        self._pickle = file.getvalue()
        self._has_arguments = any(type(value) is _Argument for value in self._kept)

    def take_holes(self) -> list[Any]:
        """The tensors and dynamic numbers within the result. A call takes a value for each."""
        holes, self._holes = self._holes, []
        return holes

    def __call__(self, values: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> Any:
        table = [*values, *self._kept]
        if self._has_arguments:
            objects = Call([], args, kwargs or {}).objects
            table = [objects[each.place] if type(each) is _Argument else each for each in table]
        unpickler = _Unpickler(io.BytesIO(self._pickle))
        unpickler.table = table
        return unpickler.load()


class _Pickler(pickle.Pickler):
    place_of: Callable[[object], int | None]

    def persistent_id(self, value: object) -> int | None:
        return self.place_of(value)


class _Unpickler(pickle.Unpickler):
    table: list[Any]

    def persistent_load(self, place: int) -> Any:
        return self.table[place]


def computed_in(result: object) -> list[Any]:
    """The tensors and dynamic numbers within a result, in the order of a graph's outputs."""
    found: list[Any] = []
    form_of(result, found, set())
    return found


def form_of(
    result: Any, computed: list[Any], outer: set[int], *, with_numbers: bool = True
) -> object:
    """Equal for results that differ at most in their tensors, which are added to `computed`."""
    if isinstance(result, COMPUTED):
        computed.append(result)
        if isinstance(result, torch.Tensor):
            return torch.Tensor
        return repr(result.node.hint) if with_numbers else result.node.pytype
    if isinstance(result, IMMUTABLE) and not isinstance(result, slice):
        return repr(result)
    if id(result) in outer:
        return None
    parts = result if isinstance(result, dict) else labelled_parts(result)
    inner = outer | {id(result)}
    return type(result), [
        (key, form_of(part, computed, inner, with_numbers=with_numbers))
        for key, part in parts.items()
    ]


def map_containers(value: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    """Changes the tensors within tuples, lists and dicts. What holds none that changes stays."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if type(value) not in (tuple, list, dict):
        return value
    old = list(value.values() if type(value) is dict else value)
    new = [map_containers(item, change) for item in old]
    if all(map(operator.is_, old, new)):
        return value
    return dict(zip(value, new, strict=True)) if type(value) is dict else type(value)(new)
