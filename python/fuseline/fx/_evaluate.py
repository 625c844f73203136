"""Runs the minifier's cases in PyTorch, and edits their tensors for it."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from fuseline import _torch_private as private
from fuseline._collector import without_collection
from fuseline._core import Case, foreign_inputs
from fuseline._minifier.failures import describe_error
from fuseline.fx._accuracy import copied
from fuseline.fx._skeleton import Skeleton


@dataclasses.dataclass
class Trace:
    """What the nodes of a case held, by their names."""

    contents: dict[str, Any] = dataclasses.field(default_factory=dict)
    rewritten: dict[tuple[str, str], Any] = dataclasses.field(default_factory=dict)
    """What a node read of another, which had been written since."""
    failed: str | None = None
    error: str = ""


def _version(value: object) -> int:
    return private.version_of(value) if isinstance(value, torch.Tensor) else 0


def _like(made: torch.Tensor, original: torch.Tensor) -> torch.Tensor:
    return made.requires_grad_() if original.requires_grad else made


def _snapshot(tensor: torch.Tensor) -> torch.Tensor:
    return _like(tensor.detach().clone(), tensor)


def _only_reads(node: fx.Node) -> bool:
    if isinstance(node.target, private.OpOverload):
        return not private.schema_of(node.target).is_mutable
    return node.op in ("placeholder", "output")


def _is_editable(value: object) -> bool:
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
        return False
    return not (value.is_quantized or value.is_nested or value.is_meta)


class Host:
    """`find_trap` gives the node of a case that would crash or hang this process, and how."""

    def __init__(
        self, skeleton: Skeleton, find_trap: Callable[[Case], tuple[str | None, str]]
    ) -> None:
        self._skeleton = skeleton
        self._find_trap = find_trap
        self._interpreter = fx.Interpreter(skeleton.module, garbage_collect_values=False)
        self._may_write = not all(map(_only_reads, skeleton.origins.values()))

    @staticmethod
    def is_number(value: object) -> bool:
        """Whether the value is one, or a list or a tuple of whole ones."""
        if type(value) in (list, tuple, torch.Size):
            return all(type(item) is int for item in value)  # type: ignore[attr-defined]
        return type(value) in (bool, float) or (type(value) is int and abs(value) < 2**63)

    @without_collection()
    def trace(self, case: Case) -> Trace:
        graph, trace = case.graph, Trace()
        names = [value.name for value in graph.inputs]
        values = dict(zip(names, copied(foreign_inputs(case)), strict=True))
        versions = {name: _version(value) for name, value in values.items()}
        trap, trace.error = self._find_trap(case)

        for origin, operands in self._skeleton.calls(graph):
            for source in operands if self._may_write else ():
                if type(source) is str and _version(values[source]) != versions[source]:
                    trace.rewritten[origin.name, source] = _snapshot(values[source])
            trace.failed = origin.name
            if origin.name == trap:
                return trace
            arguments = self._skeleton.arguments(origin, operands, values)
            try:
                result = getattr(self._interpreter, origin.op)(origin.target, *arguments)
            except Exception as error:
                trace.error = describe_error(error)
                return trace

            values[origin.name], versions[origin.name] = result, _version(result)
            if isinstance(result, torch.Tensor):
                is_safe = not (self._may_write or result.requires_grad)
                trace.contents[origin.name] = (
                    result if is_safe and not private.is_view(result) else _snapshot(result)
                )
            elif self.is_number(result):
                trace.contents[origin.name] = result
        trace.failed = None
        return trace

    @staticmethod
    def crop(tensor: torch.Tensor, starts: list[int], sizes: list[int]) -> torch.Tensor:
        part = tensor.detach()
        for dim, (start, size) in enumerate(zip(starts, sizes, strict=True)):
            part = (
                part.narrow_copy(dim, start, size)
                if part.is_sparse
                else part.narrow(dim, start, size)
            )
        return _like(part.clone(), tensor)

    @staticmethod
    def simplify(tensor: Any, plain: str, begin: int, end: int) -> torch.Tensor | None:
        """A copy in which these elements are plain, or None if they already are."""
        if not _is_editable(tensor):
            return None
        if plain == "row_major":
            return None if tensor.is_contiguous() else _like(tensor.detach().contiguous(), tensor)

        flat = tensor.detach().flatten().clone()
        part = flat[begin:end]
        if plain == "whole":
            if not tensor.is_floating_point() or not (part.double().frac().abs() > 0).any():
                return None
            part.copy_(part.double().round())
        elif ((part == 0) | ((part == 1) & (plain == "ones"))).all():
            return None
        else:
            part.fill_(plain == "ones")
        return _like(torch.empty_like(tensor.detach()).copy_(flat.view(tensor.shape)), tensor)
