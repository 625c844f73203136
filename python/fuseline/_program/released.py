"""Opens the pickles of programs that earlier releases wrote, which name what has since moved."""

import importlib
import io
import pickle
import sys
import types
from typing import Any

from fuseline._core import Lease, Weight, lend

# Where the classes that describe how a script or an archive is called are now.
_MOVED = {
    "fuseline._calling": "fuseline._program.archive_calling",
    "fuseline._script_call": "fuseline._torchscript.calling",
}


def _moved_module(old: str, new: str) -> types.ModuleType:
    def find(name: str) -> object:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(importlib.import_module(new), name)

    module = types.ModuleType(old)
    vars(module)["__getattr__"] = find
    return module


def register_moved_modules() -> None:
    sys.modules.update({old: _moved_module(old, new) for old, new in _MOVED.items()})


class _Fields:
    """Stands for an object of which at most the attributes are still needed."""

    def __init__(self, *_: object) -> None:
        pass


def _memory_of(weight: Weight, _: bool) -> Any:
    lease = Lease(weight)
    memory = lend(weight).untyped_storage().clone()
    del lease
    return memory


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, weights: list[Weight]) -> None:
        super().__init__(io.BytesIO(data))
        self._weights = weights

    def persistent_load(self, place: int) -> Weight:
        return self._weights[place]

    def find_class(self, module: str, name: str) -> Any:
        from fuseline._capture import declarations, pickling

        if module == "fuseline._travel":
            renamed = {"_tensor": "tensor_on", "_memory_with": "memory_with"}
            found = getattr(pickling, renamed.get(name, name.lstrip("_")), None)
            return found or _memory_of
        if module == "fuseline._dynamic_shapes":
            return getattr(declarations, name)
        captures = ("_capture", "_entries", "_assumptions", "_call")
        is_capture = module.removeprefix("fuseline.") in captures or name == "Compiled"
        return (
            _Fields
            if is_capture and module.startswith("fuseline.")
            else super().find_class(module, name)
        )


def source_in(data: bytes, weights: list[Weight], threads: int | None) -> Any:
    """The code of a pickle that held its captures too, and its weights apart from that code."""
    import torch

    from fuseline._capture.source import Source

    stored, _ = _Unpickler(data, weights).load()

    def elements(copy: Any) -> Any:
        if not isinstance(copy, Weight):
            return copy
        lease = Lease(copy)
        tensor = lend(copy).clone()
        del lease
        return tensor

    # The program's own copy counts, where the code's tensor has been changed or replaced since.
    module = getattr(stored.function, "__self__", stored.function)
    with torch.no_grad():
        for tensor, copy, _ in stored.copies:
            if 0 not in tensor.stride():
                tensor.copy_(elements(copy))
        for path, copy in stored._weights.items():
            *owners, name = path.split(".")[1:]
            getattr(module.get_submodule(".".join(owners)), name).data = elements(copy)
    source = Source(stored.function, stored._dynamic_shapes, threads)
    source.declaration = stored._declaration
    return source
