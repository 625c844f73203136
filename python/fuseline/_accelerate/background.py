"""One thread that compiles plans while PyTorch answers. It runs none of the user's code."""

import atexit
import os
import threading
from collections.abc import Callable, Hashable

_changed = threading.Condition()
_jobs: dict[Hashable, Callable[[], None]] = {}  # The first is running, if there are any.


def submit(key: Hashable, job: Callable[[], None]) -> None:
    """Does nothing while a job with the same key is unfinished."""
    with _changed:
        if not _jobs:
            try:
                threading.Thread(target=_work, name="fuseline-compiler", daemon=True).start()
            except RuntimeError:  # Python is shutting down, or may start no more threads.
                return
        _jobs.setdefault(key, job)


def wait() -> None:
    with _changed:
        _changed.wait_for(lambda: not _jobs)


def _work() -> None:
    with _changed:
        while _jobs:
            key = next(iter(_jobs))
            _changed.release()
            try:
                _jobs[key]()
            finally:
                _changed.acquire()
                del _jobs[key]
        _changed.notify_all()


@atexit.register
def _finish() -> None:
    """The compiler must not be running when the process destroys its static objects."""
    with _changed:
        for key in list(_jobs)[1:]:
            del _jobs[key]
    wait()


def _forget() -> None:
    """A forked child lacks the thread. Its calls submit their jobs again."""
    global _changed
    _changed = threading.Condition()
    _jobs.clear()


os.register_at_fork(after_in_child=_forget)
