"""A `torch.compile` backend that watches another, and minifies the graphs that it gets wrong."""

import contextlib
import copy
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx

from fuseline import _torch_private as private
from fuseline._core import ExecutionError
from fuseline._minifier.failures import Fails, verdict_of
from fuseline._minifier.search import PathLike, start_workers
from fuseline.fx._accuracy import difference
from fuseline.fx._failures import differs_from_eager
from fuseline.fx._minifier import minifier

__all__ = ["minifying_backend"]

Compiled = Callable[..., Any]


def _compile(backend: Any, module: fx.GraphModule, example_inputs: Sequence[Any]) -> Compiled:
    """An error waits for the first call, which has real inputs to minify with."""

    try:
        compiled: Compiled = private.lookup_backend(backend)(module, list(example_inputs))
    except (private.dynamo_errors.RestartAnalysis, private.dynamo_errors.SkipFrame):
        raise
    except Exception as error:

        def compiled(*inputs: Any, error: Exception = error) -> Any:
            raise error

    return compiled


def minifying_backend(
    backend: Any = "inductor",
    output: PathLike = "minified",
    *,
    shrink: bool = True,
    isolate: bool = False,
    jobs: int = 1,
    timeout: float | None = None,
) -> Callable[[fx.GraphModule, Sequence[Any]], Compiled]:
    """A backend for `torch.compile` that checks every call of `backend` against eager.

    If that raises or disagrees, it minifies the graph into the folder `output`, and raises an
    `ExecutionError` with the result as `.module` and `.inputs`. With `isolate`, `backend` runs
    only in workers, and the model gets eager's results.
    """
    tests = [differs_from_eager(backend), differs_from_eager(backend, dynamic=True)]

    def failing_test(module: fx.GraphModule, inputs: list[Any], is_dynamic: bool) -> Fails | None:
        with contextlib.ExitStack() as stack:
            workers = start_workers(stack, tests[0], isolate, jobs, timeout)
            for test in tests[: 1 + is_dynamic]:
                task = functools.partial(verdict_of, test, module, inputs)
                if workers.run([task])[0].verdict if workers else task():
                    return test
        return None

    def report(module: fx.GraphModule, inputs: list[Any], test: Fails, failure: str) -> Exception:
        small, left = minifier(
            module,
            inputs,
            test,
            save_dir=output,
            shrink=shrink,
            isolate=isolate,
            jobs=jobs,
            timeout=timeout,
        )
        error: Any = ExecutionError(
            f"the backend {failure}\nThe smallest graph that shows it is in "
            f"{Path(output, 'repro.py')}:\n{small.code.strip()}"
        )
        error.module, error.inputs = small, left
        return error  # type: ignore[no-any-return]

    def watching(module: fx.GraphModule, example_inputs: Sequence[Any]) -> Compiled:
        # A backend may edit the module that it is given.
        original = fx.GraphModule(module, copy.deepcopy(module.graph))
        is_dynamic = any(isinstance(value, torch.SymInt) for value in example_inputs)
        compiled = None if isolate else _compile(backend, module, example_inputs)

        def call(*arguments: Any) -> Any:
            inputs = list(arguments)
            if compiled is None:
                if test := failing_test(original, inputs, is_dynamic):
                    raise report(original, inputs, test, "fails in a worker")
                return original(*arguments)

            failure = verdict_of(functools.partial(difference, compiled=compiled), original, inputs)
            if failure is None:
                return compiled(*arguments)
            if test := failing_test(original, inputs, is_dynamic):
                raise report(original, inputs, test, f"fails: {failure}")
            raise ExecutionError(f"the backend fails, but not when it compiles anew: {failure}")

        return call

    return watching
