"""What `fuseline.status` returns."""

from __future__ import annotations

import collections
import re
from typing import TYPE_CHECKING

from fuseline._accelerate import background
from fuseline._program import Stats

if TYPE_CHECKING:
    import torch

    from fuseline._accelerate.forward import Forward


class Status:
    """A snapshot. Printing it shows where each module has run, and why.

    Each call from outside counts once. It is among the `compiled_calls` if generated code has made
    it, or all the parts of it that Fuseline can take. Otherwise it is among the `eager_calls`.
    """

    def __init__(self, module: torch.nn.Module, forwards: list[tuple[str, Forward]]) -> None:
        self._module, self._forwards = module, forwards
        self.compiled_calls = sum(forward.compiled_calls for _, forward in forwards)
        self.eager_calls = sum(forward.eager_calls for _, forward in forwards)
        programs = {forward.shared.programs for _, forward in forwards}
        self.compilations = sum(Stats(*each.stats).compilations for each in programs)
        weights = {forward.shared.weights for _, forward in forwards}
        self._unwatched = sum(len(each.unwatched) for each in weights)

        # The layers of a stack share a line.
        self._places: dict[str, collections.Counter[str]] = {}
        for path, forward in forwards:
            name = re.sub(r"(?<=\.)\d+\b", "*", path) or type(module).__name__
            if forward.places:
                self._places.setdefault(name, collections.Counter()).update(dict(forward.places))

    def wait(self) -> Status:
        """Waits for the compilations that run in the background, and returns a new snapshot."""
        background.wait()
        return Status(self._module, self._forwards)

    def __repr__(self) -> str:
        name = type(self._module).__name__
        if not self._forwards:
            return f"{name} is not accelerated"
        lines = [f"{name}: {self.compiled_calls} compiled calls, {self.eager_calls} eager calls"]
        for path, places in self._places.items():
            lines.append(f"  {path}")
            lines += (f"{count:10} {' '.join(place.split())}" for place, count in places.items())
        if self._unwatched:
            lines.append(f"  {self._unwatched} weights have shared memory, so they are not packed")
        return "\n".join(lines)
