"""Finds out whether the Python of a call could be skipped the next time.

It can if it changes no object, and calls nothing outside Python's and PyTorch's plain functions.
The core reports each piece of code before it first runs, and the calls of functions written in C.
"""

import contextvars
import dis
import enum
import functools
import gc
import os
import sys
import sysconfig
import types
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from fuseline import _torch_private as private
from fuseline._aten import TORCH_FOLDER
from fuseline._capture.state import OutsideState
from fuseline._core import Unsupported

if TYPE_CHECKING:
    from fuseline._capture.recording import Recording


class Owner(enum.IntEnum):
    """Whose code a frame runs. See `bindings/watch.cpp`."""

    USER = 0
    LIBRARY = 1
    MACHINERY = 2
    UNRELATED = 3


FUSELINE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_PYTHON_FOLDER = sysconfig.get_path("stdlib") + os.sep
_NUMPY_FOLDER = os.path.dirname(np.__file__) + os.sep
_LOGGING_FOLDER = _PYTHON_FOLDER + "logging" + os.sep
_MACHINERY = (
    *(
        FUSELINE_FOLDER,
        _LOGGING_FOLDER,
        _PYTHON_FOLDER + "warnings.py",
        _PYTHON_FOLDER + "_py_warn",
    ),
    *(TORCH_FOLDER + name for name in ("_dynamo", "_higher_order_ops", "_ops.py", "_library")),
    *(
        TORCH_FOLDER + name
        for name in ("_compile.py", "_logging", "fx/experimental", "utils/_config")
    ),
)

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
_WORLDLY_NAMES = {"input", "open", "breakpoint"}
_WRITING_NAMES = {"print", "write", "flush"}

# The methods of a tensor that reach its memory without an operator.
_MEMORY_METHODS = {
    *("numpy", "data_ptr", "const_data_ptr", "untyped_storage", "apply_", "map_", "map2_"),
}
_MEMORY_FUNCTIONS = {"_to_dlpack", "_to_dlpack_versioned", "_pop_torch_dispatch_stack"}
_LITERAL_FUNCTIONS = {"tensor", "as_tensor", "asarray", "new_tensor"}
_DIFFERENTIATING = {"_engine_run_backward", "grad_increment_nesting", "jvp_increment_nesting"}

# PyTorch's settings that a capture follows if its code asks for them. Others are in every key.
_SETTINGS = {
    *("is_grad_enabled", "is_inference_mode_enabled", "get_num_threads", "_get_mkldnn_enabled"),
    *("_get_deterministic_algorithms", "_get_float32_matmul_precision", "_get_default_device"),
}

_READS_GLOBAL = bytes(dis.opmap[name] for name in ("LOAD_GLOBAL", "LOAD_NAME"))
_WRITES_GLOBAL = bytes(dis.opmap[name] for name in ("STORE_GLOBAL", "DELETE_GLOBAL"))


@functools.lru_cache(maxsize=4096)
def owner_of(file: str) -> Owner:
    if file.startswith("<frozen importlib"):
        return Owner.UNRELATED
    if file.startswith(_MACHINERY):
        return Owner.MACHINERY
    is_python = file.startswith((_PYTHON_FOLDER, "<frozen")) and "-packages" not in file
    is_library = is_python or file.startswith((TORCH_FOLDER, _NUMPY_FOLDER))
    return Owner.LIBRARY if is_library else Owner.USER


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> tuple[set[str], set[str]]:
    """The globals that `code` names, and all that it may use as the name of an attribute."""
    # `dis` would take a millisecond for each function.
    instructions, globals = code.co_code, set()
    for place, opcode in enumerate(instructions[::2]):
        if opcode in _READS_GLOBAL or opcode in _WRITES_GLOBAL:
            index = instructions[2 * place + 1]
            if instructions[2 * place - 2] == dis.EXTENDED_ARG:
                index += instructions[2 * place - 1] << 8
            has_flag = opcode == _READS_GLOBAL[0] and sys.version_info >= (3, 11)
            globals.add(code.co_names[index >> has_flag])
    strings = {each for each in code.co_consts if type(each) is str and each.isidentifier()}
    return globals, {*code.co_names, *strings}


