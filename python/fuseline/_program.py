"""`compile` and `capture`, and the part of a call that runs only when its signature is new."""

from __future__ import annotations

import copy
import os
import sys
import threading
import warnings
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from fuseline import _build, _profile, passes
from fuseline._build import Bounds, Built
from fuseline._calling import Calling
from fuseline._core import (
    Compiled,
    Dispatcher,
    Graph,
    InvalidProgram,
    Profile,
    Unsupported,
    Weight,
    count_complexity,
    load_model,
    source_of,
)
from fuseline._profile import Report
from fuseline._script_file import is_script_file, load_script

if TYPE_CHECKING:
    from fuseline._capture import Source
    from fuseline._entries import Entry
    from fuseline._regions import Regions
    from fuseline._script_call import ScriptCalling

    _Calling = Calling | ScriptCalling

# `torch.export` changes state of the whole process while it runs.
_exporting = threading.RLock()
os.register_at_fork(
    before=_exporting.acquire, after_in_parent=_exporting.release, after_in_child=_exporting.release
)

# The arguments `threads`, `strict` and `exact`.
_Options = tuple[int | None, bool, bool]


class Stats(NamedTuple):
    """What compiling has taken, and what the last call needed."""

    kernels: int
    compilations: int
    compile_seconds: float
    arena_bytes: int


class Complexity(NamedTuple):
    """What a graph has besides tensor work."""

    ifs_loops: int
    non_tensor_ops: int


def complexity(graph: Graph) -> Complexity:
    """Counts branches and loops, and operators with no tensor in their results, in all blocks.

    Constants and reads of attributes are not counted.
    """
    return Complexity(*count_complexity(graph))


def _is_script(calling: object) -> bool:
    return calling is not None and not isinstance(calling, Calling)


def _as_script(source: object) -> Any:
    """The function or method of TorchScript that `source` is or holds; else None."""
    if isinstance(source, str | os.PathLike):
        if not is_script_file(source):
            return None
        source = load_script(source)
    # A PyTorch without TorchScript may lack its classes, so they are known by their names.
    kinds = {kind.__name__ for kind in type(source).__mro__ if kind.__module__.startswith("torch")}
    if not kinds & {"ScriptModule", "ScriptFunction", "ScriptMethod"}:
        return None
    from fuseline._script import function_of

    return function_of(source)


def _as_source(source: object, dynamic_shapes: object, threads: int | None = 1) -> Source:
    if "torch" not in sys.modules and not callable(source):
        raise InvalidProgram(f"cannot compile a value of type {type(source).__name__}")
    from fuseline._capture import Source

    return source if isinstance(source, Source) else Source(source, dynamic_shapes, threads)


def _as_call(example_inputs: object) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(example_inputs, dict):
        return (), dict(example_inputs)
    if isinstance(example_inputs, tuple | list):
        return tuple(example_inputs), {}
    return (example_inputs,), {}


