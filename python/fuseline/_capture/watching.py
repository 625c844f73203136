"""Finds out whether the Python of a call could be skipped the next time.

It can if it changes no object, and calls nothing outside Python's and PyTorch's plain functions.
The core reports each piece of code before it first runs, and the calls of functions written in C.
"""

import contextvars
import functools
import gc
import os
import random
import sys
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from fuseline import _torch_private as private
from fuseline._aten import TORCH_FOLDER
from fuseline._capture import batched_nms
from fuseline._capture.frames import LOGGING_FOLDER, Owner, owner_of, present_line
from fuseline._capture.names import Names, names_in
from fuseline._capture.outside_state import OutsideState
from fuseline._capture.symbolic_builtins import REPLACEMENTS
from fuseline._core import Unsupported

if TYPE_CHECKING:
    from fuseline._capture.recording import Recording


# The code of PyTorch's that reads settings, hooks or functions which users change.
_READ_LIBRARY = tuple(TORCH_FOLDER + name for name in ("nn/", "distributions/", "backends/"))

# The functions of C whose results follow from their arguments and from the state that is watched.
_PLAIN_MODULES = {
    *("builtins", "math", "cmath", "operator", "_operator", "functools", "_functools", "itertools"),
    *("collections", "_collections", "_abc", "_sre", "re", "sys", "_weakref", "_struct", "_bisect"),
    *("_heapq", "_warnings", "_string", "_json", "_codecs", "unicodedata", "decimal", "types"),
    *("numpy", "torch", "_typing", "typing", "_opcode", "fuseline", "array", "_statistics"),
}
_PLAIN_NAMES = {"get_ident", "allocate_lock", "fspath", "release", "locked", "_is_owned"}

# These have effects or results of their own, but never see a tensor.
_WORLDLY_MODULES = {"time", "posix", "_io", "io", "_random", "random", "datetime", "_socket", "gc"}
_WORLDLY_NAMES = {"input", "open", "breakpoint", "globals", "fromfile", "tofile"}
_WRITING_NAMES = {"print", "write", "flush"}

# The methods of a tensor that reach its memory without an operator.
_MEMORY_METHODS = {
    *("numpy", "data_ptr", "const_data_ptr", "untyped_storage", "apply_", "map_", "map2_"),
}
_LITERAL_FUNCTIONS = {"tensor", "as_tensor", "asarray", "new_tensor"}

# PyTorch's settings that a capture follows if its code asks for them. Others are in every key.
_SETTINGS = {"is_grad_enabled", "is_inference_mode_enabled", "get_num_threads", *private.SETTINGS}


def _module_of(function: Any) -> str:
    """The package that a function of C, or a method, comes from."""
    owner = function.__self__
    if isinstance(owner, types.ModuleType) or function.__module__:
        return str(function.__module__ or owner.__name__).partition(".")[0]
    kinds = (owner if isinstance(owner, type) else type(owner)).__mro__
    found = (kind for kind in kinds if function.__name__ in vars(kind))
    return str(next(found, kinds[0]).__module__).partition(".")[0]


def _by_name(state: OutsideState, function: Callable[..., Any], *args: Any) -> Any:
    """Calls `getattr` or `hasattr`, whose name the code may have computed."""
    state.add_attribute_names({name for name in args[1:2] if type(name) is str})
    return function(*args)


