"""`compile`, `capture` and the program that a user calls."""

from __future__ import annotations

import copy
import json
import os
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

from fuseline import _core
from fuseline._core import (
    Dispatcher,
    Graph,
    InvalidProgram,
    Profile,
    Weight,
    count_complexity,
    load_model,
    source_of,
)
from fuseline._program import released
from fuseline._program.archive_calling import Calling
from fuseline._program.build import Bounds, Built, build_library
from fuseline._program.graph_runner import GraphRunner
from fuseline._program.options import Options, module_names, require_modules
from fuseline._program.report import Report
from fuseline._torchscript.calling import ScriptCalling, follow_default_dtype
from fuseline._torchscript.foreign import foreign_schemas

if TYPE_CHECKING:
    from fuseline._capture.runner import CodeRunner
    from fuseline._capture.source import Source

released.register_moved_modules()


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


def _as_graph(
    source: object, threads: int | None
) -> tuple[Graph, Calling | ScriptCalling | None] | None:
    """The graph of a file or of a script, and how that is called; else None."""
    if isinstance(source, str | os.PathLike):
        graph, text, defaults = load_model(source, foreign_schemas)
        described = json.loads(text) if text else None
        if not described or "parameters" not in described:
            return graph, Calling(described) if described else None
        names = described["parameters"]
        return graph, ScriptCalling(
            names, len(names), defaults, described["converts"], described["recipe"]
        )

    # A PyTorch without TorchScript may lack its classes, so they are known by their names.
    kinds = {kind.__name__ for kind in type(source).__mro__ if kind.__module__.startswith("torch")}
    if not kinds & {"ScriptModule", "ScriptFunction", "ScriptMethod"}:
        return None
    from fuseline._torchscript.importer import function_of, import_script

    return import_script(function_of(source), threads)


