"""Decides how each call of an accelerated module is made.

A capture with a plan makes it. Failing that, the call is recorded on the caller's thread, and only
the compilation goes to the background. A call that cannot be captured is left to the submodules.
"""

import functools
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch

from fuseline import _torch_private as private
from fuseline._accelerate import background
from fuseline._accelerate.requests import Request, request_for
from fuseline._accelerate.shared import Shared
from fuseline._accelerate.trial import Refusal, Trials
from fuseline._capture.arguments import parts_of
from fuseline._capture.captures import Capture
from fuseline._core import Dispatcher, Error, ExecutionError, log

# A recording costs as much as many calls save. Each adds to a debt that compiled calls pay off.
# Beyond what is free, the number of calls between two recordings doubles with each unit of debt.
_FREE_DEBT, _DEBT_OF_A_REFUSAL, _CALLS_PER_UNIT = 8, 2, 16

_recording = threading.RLock()  # Recordings take turns, since modules may share their parts.


def _forget_lock() -> None:
    global _recording
    _recording = threading.RLock()  # The thread that held it was not forked.


os.register_at_fork(after_in_child=_forget_lock)


class Miss(NamedTuple):
    """Why the module's Python must make a call."""

    reason: str
    splits: bool = False  # Whether its submodules are to be tried one by one.
    refused: Hashable = None  # The kind of call that has been refused because of this one.


def _kind_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[object, ...]:
    """Calls of one kind are refused together."""
    return *kwargs, *(x if type(x) is bool else type(x) for x in (*args, *kwargs.values()))


class ModuleRunner(Dispatcher):
    def __init__(
        self, module: torch.nn.Module, path: str, forward: Callable[..., Any], shared: Shared
    ) -> None:
        super().__init__(takes_foreign=False, shares_threads=True)
        self._serve_code(parts_of, True)
        self._module, self._shared = module, shared
        self._waits = shared.options.precision is not None
        self._trials = Trials(module, path, forward, shared)
        self._refusals: dict[Hashable, Refusal] = {}
        self._kinds = weakref.WeakKeyDictionary[Capture, Hashable]()
        self._debt, self._hits, self._misses = 0.0, 0, 0

        # The count of updates to weights at the last recording, and whether that had just risen.
        self._updates, self._meets_updates = shared.updates, False
        shared.runners.add(self)

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any] | Miss:
        """The result in a tuple, or why there is none. A miss has had no effect."""
        request = request_for(self._module, args, kwargs)
        outcome = self._replayed(request) if isinstance(request, Request) else Miss(request, True)
        if outcome is not None and not isinstance(outcome, Miss):
            return outcome
        if reason := self._reason_to_stay(args, kwargs):
            self._shared.release_if_written()
            return Miss(reason)
        if outcome is None:
            assert isinstance(request, Request)
            outcome = self._recorded(request, _kind_of(args, kwargs))
        return outcome

    def _reason_to_stay(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        """Why all of a call stays in PyTorch, if it does."""
        first = next(self._module.parameters(), None)
        if first is not None and not first.is_cpu:
            return f"it is on the device {first.device}"
        if torch.is_grad_enabled():
            given = (x for x in private.pytree.tree_iter((args, kwargs)) if torch.is_tensor(x))
            if any(x.requires_grad for x in itertools.chain(self._module.parameters(), given)):
                return "it needs gradients"
        return None

    def _replayed(self, request: Request) -> tuple[Any] | Miss | None:
        """None if no capture stands for the call."""
        waiting: list[tuple[Capture, tuple[Any, ...]]] = []
        try:
            replayed = self._replay_if_prepared(request.args, request.kwargs, waiting)
        except ExecutionError as failure:
            return Miss(f"an operator failed: {failure}")
        except Error as failure:
            return Miss(str(failure), splits=True)
        if replayed is not None:
            self._hits += 1
            return (request.finish(replayed[0]),)
        if not waiting:
            return None
        capture, inputs = waiting[-1]
        if self._waits:
            self._compile(capture, inputs)
            return self._replayed(request) if capture in self._captures else None
        # A size of 1 often needs a plan of its own.
        ones = (size == 1 for x in inputs if torch.is_tensor(x) for size in x.shape)
        background.submit((capture, *ones), functools.partial(self._compile, capture, inputs))
        return Miss("its code was being compiled")

    def _compile(self, capture: Capture, inputs: tuple[Any, ...]) -> None:
        try:
            capture.compiled.prepare(inputs, False)
        except Exception as failure:
            self._drop_capture(capture)
            self._refuse(self._kinds[capture], Refusal(str(failure), capture.state.holds))

    def _recorded(self, request: Request, kind: Hashable) -> tuple[Any] | Miss:
        refusal = self._refusals.get(kind)
        if refusal is not None and (refusal.holds() or not self._is_due()):
            return Miss(refusal.reason, splits=True)
        if refusal is None and not self._is_due():
            if self._meets_updates:
                return Miss("its weights keep changing")
            return Miss("its calls keep differing", splits=True)

        lock = _recording
        if not lock.acquire(blocking=self._waits):
            return Miss("another thread was recording")
        try:
            if outcome := self._replayed(request):  # Another thread may have recorded it.
                return outcome
            self._record(request, kind)
        finally:
            lock.release()
        outcome = None if kind in self._refusals else self._replayed(request)
        if refusal := self._refusals.get(kind):
            return Miss(refusal.reason, splits=True, refused=kind)
        return outcome or Miss("its capture does not stand for its own call", splits=True)

    def _is_due(self) -> bool:
        """Whether another recording is worth its cost."""
        self._debt, self._hits = max(0, self._debt - self._hits / _CALLS_PER_UNIT), 0
        self._misses += 1
        if self._waits and self._debt > _FREE_DEBT:
            # A precision holds for new weights too, however often they come.
            self._shared.release_old_weights()
            self._debt *= self._updates == self._shared.updates
        return self._misses >= 2 ** (self._debt - _FREE_DEBT)

    def _record(self, request: Request, kind: Hashable) -> None:
        shared = self._shared
        shared.release_old_weights()
        self._meets_updates, self._updates = self._updates != shared.updates, shared.updates
        self._refusals.pop(kind, None)
        self._debt, self._misses = self._debt + 1, 0
        made = self._trials.capture(request)
        if isinstance(made, Refusal):
            self._refuse(kind, made)
        else:
            self._kinds[made] = kind
            self._add_capture(made, request.args, request.kwargs)

    def _refuse(self, kind: Hashable, refusal: Refusal) -> None:
        log(f"a {type(self._module).__name__} runs part by part, since {refusal.reason}")
        self._refusals[kind] = refusal
        self._debt += _DEBT_OF_A_REFUSAL

    def excuse(self, miss: Miss) -> None:
        """PyTorch has raised an error too, so the call was wrong, and others like it may not be."""
        if miss.refused is not None:
            self._refusals.pop(miss.refused, None)
            self._debt -= _DEBT_OF_A_REFUSAL

    def drop_outdated(self) -> None:
        for capture in self._captures:
            if not capture.state.holds():
                self._drop_capture(capture)
        self._refusals = {kind: each for kind, each in self._refusals.items() if each.holds()}
