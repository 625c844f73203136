"""One call of an operator in eager, and the questions that the exclusions ask about it."""

from typing import Any

import torch

from fuzz.memory import copied, differs, map_tensors, storage_of, tensors_in
from fuzz.operators import REFUSALS, Operator


class Call:
    """`call["dim"]` is an argument. After `run`, it has its results or else its error."""

    def __init__(self, operator: Operator, arguments: list[Any]) -> None:
        self.operator, self.arguments = operator, arguments
        self.given = operator.named(arguments)
        self.tensors = list(tensors_in(arguments))
        self.results: list[Any] = []
        self.error: Exception | None = None
        self.has_drawn = False
        self._results_apart: list[Any] = []

    def __getitem__(self, name: str) -> Any:
        return self.given[name]

    @property
    def first(self) -> Any:
        """The first argument, whatever its name."""
        return self.arguments[0]

    def run(self) -> None:
        generator = torch.get_rng_state()
        try:
            self._results_apart = self._run_apart()
        except REFUSALS:
            self._results_apart = []
        self.results = self.operator(self.arguments)
        self.has_drawn = not torch.equal(generator, torch.get_rng_state())

    def targets(self) -> list[torch.Tensor]:
        """The tensors whose elements are written."""
        written = [] if self.operator.resizes else self.operator.written
        return list(tensors_in([self.arguments[index] for index in written]))

    def has_empty_tensor(self) -> bool:
        return not all(tensor.numel() for tensor in self.tensors)

    def is_finite(self) -> bool:
        return all(tensor.isfinite().all() for tensor in self.tensors)

    def depends_on_order(self) -> bool:
        """Whether the results change with the order in which elements are written."""
        pairs = zip(self._results_apart, self.results, strict=False)
        return any(differs(apart, result).any() for apart, result in pairs)

    def results_if_not_empty(self) -> list[Any] | None:
        """The results with each size of 0 made 2, or None if eager refuses that."""

        def filled(x: torch.Tensor) -> torch.Tensor:
            return x.clone() if x.numel() else x.new_zeros([size or 2 for size in x.shape])

        try:
            return self.operator(map_tensors(filled, self.arguments))
        except REFUSALS:
            return None

    def _run_apart(self) -> list[Any]:
        """Where the order of the writes may matter, the results as they would be if it did not."""
        if self.given.get("accumulate") is False:
            # Of several values for one element, eager keeps the last in the order of memory.
            return self.operator(map_tensors(lambda x: x.clone().contiguous(), self.arguments))
        written = {storage_of(target) for target in self.targets()}
        if sum(storage_of(tensor) in written for tensor in self.tensors) <= len(written):
            return []
        return self.operator([copied(argument) for argument in self.arguments])


def overlaps_itself(tensor: torch.Tensor) -> bool:
    """Whether several of its elements share their memory."""
    if tensor.is_contiguous():
        return False
    places = torch.zeros((), dtype=torch.int64)
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        places = places.unsqueeze(-1) + torch.arange(size) * stride
    return len(places.unique()) < tensor.numel()
