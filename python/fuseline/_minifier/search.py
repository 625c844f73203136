"""`minify`, which reduces a failing `Graph`. The search itself is in the core."""

import contextlib
import dataclasses
import functools
import importlib
import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fuseline import _core
from fuseline._core import Case, Graph, InvalidProgram
from fuseline._minifier.failures import BuiltIn, Fails, call_in_aten, call_in_torch, verdict_of
from fuseline._pass_manager import Pass

if TYPE_CHECKING:
    from fuseline._minifier.workers import Workers

PathLike = str | os.PathLike[str]
Test = Callable[[list[Case]], list[str | None]]

DEFAULT_SECONDS = 60.0


@dataclasses.dataclass(frozen=True)
class Minified:
    """What `minify` found."""

    graph: Graph
    inputs: list[Any]
    queries: int
    """How many cases were tested."""
    failure: str
    """How it fails."""
    faulty_pass: str | None = None
    """Under a built-in test, the first pass that shows the fault, or "the back end"."""
    script: Path | None = None
    """The output folder's `repro.py`, if it did what it should when it was run."""


def start_workers(
    stack: contextlib.ExitStack, fails: object, isolate: bool, jobs: int, timeout: float | None
) -> "Workers | None":
    """Workers that end with `stack`, if these options need any."""
    if not (isinstance(jobs, int) and 1 <= jobs <= 1024):
        raise InvalidProgram(f"jobs must be an int from 1 to 1024, not {jobs!r}")
    if timeout is not None and not timeout > 0:
        raise InvalidProgram(f"timeout must be a positive number of seconds, not {timeout!r}")
    if fails is None or not (isolate or jobs > 1 or timeout):
        return None
    from fuseline._minifier.workers import Workers

    modules = getattr(fails, "worker_modules", ())
    return stack.enter_context(Workers(timeout or DEFAULT_SECONDS, modules))


def warn_of_doubts(failure: str, is_flaky: bool, is_empty: bool) -> None:
    if is_flaky:
        warnings.warn("the test is flaky, so a smaller case may fail too", stacklevel=3)
    if is_empty and failure.startswith("error"):
        warnings.warn(
            f"the test itself seems broken, as it needs no graph: {failure}", stacklevel=3
        )


def tested_script(folder: PathLike, expected: str, timeout: float | None) -> Path | None:
    """Runs `repro.py`, which should pass, or fail with `expected` in its output."""
    path = Path(folder, "repro.py")
    # A script that should hang must have had the time to import PyTorch.
    seconds = (timeout or DEFAULT_SECONDS) + (20 if expected == "hang" else 600)
    if complaint := _core.try_script(sys.executable, folder, expected, seconds):
        warnings.warn(f"{path} failed its test: {complaint}", stacklevel=3)
        return None
    return path


def _example_of_library(uses_numpy: bool) -> object:
    return importlib.import_module("numpy").empty(0) if uses_numpy else None


def _holds_array(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_holds_array, value))
    return "numpy" in sys.modules and isinstance(value, sys.modules["numpy"].ndarray)


def _judge(fails: Fails, case: Case, uses_numpy: bool) -> str | None:
    return verdict_of(fails, case.graph, case.inputs(_example_of_library(uses_numpy)))


def _judge_files(fails: Fails, graph: Path, inputs: Path, uses_numpy: bool) -> str | None:
    return _judge(fails, Case.load(_core.load(graph), inputs), uses_numpy)


def _test(fails: Fails, uses_numpy: bool, workers: "Workers | None") -> Test:
    def test(cases: list[Case]) -> list[str | None]:
        if workers is None:
            return [_judge(fails, case, uses_numpy) for case in cases]
        with tempfile.TemporaryDirectory() as folder:
            files = [case.save(Path(folder, str(index))) for index, case in enumerate(cases)]
            tasks = [functools.partial(_judge_files, fails, *paths, uses_numpy) for paths in files]
            return [outcome.verdict for outcome in workers.run(tasks)]

    return test