def _module_of(function: Any) -> str:
    """The package that a function of C, or a method, comes from."""
    owner = function.__self__
    if isinstance(owner, types.ModuleType) or function.__module__:
        return str(function.__module__ or owner.__name__).partition(".")[0]
    kinds = (owner if isinstance(owner, type) else type(owner)).__mro__
    found = (kind for kind in kinds if function.__name__ in vars(kind))
    return str(next(found, kinds[0]).__module__).partition(".")[0]


class Watcher:
    """Without a `state`, it only keeps the recording in step with what the code does."""

    def __init__(self, recording: "Recording", state: OutsideState | None) -> None:
        self._recording, self._state = recording, state
        self._settings: set[Any] = set()
        self._variables: set[contextvars.ContextVar[Any]] = set()
        self.makes_literals = False

    def finish(self) -> None:
        """Has the state follow the settings that the code has asked for."""
        for setting in self._settings if self._state else ():
            assert self._state is not None
            self._state.add_result(setting)

    @private.hidden_from_dynamo
    def on_code(self, frame: types.FrameType) -> int:
        code = frame.f_code
        owner = owner_of(code.co_filename)
        if code.co_name == "__del__" or any(
            getattr(f, "__code__", 0) is code for f in gc.callbacks
        ):
            return Owner.UNRELATED.value  # The garbage collector runs it, at any time.
        if code.co_name == "emit" and code.co_filename.startswith(_LOGGING_FOLDER):
            self._recording.note_output("writes to a log")
        if code.co_name in _DIFFERENTIATING and owner == Owner.LIBRARY:
            raise Unsupported(
                "a program of fuseline.compile takes no derivatives within its code; use "
                f'torch.compile(model, backend="fuseline")\n  at {self._recording.line()}'
            )
        # The other globals of libraries are taken to be constants, or caches.
        is_read = owner == Owner.USER or code.co_filename.startswith(_READ_LIBRARY)
        is_read = is_read or frame.f_globals is vars(os)
        if self._state is not None and is_read and owner <= Owner.LIBRARY:
            self._state.add_code(code, frame.f_globals, *_names_in(code))
        return owner.value

    @private.hidden_from_dynamo
    def on_builtin(self, function: Any) -> bool:
        """Returns whether later calls of the same function matter too."""
        name, module, recording = function.__name__, _module_of(function), self._recording
        if module == "torch":
            return self._on_torch(function, name)
        if isinstance(function.__self__, contextvars.ContextVar):
            self._on_variable(function.__self__)
        elif name in _WRITING_NAMES and module in ("builtins", "_io"):
            recording.note_output(f"calls {name}")
        elif module in _WORLDLY_MODULES or (module == "builtins" and name in _WORLDLY_NAMES):
            if name in _PLAIN_NAMES:
                return False
            recording.needs_python(f"calls {module.lstrip('_')}.{name}")
        elif module in _PLAIN_MODULES or (module == "_thread" and name in _PLAIN_NAMES):
            return False
        else:
            recording.hand_over(f"calls {module}.{name}", sys._getframe(1))
        return True

    def _on_variable(self, variable: contextvars.ContextVar[Any]) -> None:
        if self._state is not None and variable not in self._variables:
            self._variables.add(variable)
            self._state.add(self._state.add_result(variable.get))

    def _on_torch(self, function: Any, name: str) -> bool:
        recording, owner = self._recording, function.__self__
        if isinstance(owner, torch.Tensor) and (name in _MEMORY_METHODS or name == "tolist"):
            recording.expose(owner, f"calls {name}")
        elif isinstance(owner, torch.Generator):
            recording.before_seeding(owner, f"calls Generator.{name}")
        elif name in _MEMORY_FUNCTIONS:
            recording.hand_over("reads a tensor's memory", sys._getframe(2))
        elif name in _LITERAL_FUNCTIONS:
            self.makes_literals = True
            recording.before_literal(sys._getframe(2))
        else:
            if name in _SETTINGS:
                self._settings.add(function)
            recording.may_autocast |= name == "set_autocast_enabled"
            return False
        return True