class Program(Dispatcher):
    """A compiled program, made by `fuseline.compile`. Call it as you would its source."""

    def __init__(
        self,
        source: object,
        threads: int | None,
        strict: bool,
        exact: bool,
        dynamic_shapes: object = None,
        calling: _Calling | None = None,
    ) -> None:
        if threads is not None and not (isinstance(threads, int) and 0 < threads < 2**31):
            raise InvalidProgram(f"threads must be a positive int or None, not {threads!r}")
        if script := _as_script(source):
            from fuseline._script import import_script
            from fuseline._script_call import ScriptCalling

            source, calling = import_script(script, threads), ScriptCalling(script)
        elif isinstance(source, str | os.PathLike):
            source, description = load_model(source)
            calling = Calling(description) if description else None
        self._threads, self._strict, self._exact = threads, strict, exact
        self._fallbacks: set[str] = set()
        self._last_regions: Regions | None = None
        self._retired = Stats(0, 0, 0.0, 0)  # Of the captures that are no longer kept.
        self._only: Compiled | None = None
        self._example: Any = ()  # For `build`: the first call, or for a graph its inputs.
        if not isinstance(source, Graph):
            self._source = _as_source(source, dynamic_shapes, threads)
        elif dynamic_shapes is not None:
            raise InvalidProgram(
                "a graph takes no dynamic_shapes; its inputs' types name its sizes"
                if not script
                else "a script takes no dynamic_shapes; its sizes open up as they vary"
            )
        else:
            self._only = (
                self._compile_script(source)
                if _is_script(calling)
                else Compiled(source, threads, exact=exact)
            )
            self._names = [value.name for value in source.inputs]
        super().__init__(self._only)
        self._description = calling
        if self._only:
            self._arity, self._follows_modes = len(self._names), _is_script(calling)
            self._takes_foreign = _is_script(calling) and not strict
        if calling and not calling.is_plain(self._names):
            self._calling = calling

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has the weights and the state of this moment, and compiles its own plans."""
        options = self._threads, self._strict, self._exact
        if self._only:
            return Program, (source_of(self._only), *options, None, self._description)
        from fuseline._travel import pack

        with _exporting:
            packed = pack(self._source, self._entries, self._threads, self._exact)
        return _of_code, (packed, options, self._fallbacks.copy())

    def __copy__(self) -> Program:
        return copy.deepcopy(self)

    def _compile_script(self, graph: Graph) -> Compiled:
        """The graph is the program's own, and gets PyTorch's present default dtype."""
        from fuseline._script_call import Fallback, follow_default_dtype

        self._default_dtype = follow_default_dtype(graph)
        fallback = None if self._strict else Fallback(self._fallbacks)
        return Compiled(graph, self._threads, True, self._exact, fallback)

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
        parts = [part for entry in self._entries for part in entry.parts]
        each = [self._retired, *(Stats(*part.stats) for part in [self._only, *parts] if part)]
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

    def build(
        self,
        folder: str | os.PathLike[str],
        name: str = "model",
        *,
        example_inputs: object = None,
        min: Bounds = None,
        max: Bounds = None,
        target: str | None = None,
        cpu: str | None = None,
    ) -> Built:
        """Writes a C library with the weights inside, its header and an example to `folder`.

        It serves calls like `example_inputs`, by default those that the program was first compiled
        for, at all the sizes that are declared to vary. `min` and `max` bound those, by name. Its
        state starts as the program's is now.
        """
        example = self._example if example_inputs is None else _as_call(example_inputs)
        if self._only is not None:
            given = _build.filled(example) if example_inputs is None else self._prepare(*example)[1]
            graph, examples = source_of(self._only), dict(zip(self._names, given, strict=False))
        elif not example:
            raise InvalidProgram("building needs example_inputs, or an earlier call")
        else:
            with _exporting:
                graph, examples = _build.captured(self._source, example)
        return _build.build(
            graph, examples, folder, name, min, max, target, cpu, self._threads, self._exact
        )

    # The dispatcher calls the rest.

    def _follow_modes(self) -> None:
        torch = sys.modules["torch"]
        if torch.is_autocast_enabled("cpu"):
            raise Unsupported("autocast is not supported; convert the module and its inputs")
        if self._only and self._default_dtype != torch.get_default_dtype():
            self._only = self._compile_script(source_of(self._only))
            self._replace_only(self._only)

    def _order(self, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> tuple[Any, ...]:
        if self._description:
            return self._description.flatten(args, kwargs)
        if not kwargs:
            return args
        rest = self._names[len(args) :]
        if set(kwargs) != set(rest):
            raise InvalidProgram(f"expected the keyword arguments {rest}, but got {list(kwargs)}")
        return (*args, *(kwargs[name] for name in rest))

    def _take_apart(self, argument: object) -> tuple[object, list[Any]]:
        return self._source.take_apart(argument)

    def _check_subclass(self, tensor: Any) -> None:
        self._source.check_subclass(tensor)

    def _exclusively(self, action: Callable[[], None]) -> None:
        with _exporting:
            action()

    def _capture(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], relatives: list[Entry]
    ) -> Entry:
        """`relatives` are the captures of calls that differed only in sizes, strides and ints."""
        from fuseline._entries import make_entry

        call = self._source.call(args, kwargs)
        self._example = self._example or call.with_values(
            {place: _build.outline(call.leaves[place]) for place in call.tensors}
        )
        entry, capture = make_entry(self._source, call, relatives, self._entries, self._strict)
        if self._strict or capture.is_native:
            entry.compiled = Compiled(
                capture.graph(), self._threads, shares_state=True, exact=self._exact
            )
            entry.parts = [entry.compiled]
            entry.rebuild = None if capture.result.is_plain() else capture.result
            return entry

        from fuseline._regions import Regions

        options = self._threads, True, self._exact
        regions = Regions(capture, lambda graph: Program(graph, *options), self._fallbacks)
        entry.parts = [program._only for program in regions.programs]
        if new := sorted(capture.fallbacks - self._fallbacks):
            warnings.warn(f"Fuseline runs these in PyTorch: {', '.join(new)}", stacklevel=3)
        self._fallbacks.update(new)
        # The dispatcher holds `run`, and hides that from the garbage collector.
        owner: Any = weakref.proxy(self)

        def run(args: tuple[Any, ...], kwargs: dict[str, Any], runs: bool) -> Any:
            owner._last, owner._last_regions = None, regions
            return capture.call(regions, args, kwargs) if runs else regions

        entry.rebuild = run
        return entry

    def _retire(self, entry: Entry) -> None:
        each = [self._retired, *(Stats(*part.stats) for part in entry.parts)]
        self._retired = Stats(*map(sum, zip(*each, strict=True)))


def _of_code(packed: tuple[bytes, list[Weight]], options: _Options, fallbacks: set[str]) -> Program:
    import torch

    from fuseline._travel import unpack

    source, entries = unpack(*packed)
    program = Program(source, *options)
    program._fallbacks = fallbacks
    for entry in entries:
        if entry.default_dtype == torch.get_default_dtype():
            program._adopt(entry, *entry.example())
    return program


def compile(
    source: object,
    example_inputs: object = None,
    *,
    dynamic_shapes: object = None,
    threads: int | None = None,
    strict: bool = False,
    exact: bool = False,
) -> Program:
    """Compiles a module, function, `ExportedProgram`, `GraphModule`, script, `Graph` or file.

    With `example_inputs` (a tuple of arguments, or a dict of keyword arguments) it compiles now,
    and else at the first call. A module's weights are copied now.

    `dynamic_shapes`, in the form that `torch.export` takes, declares the sizes that one compilation
    should serve. Other sizes, and ints, become so once they have varied.

    `threads` is the most that a call uses. `strict` forbids running any operator in PyTorch.
    `exact` forbids rewrites that change rounding, such as folding a batch norm into weights.
    """
    program = Program(source, threads, strict, exact, dynamic_shapes)
    if example_inputs is not None:
        prepared = program._prepare(*_as_call(example_inputs))
        if program._only is not None:
            program._example = _build.outline(prepared[1])
    return program


def capture(
    source: object, example_inputs: object = None, *, dynamic_shapes: object = None
) -> Graph:
    """The graph of a module or function for these arguments, with a copy of its weights.

    Its inputs are the tensors among the arguments, and its outputs those among the results, in
    order. The other arguments are baked in. The sizes that `dynamic_shapes` declares become names
    in the inputs' types, and the ints that it declares become inputs.

    A script keeps its own form: its inputs are the arguments that are given, or without
    `example_inputs`, all its parameters.
    """
    if script := _as_script(source):
        from fuseline._script import import_script
        from fuseline._script_call import ScriptCalling, follow_default_dtype

        if dynamic_shapes is not None:
            raise InvalidProgram("a script takes no dynamic_shapes; without examples all are open")
        given = (
            None
            if example_inputs is None
            else ScriptCalling(script).given(*_as_call(example_inputs))
        )
        follow_default_dtype(graph := import_script(script, 1, given))
        return graph
    if example_inputs is None:
        raise InvalidProgram(
            "Python code is captured for example_inputs; without arguments, pass ()"
        )
    with _exporting:
        captured = _as_source(source, dynamic_shapes)
        from fuseline._entries import final_capture

        return final_capture(captured, captured.call(*_as_call(example_inputs))).graph()
