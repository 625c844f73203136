"""Calls the flat graph of a model's file as the code that was exported, without PyTorch."""

import collections
import functools
import numbers
from collections.abc import Iterator, Mapping
from typing import Any

from fuseline._core import InvalidProgram

# None for a value of the graph, a constant such as {"as_int": 3}, or a container.
_Tree = dict[str, Any] | None


class Record(dict[Any, Any]):
    """Stands for a result of a class that the archive only names, such as a dataclass."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __missing__(self, key: Any) -> Any:
        if not isinstance(key, int):
            raise KeyError(key)
        return list(self.values())[key]


@functools.cache
def _named_tuple(fields: tuple[str, ...]) -> Any:
    """A field that is no identifier, as ONNX's names may be, is still found by `result[name]`."""
    places = {name: place for place, name in enumerate(fields)}

    def item(self: Any, key: Any) -> Any:
        return tuple.__getitem__(self, places[key] if isinstance(key, str) else key)

    def reduce(self: Any) -> Any:
        return _of_fields, (fields, tuple(self))

    base = collections.namedtuple("Result", fields, rename=True)  # type: ignore[misc]
    return type("Result", (base,), {"__slots__": (), "__getitem__": item, "__reduce__": reduce})


def _of_fields(fields: tuple[str, ...], items: tuple[Any, ...]) -> Any:
    return _named_tuple(fields)(*items)


def _constant(tree: dict[str, Any]) -> Any:
    ((tag, value),) = tree.items()
    return None if tag == "as_none" else float(value) if tag == "as_float" else value


def _is_same(given: Any, wanted: Any) -> bool:
    is_equal = isinstance(given, numbers.Number) and given == wanted
    return bool(is_equal) or repr(given) == repr(wanted)


def _items(tree: dict[str, Any], given: Any, path: str) -> list[Any]:
    keys, count = tree["keys"], len(tree["items"])
    if keys is None or tree["kind"] == "namedtuple":
        if isinstance(given, tuple | list) and len(given) == count:
            return list(given)
        raise InvalidProgram(f"{path} must be a {tree['kind']} of {count} items")
    if isinstance(given, Mapping) and set(given) == set(keys):
        return [given[key] for key in keys]
    if tree["kind"] == "record" and all(hasattr(given, str(key)) for key in keys):
        return [getattr(given, str(key)) for key in keys]
    raise InvalidProgram(f"{path} must have the keys {keys}")


def _flatten(tree: _Tree, given: Any, path: str, leaves: list[Any]) -> None:
    if tree is None:
        leaves.append(given)
    elif "items" in tree:
        keys = tree["keys"] or range(len(tree["items"]))
        for key, inner, item in zip(keys, tree["items"], _items(tree, given, path), strict=True):
            _flatten(inner, item, f"{path}[{key!r}]", leaves)
    elif not _is_same(given, wanted := _constant(tree)):
        raise InvalidProgram(f"the graph was exported for {path}={wanted!r}, not {given!r}")


def _rebuild(tree: _Tree, outputs: Iterator[Any]) -> Any:
    if tree is None:
        return next(outputs)
    if "items" not in tree:
        return _constant(tree)
    kind, items = tree["kind"], [_rebuild(item, outputs) for item in tree["items"]]
    if kind == "namedtuple":
        return _of_fields(tuple(tree["keys"]), tuple(items))
    if tree["keys"] is None:
        return items if kind == "list" else tuple(items)
    return (dict if kind == "dict" else Record)(zip(tree["keys"], items, strict=True))


class Calling:
    """The parameters and the result of `forward`, from the core's description of them."""

    _result_name: str | None = None

    def __init__(self, fields: dict[str, Any]) -> None:
        self._names: list[str] = fields["names"]
        self._arguments: list[_Tree] = fields["arguments"]
        self._result: _Tree = fields["result"]
        self._result_name = fields.get("name")

    def describe_result(self) -> dict[str, Any]:
        return {"name": self._result_name} if self._result_name else {"result": self._result}

    def is_plain(self, inputs: list[str]) -> bool:
        """Whether a graph with these inputs is called in the same way as it is."""
        result = self._result
        is_flat = result is None or (
            result.get("kind") == "tuple" and len(result["items"]) > 1 and not any(result["items"])
        )
        return is_flat and not any(self._arguments) and inputs == self._names

    def flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> tuple[Any, ...]:
        """The inputs of the graph."""
        rest, keywords = self._names[len(args) :], kwargs or {}
        if len(args) > len(self._names) or set(keywords) != set(rest):
            raise InvalidProgram(
                f"expected the arguments {self._names}, but got {len(args)} by position "
                f"and {list(keywords)} by keyword"
            )
        given = [*args, *(keywords[name] for name in rest)]
        leaves: list[Any] = []
        for name, tree, argument in zip(self._names, self._arguments, given, strict=True):
            _flatten(tree, argument, name, leaves)
        return tuple(leaves)

    def __call__(self, outputs: tuple[Any, ...]) -> Any:
        return _rebuild(self._result, iter(outputs))
