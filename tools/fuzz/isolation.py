"""Runs work in a child process, so that a crash or a hang is a result like any other."""

import os
import pickle
import signal
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

Send = Callable[[Any], None]

_CPU_SECONDS = 30
_WALL_SECONDS = 600  # For a deadlock, which takes no processor time.


@dataclass
class Crash:
    """How a child ended, if not by finishing its work."""

    cause: str


def isolated(work: Callable[[Send], None]) -> Iterator[Any]:
    """Yields what `work` passes to its argument, and then a `Crash` if it does not finish.

    A child that sends nothing for too long has hung.
    """
    reading, writing = os.pipe()
    child = os.fork()
    if child == 0:
        os.close(reading)
        _serve(work, writing)
    os.close(writing)
    with open(reading, "rb") as pipe:
        while pipe.peek(1):
            yield pickle.load(pipe)

    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status > 0:
        raise RuntimeError("the fuzzer itself has failed")
    if status < 0:
        hung = -status in (signal.SIGPROF, signal.SIGALRM)
        yield Crash("hang" if hung else signal.Signals(-status).name)


def _serve(work: Callable[[Send], None], descriptor: int) -> None:
    status = 1
    try:
        with open(descriptor, "wb") as pipe:

            def send(message: object) -> None:
                signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)
                signal.alarm(_WALL_SECONDS)
                pickle.dump(message, pipe)
                pipe.flush()

            work(send)
        status = 0
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(status)
