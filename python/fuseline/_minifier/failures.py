"""Tests of failure, and what their answers mean."""

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

from fuseline._core import Case, Graph
from fuseline._pass_manager import Pass, apply_pass, name_of

Fails = Callable[[Any, list[Any]], object]


def describe_error(error: BaseException) -> str:
    """The error's type and message. The first line is what must stay the same."""
    error = getattr(error, "inner_exception", error)  # Dynamo wraps what a backend raises.
    return printable(f"error: {type(error).__name__}: {str(error).strip()}")


def printable(text: str) -> str:
    return text.encode(errors="replace").decode()


def verdict_of(fails: Fails, program: object, inputs: list[Any]) -> str | None:
    """How the program fails, by a string that `fails` returns or an exception that it raises."""
    try:
        answer = fails(program, inputs)
        if not answer:
            return None
    except Exception as error:
        return describe_error(error)
    return printable(answer) if isinstance(answer, str) else "the test returns true"


def _run_pass(function: Pass, graph: Graph) -> Graph | str:
    try:
        result: Graph = apply_pass(function, graph)[0]
    except Exception as error:
        return f"in {name_of(function)}: {describe_error(error).removeprefix('error: ')}"
    return result


@dataclasses.dataclass(frozen=True)
class BuiltIn:
    """One of the core's own tests."""

    name: str
    passes: Sequence[Pass] = ()
    stop_after: int | None = None

    def named_passes(self) -> list[tuple[str, Callable[[Graph], Graph | str]]]:
        return [(name_of(each), functools.partial(_run_pass, each)) for each in self.passes]

    def __call__(self, graph: Graph, inputs: list[Any]) -> str | None:
        return Case(graph, tuple(inputs)).check(self, call_in_torch)


def call_in_torch(kind: str, overload: str | None, arguments: Sequence[Any]) -> list[Any] | None:
    """The results of an operator that the interpreter lacks, if PyTorch is there and has it."""
    if "torch" not in sys.modules:
        return None
    from fuseline._torch_private import schema_of

    namespace, _, name = kind.partition("::")
    packet: Any = getattr(getattr(sys.modules["torch"].ops, namespace), name, None)
    for form in packet.overloads() if packet else []:
        if overload is not None and form != (overload or "default"):
            continue
        operator = getattr(packet, form)
        pairs = list(zip(schema_of(operator).arguments, arguments, strict=False))
        named = {parameter.name: value for parameter, value in pairs if parameter.kwarg_only}
        with contextlib.suppress(Exception):
            results = operator(*arguments[: len(arguments) - len(named)], **named)
            return [results] if len(schema_of(operator).returns) == 1 else list(results or ())
    return None


def call_in_aten(kind: str, overload: str | None, arguments: Sequence[Any]) -> list[Any] | None:
    """Runs only ATen's operators, since a custom one may be the very thing that crashes."""
    return call_in_torch(kind, overload, arguments) if kind.startswith("aten::") else None
