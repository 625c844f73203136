"""The minifier on FX graphs. The core searches, and PyTorch evaluates."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch import fx

from fuseline import _core
from fuseline import _torch_private as private
from fuseline._core import Case, InvalidProgram, foreign_inputs
from fuseline._minifier.failures import Fails, verdict_of
from fuseline._minifier.search import PathLike, start_workers, tested_script, warn_of_doubts
from fuseline._minifier.workers import Workers
from fuseline.fx._accuracy import copied
from fuseline.fx._evaluate import Host
from fuseline.fx._failures import built_in
from fuseline.fx._script import to_python
from fuseline.fx._skeleton import Skeleton

__all__ = ["get_outputs", "get_placeholders", "minifier"]

_RUNNING = "fuseline runs "


def get_placeholders(graph: fx.Graph) -> list[fx.Node]:
    """The nodes of the graph's inputs, in order."""
    return [node for node in graph.nodes if node.op == "placeholder"]


def get_outputs(graph: fx.Graph) -> list[Any]:
    """What the graph returns, without any nesting."""
    return list(private.pytree.tree_leaves(graph.output_node().args[0]))


class _Announcer(fx.Interpreter):
    def run_node(self, node: fx.Node) -> Any:
        print(f"\n{_RUNNING}{node.name}", flush=True)
        return super().run_node(node)


def _announce(fails: Fails, module: fx.GraphModule, inputs: list[Any]) -> None:
    """`fails` only comes along, since loading it may define the module's custom operators."""
    with contextlib.suppress(Exception):
        _Announcer(module).run(*inputs)


class _Reduction:
    """Answers the core's questions about its cases."""

    def __init__(
        self, module: fx.GraphModule, fails: Fails, workers: Workers | None, shrink: bool
    ) -> None:
        self.skeleton = Skeleton(module, with_sizes=shrink)
        self._fails, self._workers, self._shrink = fails, workers, shrink

    def export(self, case: Case, is_lazy: bool = True) -> tuple[fx.GraphModule, list[Any]]:
        return self.skeleton.export(case.graph, self._shrink, is_lazy), copied(foreign_inputs(case))

    def test(self, cases: list[Case]) -> list[str | None]:
        tasks = [functools.partial(verdict_of, self._fails, *self.export(case)) for case in cases]
        if self._workers is None:
            return [task() for task in tasks]
        return [outcome.verdict for outcome in self._workers.run(tasks)]

    def find_trap(self, case: Case) -> tuple[str | None, str]:
        if self._workers is None:
            return None, ""
        [outcome] = self._workers.run(
            [functools.partial(_announce, self._fails, *self.export(case))]
        )
        if not outcome.is_lost:
            return None, ""
        return outcome.output.rpartition(_RUNNING)[2].partition("\n")[0], outcome.verdict or ""


def _flat_inputs(module: fx.GraphModule, inputs: Sequence[Any]) -> list[Any]:
    placeholders = get_placeholders(module.graph)
    flat = list(inputs)
    if hasattr(private.code_generator(module.graph), "pytree_info"):
        flat = private.pytree.tree_leaves(flat)
    flat += [node.args[0] for node in placeholders[len(flat) :] if node.args]
    if len(flat) != len(placeholders):
        raise InvalidProgram(f"the graph takes {len(placeholders)} inputs, but got {len(flat)}")
    return flat


def _script_parts(fails: Fails) -> tuple[str, str, str]:
    if hasattr(fails, "script_parts"):
        parts: tuple[str, str, str] = fails.script_parts("torch.fx.symbolic_trace(forward)")
        return parts
    return "", _core.PRINT_RESULTS, ""


def minifier(
    fail_f: fx.GraphModule,
    inps: Sequence[Any],
    module_fails: Fails | str,
    dump_state: Callable[[fx.GraphModule, list[Any]], object] | None = None,
    *,
    save_dir: PathLike | None = None,
    offload_to_disk: bool = False,
    skip_offload: bool = False,
    skip_sanity: bool = False,
    max_granularity: int | None = None,
    shrink: bool = False,
    isolate: bool = False,
    jobs: int = 1,
    timeout: float | None = None,
) -> tuple[fx.GraphModule, list[Any]]:
    """The smallest module and inputs that fail in the same way as `fail_f` on `inps`.

    `module_fails`, `isolate`, `jobs` and `timeout` are as for `fuseline.minify`. `dump_state` is
    given each better case, and `save_dir` always holds the best as `repro.py`. Inputs keep their
    sizes and values unless you ask to `shrink` them. `skip_sanity` takes on trust that the module
    fails. The other arguments tune functorch's search, and have no effect on this one.
    """
    if not isinstance(fail_f, fx.GraphModule):
        raise InvalidProgram(f"the minifier takes a GraphModule, not {type(fail_f).__name__}")
    inputs = _flat_inputs(fail_f, inps)
    fails = built_in(module_fails) if isinstance(module_fails, str) else module_fails
    if not callable(fails):
        raise InvalidProgram(f"module_fails must be callable or a test's name, not {fails!r}")

    def improved(case: Case, failure: str) -> None:
        if save_dir is not None:
            definitions, main, _ = _script_parts(fails)
            Path(save_dir).mkdir(parents=True, exist_ok=True)
            source = to_python(*reduction.export(case))
            _core.write_script(save_dir, failure, source + definitions, main)
        if dump_state is not None:
            dump_state(*reduction.export(case))

    with contextlib.ExitStack() as stack:
        isolate = isolate or module_fails in ("crash", "hang")
        workers = start_workers(stack, fails, isolate, jobs, timeout)
        reduction = _Reduction(fail_f, fails, workers, shrink)
        host = Host(reduction.skeleton, reduction.find_trap)
        best, _, failure, is_flaky = _core.reduce_foreign(
            reduction.skeleton.graph,
            inputs,
            reduction.test,
            host,
            jobs,
            shrink,
            not skip_sanity,
            improved,
        )
        error = host.trace(best).error if save_dir is not None else ""

    warn_of_doubts(failure, is_flaky, not best.graph.nodes and not best.graph.inputs)
    if save_dir is not None:
        in_eager = ", in forward" if error.startswith("error") else error.partition(":")[0]
        tested_script(save_dir, _script_parts(fails)[2] or in_eager, timeout)
    return reduction.export(best, is_lazy=False)
