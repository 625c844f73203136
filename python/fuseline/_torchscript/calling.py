"""Calls the graph of a script as the script is called."""

import sys
from typing import Any

from fuseline._core import DTYPES, Graph, InvalidProgram
from fuseline._torchscript.plain import Recipe, from_plain, to_plain


class ScriptCalling:
    """The parameters and the result of a script. Pickles hold its attributes."""

    def __init__(
        self,
        names: list[str],
        positional: int,
        defaults: dict[str, Any],
        converts: bool,
        result: Recipe | None,
    ) -> None:
        """`converts` says whether Python has an argument in another form than a graph."""
        self._names, self._positional, self._defaults = names, positional, defaults
        self._converts, self._result = converts, result

    def describe_result(self) -> dict[str, Any]:
        return {"recipe": self._result}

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

    def narrowed(self, graph: Graph, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Graph:
        """`graph` with only the given inputs, of their types, and defaults for the rest."""
        given = self.given(args, kwargs)
        graph = graph._with_constant_inputs(
            {name: value for name, value in self._defaults.items() if name not in given}
        )
        for value in graph.inputs:
            if hasattr(given[value.name], "__dlpack__"):
                value.type = tensor_type(given[value.name])
        return graph


def follow_default_dtype(graph: Graph) -> Any:
    """A script reads PyTorch's default dtype when it runs, and a graph has it in its nodes.

    Returns that dtype, or None without PyTorch.
    """
    if (torch := sys.modules.get("torch")) is None:
        return None
    from fuseline._aten import ATEN_CODES

    graph._set_default_dtype(ATEN_CODES[torch.get_default_dtype()])
    return torch.get_default_dtype()


def tensor_type(example: Any) -> str:
    if not hasattr(example.dtype, "kind"):
        from fuseline._aten import type_text

        return type_text(example)
    names = {name: text for name, text, _ in DTYPES}  # It is one of NumPy's arrays.
    sizes = ", ".join(map(str, example.shape))
    return f"{names[example.dtype.name]}({sizes})" if example.dtype.name in names else "Tensor"
