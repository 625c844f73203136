"""Says in the log why the captures so far do not stand for a call."""

from fuseline._capture.arguments import Call
from fuseline._capture.captures import Capture, Family
from fuseline._core import log, objection, source_of

_MOST_EXPLAINED = 4


def log_miss(captures: list[Capture], call: Call, family: Family) -> None:
    reasons = (_reason(capture, call, family) for capture in captures[-_MOST_EXPLAINED:])
    log("\n  a capture misses: ".join(["capturing a call", *reasons]))


def _reason(capture: Capture, call: Call, family: Family) -> str:
    if not capture.state.holds():
        return "a global, a closure or a class that its code reads has changed"
    is_comparable = capture.is_symbolic and capture.family is family
    if is_comparable and (
        why := objection(source_of(capture.compiled), capture.inputs(call.leaves))
    ):
        return why
    now, before = call.facts(), capture.facts
    differences = (
        f"{name} is {now.get(name, 'absent')}, not {before.get(name, 'absent')}"
        for name in {**now, **before}
        if now.get(name) != before.get(name)
    )
    return "; ".join(differences) or "the arguments or their data differ"
