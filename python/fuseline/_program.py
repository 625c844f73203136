"""`compile` and `capture`, and the part of a call that runs only when its signature is new."""

from __future__ import annotations

import os
import sys
import threading
import warnings
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from fuseline import _profile, passes
from fuseline._core import Compiled, Dispatcher, Graph, InvalidProgram, Profile, load
from fuseline._profile import Report

if TYPE_CHECKING:
    from fuseline._capture import Source
    from fuseline._regions import Regions

# `torch.export` changes state of the whole process while it runs.
_exporting = threading.RLock()


class Stats(NamedTuple):
    """What compiling has taken, and what the last call needed."""

    kernels: int
    compilations: int
    compile_seconds: float
    arena_bytes: int


def _as_source(source: object) -> Source:
    if "torch" not in sys.modules and not callable(source):
        raise InvalidProgram(f"cannot compile a value of type {type(source).__name__}")
    from fuseline._capture import Source

    return Source(source)


def _as_call(example_inputs: object) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(example_inputs, dict):
        return (), dict(example_inputs)
    if isinstance(example_inputs, tuple | list):
        return tuple(example_inputs), {}
    return (example_inputs,), {}


class Program(Dispatcher):
    """A compiled program, made by `fuseline.compile`. Call it as you would its source."""

    def __init__(self, source: object, threads: int | None, strict: bool, exact: bool) -> None:
        if threads is not None and not (isinstance(threads, int) and 0 < threads < 2**31):
            raise InvalidProgram(f"threads must be a positive int or None, not {threads!r}")
        if isinstance(source, str | os.PathLike):
            source = load(source)
        self._threads, self._strict, self._exact = threads, strict, exact
        self._fallbacks: set[str] = set()
        self._last_regions: Regions | None = None
        self._compiled: list[Compiled] = []
        if isinstance(source, Graph):
            self._compiled.append(Compiled(source, threads, exact=exact))
            self._names = [value.name for value in source.inputs]
        else:
            self._source = _as_source(source)
        super().__init__(self._compiled[0] if self._compiled else None)

    @property
    def graph(self) -> Graph:
        """A copy of the optimised graph that ran last."""
        if self._last is not None:
            return self._last.graph
        if self._last_regions is None:
            raise InvalidProgram("there is no graph before the first call or example inputs")
        graph = self._last_regions.capture.graph()
        passes.optimize(graph)
        return graph

    @property
    def fallbacks(self) -> list[str]:
        """The operators that run in PyTorch."""
        return sorted(self._fallbacks)

    @property
    def stats(self) -> Stats:
        """Compilation time leaves out the time that PyTorch takes to capture."""
        each = [Stats(*compiled.stats) for compiled in self._compiled]
        last = [Stats(*self._last.stats)] if self._last else []
        if not last and self._last_regions:
            last = [program.stats for program in self._last_regions.programs]
        return Stats(
            kernels=sum(stats.kernels for stats in last),
            compilations=sum(stats.compilations for stats in each),
            compile_seconds=sum((stats.compile_seconds for stats in each), 0.0),
            arena_bytes=sum(stats.arena_bytes for stats in last),
        )

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Times each kernel of this call. It changes neither the arguments nor any state."""
        return _profile.profile(self._prepare(args, kwargs), args, kwargs)

    def explain(self, /, *args: Any, **kwargs: Any) -> Report:
        """A web page with the profile of this call, its fused groups, and what each pass did."""
        return _profile.explain(self._prepare(args, kwargs), args, kwargs)

    # The dispatcher calls the rest.

    def _order(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        rest = self._names[len(args) :]
        if set(kwargs) != set(rest):
            raise InvalidProgram(f"expected the keyword arguments {rest}, but got {list(kwargs)}")
        return (*args, *(kwargs[name] for name in rest))

    def _take_apart(self, argument: object) -> tuple[object, list[Any]]:
        return self._source.take_apart(argument)

    def _exclusively(self, action: Callable[[], None]) -> None:
        with _exporting:
            action()

    def _capture(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Compiled | None, Callable[..., Any] | None]:
        capture = self._source.capture(args, kwargs, keep_identity=True)
        if self._strict or all(node.meta["native"] for node in capture.calls):
            self._compiled.append(
                Compiled(capture.graph(), self._threads, shares_state=True, exact=self._exact)
            )
            return self._compiled[-1], None if capture.result.is_plain() else capture.result

        from fuseline._regions import Regions

        regions = Regions(capture, lambda graph: Program(graph, self._threads, True, self._exact))
        self._compiled += [program._compiled[0] for program in regions.programs]
        if new := [name for name in regions.fallbacks if name not in self._fallbacks]:
            warnings.warn(f"Fuseline runs these in PyTorch: {', '.join(new)}", stacklevel=3)
        self._fallbacks.update(new)
        # The dispatcher holds `call`, and hides that from the garbage collector.
        owner: Any = weakref.proxy(self)

        def call(args: tuple[Any, ...], kwargs: dict[str, Any], runs: bool) -> Any:
            owner._last, owner._last_regions = None, regions
            return capture.call(regions, args, kwargs) if runs else regions

        return None, call

    def _warn_of_gradients(self) -> None:
        if sys.modules["torch"].is_grad_enabled():
            message = "an input requires a gradient, but a Fuseline program does not record one"
            warnings.warn(message, stacklevel=2)


def compile(
    source: object,
    example_inputs: object = None,
    *,
    threads: int | None = None,
    strict: bool = False,
    exact: bool = False,
) -> Program:
    """Compiles a module, function, `ExportedProgram`, `GraphModule`, `Graph` or `.ir` file.

    With `example_inputs` (a tuple of arguments, or a dict of keyword arguments) it compiles now,
    and else at the first call. A module's weights are copied now.

    `threads` is the most that a call uses. `strict` forbids running any operator in PyTorch.
    `exact` forbids rewrites that change rounding, such as folding a batch norm into weights.
    """
    program = Program(source, threads, strict, exact)
    if example_inputs is not None:
        program._prepare(*_as_call(example_inputs))
    return program


def capture(source: object, example_inputs: object) -> Graph:
    """The graph of a module or function for these arguments, with a copy of its weights.

    Its inputs are the tensors among the arguments, and its outputs those among the results, in
    order. The other arguments are baked in.
    """
    with _exporting:
        return _as_source(source).capture(*_as_call(example_inputs), keep_identity=False).graph()
