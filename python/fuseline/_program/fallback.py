"""Runs in PyTorch the operators that Fuseline lacks."""

import warnings
from collections.abc import Iterable
from typing import Any

import torch

from fuseline import _torch_private as private
from fuseline._core import ExecutionError, Unsupported


class Fallback:
    """The core calls `expect` and `run` with the text of an operator's schema, or its name."""

    def __init__(self) -> None:
        self.names: set[str] = set()
        self._operators: dict[str, Any] = {}

    def report(self, names: Iterable[str]) -> None:
        """Warns once of each operator."""
        if new := sorted(set(names) - self.names):
            self.names.update(new)
            warnings.warn(f"Fuseline runs these in PyTorch: {', '.join(new)}", stacklevel=2)

    def expect(self, kind: str, schema: str, where: str) -> None:
        if schema in self._operators:
            return
        space, _, name = schema.partition("(")[0].partition("::")
        name, _, overload = name.partition(".")
        packet = (
            getattr(getattr(torch.ops, space), name, None) if "..." not in schema and name else None
        )
        operator = getattr(packet, overload or "default", None)
        parsed = operator and private.schema_of(operator)
        if not parsed or any(x.is_write and "Tensor" not in str(x.type) for x in parsed.arguments):
            raise Unsupported(f"TorchScript's {kind} is not supported{where}")
        self._operators[schema] = operator
        if any("Tensor" in str(result.type) for result in parsed.returns):
            self.report([kind])

    def run(
        self, kind: str, schema: str, where: str, arguments: tuple[Any, ...]
    ) -> tuple[Any, ...]:
        self.expect(kind, schema, where)
        operator = self._operators[schema]
        parsed = private.schema_of(operator)
        keywords = [x.name for x in parsed.arguments[: len(arguments)] if x.kwarg_only]
        split = len(arguments) - len(keywords)
        tensors = [
            (x, x.shape) for x in arguments if isinstance(x, torch.Tensor) and not x.is_nested
        ]
        try:
            with torch.no_grad(), torch.autocast("cpu", enabled=False):
                result = operator(
                    *arguments[:split], **dict(zip(keywords, arguments[split:], strict=True))
                )
        except Exception as failure:
            raise ExecutionError(f"{kind}: {failure}{where}") from failure
        if any(tensor.shape != shape for tensor, shape in tensors):
            raise Unsupported(f"{kind} changes the sizes of an argument{where}")
        return (result,) if len(parsed.returns) == 1 else tuple(result or ())
