"""Holds off Python's garbage collector."""

import contextlib
import gc
import os
from collections.abc import Iterator

_is_paused = False


def _resume() -> None:
    global _is_paused
    if _is_paused:
        _is_paused = False
        gc.enable()


os.register_at_fork(after_in_child=_resume)  # The thread that would resume it is not forked.


@contextlib.contextmanager
def without_collection() -> Iterator[None]:
    """Making thousands of objects would set off walks of the whole heap, which take far longer."""
    global _is_paused
    pauses = gc.isenabled()
    if pauses:
        _is_paused = True
        gc.disable()
    try:
        yield
    finally:
        if pauses:
            _resume()
