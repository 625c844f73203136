"""Calls the graph of a script as the script is called."""

from typing import Any

import torch

from fuseline._aten import ATEN_CODES
from fuseline._core import Graph, InvalidProgram
from fuseline._torchscript.values import from_plain, is_converted, recipe_for, to_plain


class ScriptCalling:
    """The parameters and the result of a script."""

    def __init__(self, function: Any) -> None:
        parameters = function.schema.arguments[isinstance(function, torch.ScriptMethod) :]
        self._names = [parameter.name for parameter in parameters]
        self._positional = sum(not parameter.kwarg_only for parameter in parameters)
        self._defaults = {
            parameter.name: to_plain(parameter.default_value)
            for parameter in parameters
            if parameter.has_default_value()
        }
        self._converts = any(is_converted(parameter.type) for parameter in parameters)
        self._result = recipe_for(function.schema.returns[0].type)

    def is_plain(self, inputs: list[str]) -> bool:
        """Whether a call that gives each argument by position needs none of this."""
        return not self._converts and self._result is None and self._positional == len(inputs)

    def given(self, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> dict[str, Any]:
        named = dict(zip(self._names, args, strict=False))
        if len(args) > self._positional:
            raise InvalidProgram(
                f"expected at most {self._positional} arguments, but got {len(args)}"
            )
        for name, value in (kwargs or {}).items():
            if name in named or name not in self._names:
                cause = "is given twice" if name in named else f"is not one of {self._names}"
                raise InvalidProgram(f"the argument {name!r} {cause}")
            named[name] = value
        if missing := [
            name for name in self._names if name not in named and name not in self._defaults
        ]:
            raise InvalidProgram(f"the call lacks the arguments {missing}")
        return named

    def flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> tuple[Any, ...]:
        """The inputs of the graph."""
        named = {**self._defaults, **self.given(args, kwargs)}
        inputs = tuple(named[name] for name in self._names)
        return tuple(map(to_plain, inputs)) if self._converts else inputs

    def __call__(self, outputs: tuple[Any, ...]) -> Any:
        return from_plain(outputs[0], self._result)


def follow_default_dtype(graph: Graph) -> torch.dtype:
    """A script reads the default dtype when it runs, and a graph has it in its nodes."""
    graph._set_default_dtype(ATEN_CODES[torch.get_default_dtype()])
    return torch.get_default_dtype()
