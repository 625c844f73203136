"""Profiles a program of regions, by running it on copies of all that it could change."""

import copy
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch import fx

from fuseline import _core, passes
from fuseline._importer import module_path, source_mark
from fuseline._regions import Foreign, Region, Regions

# An operator in PyTorch may change its operands, so each of its samples takes a whole call.
_CALLS = 5

_Values = dict[fx.Node, Any]


def _call_on_copies(
    regions: Regions, arguments: object, run: Callable[[Region | Foreign, _Values], None]
) -> None:
    values = regions.start(regions.capture.inputs_of(pytree.tree_leaves(arguments)))
    # Tensors that are copied together still share their memory.
    held = {node: value.detach() for node, value in values.items() if torch.is_tensor(value)}
    values.update(zip(held, copy.deepcopy(list(held.values())), strict=True))
    with torch.random.fork_rng(devices=[]):
        regions.run(values, run)


def _foreign_kernel(node: fx.Node, seconds: float) -> _core.KernelProfile:
    target: Any = node.target
    is_aten = isinstance(target, torch._ops.OpOverload)
    kind = target._schema.name if is_aten else "python::" + target.__name__
    origin = _core.SourceOperator(kind, node.name, module_path(node), source_mark(node))
    return _core.KernelProfile(origin, seconds)


def profile_regions(
    regions: Regions,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    histories: list[_core.PassHistory] | None = None,
) -> _core.Profile:
    """Adds the history of each region to `histories`, if that is given."""
    samples: dict[Region | Foreign, list[float]] = defaultdict(list)
    kernels: list[_core.KernelProfile] = []

    def time_step(step: Region | Foreign, values: _Values) -> None:
        start = time.perf_counter()
        step(values)
        samples[step].append(time.perf_counter() - start)

    def record_step(step: Region | Foreign, values: _Values) -> None:
        if isinstance(step, Foreign) or step.is_refused:
            node = step.node if isinstance(step, Foreign) else step.calls[-1]
            kernels.append(_foreign_kernel(node, statistics.median(samples[step])))
        else:
            compiled, given = step.program._prepare(tuple(values[node] for node in step.inputs), {})
            seconds = _core.PROFILE_SECONDS / len(regions.programs)
            kernels.extend(_core.profile(compiled, given, seconds).kernels)
            if histories is not None:
                histories.append(_core.PassHistory(compiled, given))
        step(values)

    for run in [time_step] * _CALLS + [record_step]:
        _call_on_copies(regions, (args, kwargs), run)
    return _core.Profile(kernels)


def explain_regions(regions: Regions, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    histories: list[_core.PassHistory] = []
    profile = profile_regions(regions, args, kwargs, histories)
    graph = regions.capture.graph()
    passes.optimize(graph)
    return _core.explain_regions(graph, profile, histories)
