"""Records a call of an accelerated module without making it, and leaves no trace of that."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from fuseline import _torch_private as private
from fuseline._accelerate.requests import Request
from fuseline._accelerate.shared import Shared
from fuseline._capture.arguments import Call
from fuseline._capture.captures import Capture, Family, generalize
from fuseline._capture.changes import changes_in
from fuseline._capture.recorded_call import RecordedCall
from fuseline._capture.recording import Refused
from fuseline._capture.source import Source
from fuseline._capture.tensors import Resources
from fuseline._collector import without_collection

# The hooks of these packages are known to keep nothing beyond a call.
_HARMLESS_HOOKS = "torch.nn.utils.", "transformers.utils."


class Refusal(NamedTuple):
    reason: str
    holds: Callable[[], bool] = lambda: False  # Whether it is known that nothing has changed.


def _has_users_hook(module: torch.nn.Module) -> bool:
    homes = (str(getattr(hook, "__module__", "")) for hook in private.forward_hooks(module))
    return not all(home.startswith(_HARMLESS_HOOKS) for home in homes)


class Trials:
    def __init__(
        self, module: torch.nn.Module, path: str, forward: Callable[..., Any], shared: Shared
    ) -> None:
        self._module, self._path, self._forward, self._shared = module, path, forward, shared
        self._families: dict[object, Family] = {}

    def capture(self, request: Request) -> Capture | Refusal:
        # The module's own hooks run outside its `forward`.
        for name, inner in self._module.named_modules():
            if name and _has_users_hook(inner):
                return Refusal("a submodule has a hook", functools.partial(_has_users_hook, inner))

        self._shared.add_paths(self._module, self._path)
        source = Source(request.function(self._forward), None, self._shared.options.threads)
        source.own.paths, source.own.scope = self._shared.paths, self._path
        resources = Resources(source.own, self._shared.weights, self._shared.programs)
        call = source.call(request.args, request.kwargs)
        if not all(torch.is_tensor(call.leaves[place]) for place in call.tensors):
            return Refusal("it is passed an array", lambda: True)

        with without_collection():
            with self._trial(source, resources, call) as trial:
                outcome = self._outcome(trial, resources, request)
            if isinstance(outcome, Refusal) and (
                changes_in(trial.state) or trial.state.has_drawn()
            ):
                with self._trial(source, resources, call) as again:
                    _undo_what_repeats(trial, again)
        return outcome

    def _trial(self, source: Source, resources: Resources, call: Call) -> RecordedCall:
        trial = RecordedCall(source, resources, call, is_trial=True)
        trial.recording.is_cautious = True
        state = trial.state
        state.follow(torch.is_grad_enabled)
        for inner in self._module.modules():  # Each fact costs time in each call.
            idle = map(vars(inner).get, private.IDLE_IN_INFERENCE)
            state.seen.update((id(each), each) for each in idle)
        state.add_attribute_names(
            {"forward", "requires_grad"} if torch.is_grad_enabled() else {"forward"}
        )
        state.add(self._module)
        return trial

    def _outcome(
        self, trial: RecordedCall, resources: Resources, request: Request
    ) -> Capture | Refusal:
        recording, state = trial.recording, trial.state
        try:
            trial.run({})
            if torch.is_grad_enabled() and any(x.requires_grad for x in state.tensors):
                raise Refused("it can reach a tensor that needs gradients")
            if (graph := trial.graph()) is None:
                raise Refused(recording.obstacle)
            family = self._families.setdefault(trial.call.family(), Family())
            expected = request.expected_sizes(trial.call)
            return generalize(trial, graph, family, resources, None, warns=False, expected=expected)
        except Refused as refused:
            # Code may log a message only once, by means that no snapshot sees.
            return Refusal(str(refused)) if recording.output else Refusal(str(refused), state.holds)
        except Exception as failure:
            return Refusal(f"recording it raised {type(failure).__name__}: {failure}", state.holds)
        finally:
            trial.undo()
            recording.is_cautious = False


def _undo_what_repeats(first: RecordedCall, again: RecordedCall) -> None:
    """`first` has left changes alone because another thread may have made them. Those that happen
    again in a second trial are the code's own."""
    left, before = changes_in(first.state), again.state
    with contextlib.suppress(Refused, Exception):
        again.run({})
    repeated = {(id(change.fact.subject), id(change.key)) for change in changes_in(before)}
    has_drawn = before.has_drawn()
    again.undo()
    for change in left:
        if (id(change.fact.subject), id(change.key)) in repeated:
            change.undo()
    if has_drawn:
        first.state.restore_generators()
