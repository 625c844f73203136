"""Runs tasks in fresh processes, which may crash or hang.

A fork of a process that has used OpenMP can hang, and a new Python takes seconds to import PyTorch.
So one new Python does nothing but import, and forks a worker for each task.
"""

import contextlib
import importlib
import json
import os
import pickle
import select
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, NoReturn

from fuseline._core import ExecutionError, InvalidProgram, describe_ending

Task = Callable[[], str | None]

# Enough of a worker's output to hold its last words.
_TAIL = 1 << 16


class Outcome(NamedTuple):
    verdict: str | None
    """What the task returned, or else how its process ended."""
    is_lost: bool
    """Whether it crashed or hung."""
    output: str


class Workers:
    """A context in which tasks run. Leaving it ends every process that it started."""

    def __init__(self, seconds: float, modules: Sequence[str] = ()) -> None:
        self._uses_torch = "torch" in sys.modules
        modules = [*(name for name in ("numpy", "torch") if name in sys.modules), *modules]
        self._server = subprocess.Popen(
            [sys.executable, "-c", f"import {__name__} as w; w.serve()", str(seconds), *modules],
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def __enter__(self) -> "Workers":
        return self

    def __exit__(self, *details: object) -> None:
        self._server.terminate()
        self._server.communicate()

    def run(self, tasks: Sequence[Task]) -> list[Outcome]:
        """Runs them all at once."""
        assert self._server.stdin and self._server.stdout
        with contextlib.ExitStack() as stack:
            folders = [stack.enter_context(tempfile.TemporaryDirectory()) for _ in tasks]
            for task, folder in zip(tasks, folders, strict=True):
                self._write(task, Path(folder))
            with contextlib.suppress(BrokenPipeError):
                print(json.dumps(folders), file=self._server.stdin, flush=True)
            reply = self._server.stdout.readline()
            if not reply:
                raise ExecutionError("the process that starts the workers has ended")
            endings = zip(folders, json.loads(reply), strict=True)
            return [_read_outcome(Path(folder), *ending) for folder, ending in endings]

    def _write(self, task: Task, folder: Path) -> None:
        try:
            if self._uses_torch:
                importlib.import_module("fuseline._pickling").save(task, folder / "task.pt")
            else:
                (folder / "task").write_bytes(importlib.import_module("cloudpickle").dumps(task))
        except (pickle.PicklingError, TypeError, RuntimeError) as error:
            raise InvalidProgram(f"the test cannot be sent to a worker: {error}") from error


def _read_outcome(folder: Path, status: int, timed_out: bool) -> Outcome:
    output = (folder / "output").read_bytes()[-_TAIL:].decode(errors="replace")
    if not (folder / "started").exists():
        raise ExecutionError(f"a worker could not load the test:\n{output}")
    if status == 0 and (folder / "verdict").exists():
        return Outcome(json.loads((folder / "verdict").read_text()), False, output)
    return Outcome(describe_ending(status, timed_out, output), True, output)


def _work(folder: Path) -> NoReturn:
    status = 1
    try:
        os.setpgid(0, 0)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(os.open(folder / "output", os.O_WRONLY | os.O_CREAT), 1)
        os.dup2(1, 2)
        if (folder / "task").exists():
            task = pickle.loads((folder / "task").read_bytes())
        else:
            task = sys.modules["torch"].load(folder / "task.pt", weights_only=False)
        (folder / "started").touch()
        (folder / "verdict").write_text(json.dumps(task()))
        status = 0
    except SystemExit as request:
        status = request.code if isinstance(request.code, int) else 1
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def _wait(worker: int, folder: Path, seconds: float) -> bool:
    """Returns whether time ran out. It counts from when the task has been loaded."""
    while not os.waitid(os.P_PID, worker, os.WEXITED | os.WNOHANG | os.WNOWAIT):
        with contextlib.suppress(FileNotFoundError):
            if time.time() - (folder / "started").stat().st_mtime > seconds:
                return True
        if select.select([sys.stdin], [], [], 0.005)[0]:
            sys.exit()  # The caller is gone.
    return False


def _end(worker: int) -> int:
    """Kills what is left of the worker and its children, and returns its status."""
    for kill in os.killpg, os.kill:
        with contextlib.suppress(ProcessLookupError):
            kill(worker, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])


def serve() -> None:
    """Reads a list of folders from each line, runs their tasks, and replies with their endings."""
    signal.signal(signal.SIGTERM, lambda *details: sys.exit())
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    seconds = float(sys.argv[1])
    for name in sys.argv[2:]:
        importlib.import_module(name)

    for line in sys.stdin:
        workers: dict[int, Path] = {}
        try:
            for folder in map(Path, json.loads(line)):
                if (worker := os.fork()) == 0:
                    replies.close()
                    _work(folder)
                workers[worker] = folder
            timed_out = [_wait(worker, folder, seconds) for worker, folder in workers.items()]
        finally:
            statuses = [_end(worker) for worker in workers]
        print(json.dumps(list(zip(statuses, timed_out, strict=True))), file=replies, flush=True)
