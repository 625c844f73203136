"""Checks many cases, and minifies those that show a fault, in processes that may crash."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import fuseline
from fuzz.check import Coverage, Fault, check
from fuzz.generator import Case, generate
from fuzz.isolation import Crash, Send, isolated

_PYTORCH_STAGES = ("generator", "eager")


def seconds_used() -> float:
    """The processor time of the children that have ended."""
    return os.times().children_user + os.times().children_system


def sweep(seeds: range, seconds: float) -> Iterator[tuple[int, Fault | None, Coverage]]:
    """Checks each of `seeds`, until the checks have taken `seconds` of processor time."""

    def work(send: Send) -> None:
        for seed in seeds:
            if time.process_time() >= left:
                return
            _attempt(partial(generate, seed), send)

    while seeds and (left := seconds - seconds_used()) > 0:
        for fault, coverage in _outcomes(work):
            yield seeds[0], fault, coverage
            seeds = seeds[1:]


def minified(seed: int, folder: Path) -> str:
    """Saves a small case with the fault that `seed` shows, and describes it."""
    description = "the minifier did not finish"
    for message in isolated(partial(_minify, seed, folder)):
        if isinstance(message, str):
            description = message
    return description


def _minify(seed: int, folder: Path, send: Send) -> None:
    case = generate(seed)
    names = [value.name for value in case.graph.inputs]
    # The fault may need the plan that an earlier call has left, but most need one call alone.
    choices = [[call] for call in case.calls]
    choices += [case.calls[:count] for count in range(2, len(case.calls) + 1)]

    def kind_of(graph: fuseline.Graph, calls: list[list[Any]]) -> str | bool:
        send(None)  # A sign of life.
        [(fault, _)] = _outcomes(partial(_attempt, lambda: Case(graph, calls, seed)))
        return fault.kind if fault else False

    failing = next((calls for calls in choices if kind_of(case.graph, calls)), None)
    if failing is None:
        return send(f"the fault does not repeat in\n{case.graph}")
    earlier = [dict(zip(names, call, strict=True)) for call in failing[:-1]]

    def fails(graph: fuseline.Graph, inputs: Sequence[Any]) -> str | bool:
        named = list(zip((value.name for value in graph.inputs), inputs, strict=True))
        calls = [[call.get(name, given) for name, given in named] for call in earlier]
        return kind_of(graph, [*calls, list(inputs)])

    try:
        result = fuseline.minify(case.graph, failing[-1], fails, output=folder)
    except fuseline.Error as error:
        return send(f"{error}\n{case.graph}")
    after = f", after {len(earlier)} other calls" if earlier else ""
    send(f"minified in {folder}{after}:\n{result.graph}{result.inputs}")


def _attempt(make: Callable[[], Case], send: Send) -> None:
    """Sends each stage's name, any fault, and at last the coverage."""
    coverage = Coverage()
    send("generator")
    try:
        check(make(), coverage, send)
    except Fault as fault:
        send(fault)
    except RuntimeError as error:
        if "DefaultCPUAllocator" not in str(error):
            raise
        coverage.counts["programs whose guessed sizes exhaust PyTorch's memory"] += 1
    send(coverage)


def _outcomes(work: Callable[[Send], None]) -> Iterator[tuple[Fault | None, Coverage]]:
    """What came of each attempt that `work` makes in a child process. A crash is the last."""
    stage, fault = "", None
    for message in isolated(work):
        match message:
            case str():
                stage = message
            case Fault():
                fault = message
            case Coverage():
                yield fault, message
                fault = None
            case Crash() if stage in _PYTORCH_STAGES:
                coverage = Coverage()
                coverage.counts["programs that PyTorch does not survive"] += 1
                yield None, coverage
            case Crash(cause):
                yield Fault(f"{stage}: {cause}", "the process ended"), Coverage()
