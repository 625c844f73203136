"""The interface of `torch.fx.passes.infra`, on the core's pass manager."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from fuseline._core import PassError
from fuseline._pass_manager import Constraint, Pass, Schedule, wrap_pass


class PassResult(NamedTuple):
    """What a pass gives: the module, which may be a new one, and whether it changed."""

    graph_module: Any
    modified: bool


def pass_result_wrapper(fn: Pass | None) -> Any:
    """Makes a pass of a function that returns nothing or a module. It counts as a change."""

    def make_result(module: Any, returned: Any) -> Any:
        if returned is None:
            return PassResult(module, True)
        if isinstance(returned, torch.nn.Module):
            return PassResult(returned, True)
        return returned

    return None if fn is None else wrap_pass(fn, make_result)


def _apply(function: Pass, module: Any) -> tuple[Any, bool]:
    result = function(module)
    if not hasattr(result, "graph_module"):  # PyTorch's own PassResult will do.
        raise TypeError(
            f"a pass returns a PassResult, not {type(result).__name__}; see pass_result_wrapper"
        )
    if isinstance(result.graph_module, torch.fx.GraphModule):
        result.graph_module.recompile()
    return result.graph_module, bool(result.modified)


class PassManager(Schedule):
    """Runs passes on a module in order, up to `steps` times or until none changes anything.

    As in PyTorch, `suppress_check_failures` is only stored, for subclasses to read.
    """

    def __init__(
        self,
        passes: list[Pass] | None = None,
        constraints: list[Constraint] | None = None,
        steps: int | None = None,
        run_checks_after_each_pass: bool = False,
        suppress_check_failures: bool = False,
    ) -> None:
        super().__init__(passes or [], constraints or [], run_checks_after_each_pass)
        self.steps = steps or self.steps
        self.suppress_check_failures = suppress_check_failures

    def add_checks(self, check: Callable[[Any], object]) -> None:
        """Sets the check. As in PyTorch, it replaces an earlier one, or a subclass's."""
        super().add_checks(check)
        vars(self)["check"] = self._checks.pop()

    def __call__(self, module: Any) -> PassResult:
        try:
            return PassResult(*self._run(module, _apply))
        except PassError as error:
            # Callers of torch.fx match this message.
            error.args = (
                f"An error occurred when running the '{error.pass_name}' pass "
                f"after the following passes: {error.earlier}",
            )
            raise
