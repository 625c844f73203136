"""Whose code a frame runs, and which of the user's lines a recorded call is at."""

import enum
import functools
import os
import re
import sys
import sysconfig
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

import numpy as np

from fuseline import _torch_private as private
from fuseline._aten import TORCH_FOLDER
from fuseline._core import call_watched


class Owner(enum.IntEnum):
    """`bindings/watch.cpp` has the same numbers, and says what each means to it."""

    USER = 0
    LIBRARY = 1
    MACHINERY = 2
    UNRELATED = 3
    REPLACED = 4


_FUSELINE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_PYTHON_FOLDER = sysconfig.get_path("stdlib") + os.sep
_NUMPY_FOLDER = os.path.dirname(np.__file__) + os.sep
LOGGING_FOLDER = _PYTHON_FOLDER + "logging" + os.sep
# An accelerated module passes calls on here, which must not hide its code from a recording.
_FORWARDING_FILE = os.path.join(_FUSELINE_FOLDER, "_accelerate", "forward.py")
_MACHINERY = (
    _FUSELINE_FOLDER,
    LOGGING_FOLDER,
    _PYTHON_FOLDER + "warnings.py",
    _PYTHON_FOLDER + "_py_warnings.py",
    *(TORCH_FOLDER + name for name in private.MACHINERY_FILES),
)


@functools.lru_cache(maxsize=4096)
def owner_of(file: str) -> Owner:
    if file.startswith("<frozen importlib"):
        return Owner.UNRELATED
    if file == _FORWARDING_FILE:
        return Owner.LIBRARY
    if file.startswith(_MACHINERY):
        return Owner.MACHINERY
    is_python = file.startswith((_PYTHON_FOLDER, "<frozen")) and "-packages" not in file
    is_library = is_python or file.startswith((TORCH_FOLDER, _NUMPY_FOLDER))
    return Owner.LIBRARY if is_library else Owner.USER


class CallSite(NamedTuple):
    """An instruction that a frame is running. Holding the frame would keep its locals alive."""

    frame_id: int
    code: CodeType
    instruction: int

    @staticmethod
    def of(frame: FrameType) -> "CallSite":
        return CallSite(id(frame), frame.f_code, frame.f_lasti)

    def is_in(self, frame: FrameType) -> bool:
        return id(frame) == self.frame_id and frame.f_code is self.code


def call_recorded(watcher: Any, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Calls `function`, and tells `watcher` what runs. Its frame is where the call begins."""
    hooks = watcher.on_code, watcher.on_builtin, watcher.on_replaced, watcher.replacements
    return call_watched(*hooks, function, args, kwargs)


def recorded_frames() -> Iterator[FrameType]:
    """The frames of the recorded call that are not Fuseline's own, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not call_recorded.__code__:
        if not frame.f_code.co_filename.startswith(_FUSELINE_FOLDER):
            yield frame
        frame = frame.f_back


def present_line() -> str:
    return present_place({})[0]


def present_place(paths: dict[int, str]) -> tuple[str, str]:
    """The innermost line that is the user's, or else a library's, and the path of the innermost
    module that is running. `paths` has those of the modules, by their ids."""
    line = library_line = ""
    scope = None
    for frame in recorded_frames():
        file = frame.f_code.co_filename
        if frame.f_code is private.MODULE_CALL and scope is None:
            scope = paths.get(id(frame.f_locals["self"]))
        elif owner_of(file) != Owner.USER:
            library_line = library_line or f"{file}:{frame.f_lineno}"
        elif not line:
            line, scope = _place_of(frame, scope)
        if line and (scope is not None or not paths):
            break
    return line or library_line, scope or ""


def _place_of(frame: FrameType, scope: str | None) -> tuple[str, str | None]:
    """The generated code of a traced graph stands for the lines that its nodes came from."""
    is_generated = frame.f_code.co_filename.startswith("<eval")
    node = private.node_of_frame(frame) if is_generated else None
    if node is None or not node.meta.get("stack_trace"):
        return f"{frame.f_code.co_filename}:{frame.f_lineno}", scope
    lines = re.findall(r'File "(.*)", line (\d+)', node.meta["stack_trace"])
    own = [line for line in lines if not line[0].startswith(TORCH_FOLDER)] or lines
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    return ":".join(own[-1]) if own else "", paths[-1] if paths else scope