def _script_parts(fails: object, case: Case) -> tuple[str, str, str]:
    """The definitions, the main part, and what the script should fail with, if it should."""
    if hasattr(fails, "script_parts"):
        definitions, main, expected = fails.script_parts("traced(forward, make_inputs())")
        return case.to_python() + definitions, main, expected
    if isinstance(fails, BuiltIn) and fails.name == "nan":
        return case.to_python(), _core.ASSERT_NO_NAN, "AssertionError"
    return case.to_python(), _core.PRINT_RESULTS, ""


def _choose_test(fails: Fails | str | None, command: str | None, passes: Sequence[Pass]) -> Any:
    if command is not None and fails is not None:
        raise InvalidProgram("give either a test of failure or a command, not both")
    if command is None and isinstance(fails, str | None):
        return BuiltIn("mismatch" if fails is None else fails, tuple(passes))
    if passes:
        raise InvalidProgram("passes are for the built-in tests; a test of your own can run them")
    if command is None and not callable(fails):
        raise InvalidProgram(f"fails must be callable or a test's name, not {fails!r}")
    return fails


def minify(
    graph: Graph | PathLike,
    inputs: Sequence[Any] | PathLike,
    fails: Fails | str | None = None,
    *,
    command: str | None = None,
    passes: Sequence[Pass] = (),
    isolate: bool = False,
    jobs: int = 1,
    timeout: float | None = None,
    output: PathLike | None = None,
) -> Minified:
    """Finds the smallest graph and inputs that fail in the same way as these.

    `fails(graph, inputs)` returns whether a case fails, or a string that says how; an exception
    counts as a failure too. It may also name a built-in test, which first runs `passes`: "mismatch"
    (the default) of compiled code and the interpreter, "nan", "exception", "crash" or "hang".
    Or else a shell `command` exits with 0 for a case that fails.

    `isolate` tests each case in a new process, for at most `timeout` seconds and `jobs` at a time.
    The folder `output` always holds the best case so far, with a `repro.py`.
    """
    test_function = _choose_test(fails, command, passes)
    graph = graph if isinstance(graph, Graph) else _core.load(graph)
    if isinstance(inputs, str | os.PathLike):
        original, uses_numpy = Case.load(graph, inputs), False
    else:
        arguments = tuple(inputs) if isinstance(inputs, list | tuple) else (inputs,)
        original, uses_numpy = Case(graph, arguments), _holds_array(arguments)

    def save(case: Case, failure: str) -> None:
        if output is not None:
            case.save(output)
            _core.write_script(output, failure, *_script_parts(test_function, case)[:2])

    isolate = isolate or fails in ("crash", "hang")
    with contextlib.ExitStack() as stack:
        workers = start_workers(stack, test_function, isolate, jobs, timeout)
        test: object = _test(test_function, uses_numpy, workers)
        if command is not None:
            test = _core.command_test(command, timeout or DEFAULT_SECONDS)
        if isinstance(test_function, BuiltIn):
            test = _core.narrowed_test(test_function, test)
        fallback = call_in_aten if workers or command else call_in_torch
        best, queries, failure, is_flaky = _core.reduce(original, test, jobs, fallback, save)

        def test_after(stages: int) -> Test:
            return _test(dataclasses.replace(test_function, stop_after=stages), uses_numpy, workers)

        is_built_in = isinstance(test_function, BuiltIn)
        faulty_pass = best.first_faulty_pass(test_function, test_after) if is_built_in else ""

    warn_of_doubts(failure, is_flaky, not best.graph.nodes and not best.graph.inputs)
    script = None
    if output is not None:
        expected = _script_parts(test_function, best)[2]
        if not expected and best.raises(fallback):
            expected = "hang" if failure.startswith("hang") else ", in forward"
        script = tested_script(output, expected, timeout)
    left = best.inputs(_example_of_library(uses_numpy))
    return Minified(best.graph, left, queries, failure, faulty_pass or None, script)