def _as_source(
    source: object, dynamic_shapes: object, threads: int | None, *, may_defer: bool = False
) -> Source:
    if "torch" not in sys.modules and not callable(source):
        raise InvalidProgram(f"cannot compile a value of type {type(source).__name__}")
    from fuseline._capture.source import Source

    return (
        source
        if isinstance(source, Source)
        else Source(source, dynamic_shapes, threads, may_defer=may_defer)
    )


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
        calling: Calling | ScriptCalling | None = None,
        example_inputs: object = None,
        precision: str | None = None,
        keep_float32: tuple[str, ...] = (),
    ) -> None:
        """Pickles give these arguments by their positions, so new ones go last."""
        self._options = Options(threads, strict, bool(exact), precision, keep_float32)
        self._options.check()
        require_modules(source, keep_float32)
        source, calling = _as_graph(source, threads) or (source, calling)
        is_script = isinstance(calling, ScriptCalling)

        self._runner: GraphRunner | CodeRunner
        if not isinstance(source, Graph):
            code = _as_source(source, dynamic_shapes, threads, may_defer=example_inputs is not None)
            from fuseline._capture.runner import CodeRunner

            super().__init__(takes_foreign=not strict, shares_threads=code.is_trusted)
            self._runner = CodeRunner(self, code, self._options)
        elif dynamic_shapes is not None:
            raise InvalidProgram(
                "a graph takes no dynamic_shapes; its inputs' types name its sizes"
                if not is_script
                else "a script takes no dynamic_shapes; its sizes turn dynamic as they vary"
            )
        else:
            super().__init__(takes_foreign=is_script and not strict, shares_threads=False)
            self._runner = GraphRunner(self, source, calling, self._options)
        if example_inputs is not None:
            self._runner.prepare(self, *_as_call(example_inputs), whole=False)

    def _missed(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The dispatcher calls this for each call that it cannot make by itself."""
        return self._runner.call(self, args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has the weights and the state of this moment, and compiles its own plans."""
        runner = self._runner
        if isinstance(runner, GraphRunner):
            graph, options = source_of(runner.compiled), self._options
            return Program, (graph, *options[:3], None, runner.calling, None, *options[3:])
        from fuseline._capture.pickling import pack

        with runner.exclusively():
            return _of_code, (pack(runner.source), (*self._options,), set(self.fallbacks))

    def __deepcopy__(self, memo: object) -> Program:
        runner = self._runner
        if isinstance(runner, GraphRunner):
            return Program(*copy.deepcopy(self.__reduce__()[1]))
        with runner.exclusively():
            return _with_fallbacks(runner.source.copy(), self._options, set(self.fallbacks))

    def __copy__(self) -> Program:
        return copy.deepcopy(self)

    def _last_parts(self) -> list[_core.Compiled]:
        if self._last is not None or isinstance(self._runner, GraphRunner):
            return [self._last] if self._last else []
        return self._runner.pieces

    @property
    def graph(self) -> Graph:
        """A copy of the optimised graph that ran last."""
        if not (parts := self._last_parts()):
            raise InvalidProgram("there is no graph until a call or an example has had an operator")
        runner = self._runner
        return parts[-1].graph if isinstance(runner, GraphRunner) else runner.last_graph(self)

    @property
    def fallbacks(self) -> list[str]:
        """The operators that run in PyTorch."""
        return sorted(self._runner.fallback.names) if self._runner.fallback else []

    @property
    def stats(self) -> Stats:
        """Compilation time leaves out the time that recording Python code takes."""
        runner, last = self._runner, [Stats(*part.stats) for part in self._last_parts()]
        whole = Stats(
            *(runner.compiled if isinstance(runner, GraphRunner) else runner.programs).stats
        )
        return whole._replace(
            kernels=sum(stats.kernels for stats in last),
            arena_bytes=sum(stats.arena_bytes for stats in last),
        )

    def _inspect(self, inspect: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        prepared: Any = self._runner.prepare(self, args, kwargs, whole=True)
        if not self.fallbacks:
            return inspect(*prepared)
        with sys.modules["torch"].random.fork_rng(devices=[]):  # A fallback may draw numbers.
            return inspect(*prepared)

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Times each kernel of this call. It changes neither the arguments nor any state."""
        return self._inspect(_core.profile, args, kwargs)  # type: ignore[no-any-return]

    def explain(self, /, *args: Any, **kwargs: Any) -> Report:
        """A web page with the profile of this call, its fused groups, and what each pass did."""
        return Report(self._inspect(_core.explain, args, kwargs))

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
        example = None if example_inputs is None else _as_call(example_inputs)
        model = self._runner.standalone(self, example)
        return build_library(model, folder, name, min, max, target, cpu, self._options)


def _of_code(
    packed: bytes | tuple[bytes, list[Weight]], options: tuple[Any, ...], fallbacks: set[str]
) -> Program:
    """Pickles name this function."""
    from fuseline._capture.pickling import unpack

    threads = options[0]
    if isinstance(packed, bytes):
        source = unpack(packed, threads)
    else:
        source = released.source_in(*packed, threads)
    return _with_fallbacks(source, options, fallbacks)


def _with_fallbacks(source: Source, options: tuple[Any, ...], fallbacks: set[str]) -> Program:
    """A program that does not warn of `fallbacks` again."""
    program = Program(source, **Options(*options)._asdict())
    assert program._runner.fallback is not None
    program._runner.fallback.names = fallbacks
    return program


def compile(
    source: object,
    example_inputs: object = None,
    *,
    dynamic_shapes: object = None,
    precision: str | None = None,
    keep_float32: Iterable[str] = (),
    threads: int | None = None,
    strict: bool = False,
    exact: bool = False,
) -> Program:
    """Compiles a module, function, `ExportedProgram`, `GraphModule`, script, `Graph` or file.

    With `example_inputs` (a tuple of arguments, or a dict of keyword arguments) it compiles now,
    and else at the first call. A module is copied now.

    `dynamic_shapes`, in the form that `torch.export` takes, declares the sizes that one compilation
    should serve. Other sizes, and ints, become so once they have varied.

    `precision` may be "bfloat16", "int8" or "int4". Matmuls and convolutions with weights then
    trade accuracy for speed, but for those within the modules that `keep_float32` names.

    `threads` is the most that a call uses. `strict` forbids running any operator in PyTorch.
    `exact` forbids rewrites that change rounding, such as folding a batch norm into weights.
    """
    kept = module_names(keep_float32)
    return Program(
        source, threads, strict, exact, dynamic_shapes, None, example_inputs, precision, kept
    )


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
    graph, calling = _as_graph(source, 1) or (None, None)
    if graph and isinstance(calling, ScriptCalling):
        if dynamic_shapes is not None:
            raise InvalidProgram("a script takes no dynamic_shapes; omit the examples instead")
        if example_inputs is not None:
            graph = calling.narrowed(graph, *_as_call(example_inputs))
        follow_default_dtype(graph)
        return graph
    if example_inputs is None:
        raise InvalidProgram(
            "Python code is captured for example_inputs; without arguments, pass ()"
        )
    program = Program(_as_source(source, dynamic_shapes, None), 1, False, False)
    return program._runner.standalone(program, _as_call(example_inputs)).graph
