"""Runs an operator in eager, unless one of the named exclusions says that eager is no reference."""

from typing import Any

from fuzz.calls import Call
from fuzz.exclusions import Stage, exclusions_for
from fuzz.operators import REFUSALS, Operator


class Unspecified(Exception):
    """Eager's result for this call is not one that Fuseline must give, for `reason`."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


def run_if_specified(operator: Operator, arguments: list[Any]) -> list[Any]:
    """Calls `operator`, and raises `Unspecified` unless Fuseline must do the same."""
    call = Call(operator, arguments)
    _exclude(call, Stage.BEFORE)
    try:
        call.run()
    except REFUSALS as error:
        call.error = error
        _exclude(call, Stage.REFUSED)
        raise
    _exclude(call, Stage.ACCEPTED)
    return call.results


def _exclude(call: Call, stage: Stage) -> None:
    for exclusion in exclusions_for(call.operator.stem, stage):
        if exclusion.applies(call):
            raise Unspecified(exclusion.reason)