class Watcher:
    """Without a `state`, it only keeps the recording in step with what the code does."""

    def __init__(self, recording: "Recording", state: OutsideState | None) -> None:
        self._recording, self._state = recording, state
        self._settings: set[Any] = set()
        self._seeded: list[random.Random] = []  # Generators that the call made with a fixed seed.
        self.makes_literals = False
        self.replacements = dict(REPLACEMENTS) if recording.is_symbolic else {}
        if state is not None:
            for function in getattr, hasattr:
                self.replacements[function] = functools.partial(_by_name, state, function)

    def finish(self) -> None:
        """Has the state follow what can be told only once the code has run."""
        if self._state is None:
            return
        for setting in self._settings:
            self._state.follow(setting)
        self._state.finish(self._recording.own.state.opaque, set(self._recording.tensors.used()))

    @private.hidden_from_dynamo
    def on_code(self, frame: types.FrameType) -> int:
        code = frame.f_code
        owner = owner_of(code.co_filename)
        if owner == Owner.MACHINERY and code.co_name not in ("emit", "__del__"):
            return owner.value
        is_callback = any(getattr(each, "__code__", None) is code for each in gc.callbacks)
        if is_callback or code.co_name == "__del__":
            return Owner.UNRELATED.value  # The garbage collector runs it, at any time.
        if code.co_name == "emit" and code.co_filename.startswith(LOGGING_FOLDER):
            self._recording.note_output("writes to a log")
        is_differentiating = code.co_name in private.DIFFERENTIATING and owner == Owner.LIBRARY
        if is_differentiating or code is torch.autograd.grad.__code__:
            self._recording.require_autograd()
        if code is torch.autograd.backward.__code__:
            raise Unsupported(
                "a program of fuseline.compile accumulates no gradients in `.grad`; use "
                'torch.autograd.grad, or torch.compile(model, backend="fuseline")'
                f"\n  at {present_line()}"
            )
        # The other globals of libraries are taken to be constants, or caches.
        is_read = owner == Owner.USER or code.co_filename.startswith(_READ_LIBRARY)
        is_read = is_read or frame.f_globals is vars(os)
        if self._state is not None and owner <= Owner.LIBRARY:
            self._state.add_code(code, frame.f_globals, names_in(code) if is_read else Names())
        return (Owner.REPLACED if batched_nms.is_running_in(frame) else owner).value

    @private.hidden_from_dynamo
    def on_replaced(self, frame: types.FrameType) -> Callable[[Any], None] | None:
        return batched_nms.replace(self._recording, frame)

    @private.hidden_from_dynamo
    def on_builtin(self, function: Any) -> bool:
        """Returns whether later calls of the same function matter too."""
        name, module, recording = function.__name__, _module_of(function), self._recording
        if module == "torch":
            return self._on_torch(function, name)
        owner = function.__self__
        if isinstance(owner, contextvars.ContextVar):
            if self._state is not None:
                self._state.add(self._state.follow(contextvars.ContextVar.get, owner))
        elif isinstance(owner, random.Random) and self._is_seeded(owner, sys._getframe(1)):
            pass
        elif name in _WRITING_NAMES and module in ("builtins", "_io"):
            recording.note_output(f"calls {name}")
        elif module in _WORLDLY_MODULES or name in _WORLDLY_NAMES:
            if name in _PLAIN_NAMES:
                return False
            recording.needs_python(f"calls {module.lstrip('_')}.{name}")
        elif (
            module in _PLAIN_MODULES
            or (module == "_thread" and name in _PLAIN_NAMES)
            or function is contextvars.copy_context  # Autograd hands it to its engine.
        ):
            return False
        else:
            recording.hand_over(f"calls {module}.{name}", sys._getframe(1))
        return True

    def _is_seeded(self, generator: random.Random, caller: types.FrameType) -> bool:
        """Whether `generator` gives the same numbers in each call, as `Random(1)` does."""
        outer = caller.f_back
        is_new = outer is not None and outer.f_code is random.Random.__init__.__code__
        if is_new and caller.f_locals.get("a") is not None:
            self._seeded.append(generator)
        return any(generator is each for each in self._seeded)

    def _on_torch(self, function: Any, name: str) -> bool:
        recording, owner = self._recording, function.__self__
        if isinstance(owner, torch.Tensor) and (name in _MEMORY_METHODS or name == "tolist"):
            recording.expose(owner, name, sys._getframe(2))
        elif isinstance(owner, torch.Generator):
            recording.before_seeding(owner, f"calls Generator.{name}")
            if name == "set_state":
                recording.make_all_real()
        elif name in private.MEMORY_FUNCTIONS:
            recording.hand_over("reads a tensor's memory", sys._getframe(2))
        elif name in _LITERAL_FUNCTIONS:
            self.makes_literals = True
            recording.before_literal(sys._getframe(2))
        else:
            if name in _SETTINGS:
                self._settings.add(function)
            recording.dispatch.may_autocast |= name == "set_autocast_enabled"
            return False
        return True
