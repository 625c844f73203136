"""Calls a graph, a file or a script whose arguments the dispatcher cannot pass on as they are."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

from fuseline._core import Compiled, Graph, InvalidProgram, Unsupported, source_of
from fuseline._program.archive_calling import Calling
from fuseline._program.build import Standalone, filled, outline
from fuseline._torchscript.calling import ScriptCalling, follow_default_dtype

if TYPE_CHECKING:
    from fuseline._program import Program
    from fuseline._program.fallback import Fallback
    from fuseline._program.options import Options

# No call has this many arguments, so all calls come here.
_NEVER = 2**62


class GraphRunner:
    def __init__(
        self,
        program: Program,
        graph: Graph,
        calling: Calling | ScriptCalling | None,
        options: Options,
    ) -> None:
        """`calling` says how a script or an archive takes its arguments."""
        self.calling, self._options = calling, options
        self._names = [value.name for value in graph.inputs]
        self._is_script = isinstance(calling, ScriptCalling)
        self._is_plain = calling is None or calling.is_plain(self._names)
        self._example: tuple[Any, ...] = ()  # For `build`.
        self.fallback: Fallback | None = None
        self._compile(program, graph)

    def _compile(self, program: Program, graph: Graph) -> None:
        # The graph is the program's own, and gets PyTorch's present default dtype.
        self._default_dtype = follow_default_dtype(graph) if self._is_script else None
        if self._default_dtype and not self._options.strict:
            from fuseline._program.fallback import Fallback

            self.fallback = self.fallback or Fallback()
        self.compiled = Compiled(graph, self._options, self._is_script, self.fallback)
        self._serve(program)

    def _serve(self, program: Program) -> None:
        arity = len(self._names) if self._is_plain else _NEVER

        # Without PyTorch, each call of a script looks whether that has been imported since.
        follows_modes = self._default_dtype is not None
        if self._is_script and (
            not follows_modes or sys.modules["torch"].is_autocast_enabled("cpu")
        ):
            arity = _NEVER
        program._serve_graph(self.compiled, arity, follows_modes)

    def _inputs(self, program: Program, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._is_script and (torch := sys.modules.get("torch")):
            if torch.is_autocast_enabled("cpu"):
                raise Unsupported("a script cannot autocast; convert the module and its inputs")
            if self._default_dtype != torch.get_default_dtype():
                self._compile(program, source_of(self.compiled))
            self._serve(program)
        if self.calling:
            return self.calling.flatten(args, kwargs)
        rest = self._names[len(args) :]
        if kwargs and set(kwargs) != set(rest):
            raise InvalidProgram(f"expected the keyword arguments {rest}, but got {list(kwargs)}")
        return (*args, *(kwargs[name] for name in rest if kwargs))

    def call(self, program: Program, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        recordings = sys.modules.get("fuseline._capture.recording")
        outer = recordings and recordings.present_recording()
        if not outer:
            return self._run(program, args, kwargs)
        outer.hand_over("calls another program")
        with outer.aside():
            return self._run(program, args, kwargs)

    def _run(self, program: Program, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        outputs = program._run_graph(self._inputs(program, args, kwargs), not self._is_plain)
        return outputs if self._is_plain or self.calling is None else self.calling(outputs)

    def prepare(
        self, program: Program, args: tuple[Any, ...], kwargs: dict[str, Any], *, whole: bool
    ) -> tuple[Compiled, tuple[Any, ...]]:
        inputs = self._inputs(program, args, kwargs)
        self.compiled.prepare(inputs, self.fallback is not None)
        if not whole:
            self._example = outline(inputs)
        return self.compiled, inputs

    def standalone(self, program: Program, example: Any) -> Standalone:
        inputs = (
            self.prepare(program, *example, whole=True)[1] if example else filled(self._example)
        )
        examples = dict(zip(self._names, inputs, strict=False))
        calling = self.calling.describe_result() if self.calling else {}
        return Standalone(source_of(self.compiled), examples, calling)
