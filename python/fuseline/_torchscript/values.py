"""The types and the constants of a live script, as a graph has them."""

from typing import Any

import torch

from fuseline._aten import is_plain, window_of
from fuseline._core import GraphBuilder, Value, Weight
from fuseline._torchscript.plain import Recipe, to_plain

_SIMPLE = {
    "TensorType": "Tensor",
    "IntType": "int",
    "SymIntType": "int",
    "FloatType": "float",
    "BoolType": "bool",
    "NumberType": "Scalar",
    "StringType": "str",
    "NoneType": "NoneType",
    "DeviceObjType": "Device",
    "ClassType": "Dict(str, Any)",
    "EnumType": "(str, Any)",
}
_FORMS = {"ListType": "{}[]", "OptionalType": "{}?", "TupleType": "({})", "DictType": "Dict({})"}


def _parts(kind: Any) -> list[Any]:
    if kind.kind() == "OptionalType":
        return [kind.getElementType()]
    return list(kind.containedTypes()) if kind.kind() in _FORMS else []


def script_type(kind: Any) -> str:
    """The text of a type, without the sizes that a trace has recorded."""
    if kind.kind() in _FORMS:
        return _FORMS[kind.kind()].format(", ".join(map(script_type, _parts(kind))))
    return _SIMPLE.get(kind.kind(), "Any")


def is_converted(kind: Any) -> bool:
    """Whether Python has values of this type in another form than a graph."""
    is_named = kind.kind() == "TupleType" and kind.annotation_str[:6] != "Tuple["
    return (
        is_named or kind.kind() in ("ClassType", "EnumType") or any(map(is_converted, _parts(kind)))
    )


def recipe_for(kind: Any) -> Recipe | None:
    if not is_converted(kind):
        return None
    fields = _field_names(kind.str()) if kind.kind() == "TupleType" else ()
    return kind.kind(), kind.annotation_str, fields, [recipe_for(part) for part in _parts(kind)]


def _field_names(text: str) -> tuple[str, ...]:
    """The names in a type such as `NamedTuple(a : int, b : (int, int))`."""
    names, depth, word = [], 0, ""
    for piece in text.replace("(", " ( ").replace(")", " ) ").split():
        depth += (piece == "(") - (piece == ")")
        if piece == ":" and depth == 1:
            names.append(word)
        word = piece
    return tuple(names)


class Constants:
    """Makes the constants of a graph."""

    def __init__(self, builder: GraphBuilder, threads: int | None) -> None:
        self._builder, self._threads = builder, threads
        self._weights: dict[object, tuple[torch.Tensor, Value]] = {}

    def value(self, value: Any, kind: Any, name: str = "") -> Value:
        return self._built(to_plain(value), script_type(kind), name)

    def _built(self, value: Any, text: str, name: str) -> Value:
        if isinstance(value, int | float | complex | str | torch.device | None):
            return self._builder.constant(value)
        if isinstance(value, torch.Tensor) and is_plain(value):
            return self._weight(value, name)
        if not isinstance(value, list | tuple | dict):
            # It is refused, with the name of its kind, if the program turns out to need it.
            what = (
                str(value.dtype).removeprefix("torch.") if isinstance(value, torch.Tensor) else ""
            )
            kind = f"prim::Constant_of_{what or type(value).__name__}"
            return self._builder.insert_outside(kind, [], text)

        items = []
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            items += [self._built(key, "Any", name)] if isinstance(value, dict) else []
            items.append(self._built(item, "Any", f"{name}.{key}"))
        form = next(each for each in (list, tuple, dict) if isinstance(value, each))
        text = text.removesuffix("?")
        if form is tuple or text == "Any":
            inner = ", ".join(["Any"] * len(value))
            text = {list: "Any[]", tuple: f"({inner})", dict: "Dict(Any, Any)"}[form]
        kind = f"prim::{form.__name__.title()}Construct"
        return self._builder.insert_outside(kind, items, text)

    def _weight(self, tensor: torch.Tensor, name: str) -> Value:
        key = window_of(tensor) if tensor.numel() else id(tensor)
        if key not in self._weights:
            value = self._builder.weight(
                Weight(tensor, self._threads), name if tensor.dim() else ""
            )
            value.name = name
            self._weights[key] = tensor, value
        return self._weights[key][1]
