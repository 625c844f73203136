"""What the submodules of one accelerated module share, so that each weight is packed once."""

import itertools
import weakref
from typing import TYPE_CHECKING

import torch

from fuseline._capture.outside_weights import OutsideWeights
from fuseline._core import ProgramCache
from fuseline._program.options import Options

if TYPE_CHECKING:
    from fuseline._accelerate.runner import ModuleRunner


class Shared:
    def __init__(self, root: torch.nn.Module, options: Options) -> None:
        self._root, self.options = root, options
        self.paths: dict[int, str] = {}  # The paths of recorded modules and tensors, by id.
        self.weights = OutsideWeights(self.paths)
        self.programs = ProgramCache(options, None)
        self.runners: weakref.WeakSet[ModuleRunner] = weakref.WeakSet()
        self.updates = 0  # How often weights have been found changed.

    def add_paths(self, module: torch.nn.Module, path: str) -> None:
        parts = module.named_modules(), module.named_parameters(), module.named_buffers()
        for name, part in itertools.chain(*parts):
            self.paths[id(part)] = f"{path}.{name}".strip(".")

    def release_old_weights(self) -> None:
        """Drops the captures of all submodules that still hold a weight's earlier elements."""
        present = set(map(id, itertools.chain(self._root.parameters(), self._root.buffers())))
        if self.weights.forget_changed(present):
            self.updates += 1
            self.programs.clear()
            for runner in list(self.runners):
                runner.drop_outdated()

    def release_if_written(self) -> None:
        """Lets go of weights that were written. It is cheap enough for each step of training."""
        if self.weights.is_any_touched():
            self.release_old_weights()
