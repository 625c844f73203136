"""Passes written in Python, on the core's pass manager."""

import abc
import dataclasses
import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from fuseline import _core

Pass = Callable[[Any], Any]
Constraint = Callable[[Pass, Pass], bool]


class PassResult(NamedTuple):
    """What a pass gives: the graph, which may be a new one, and whether it changed."""

    graph: Any
    modified: bool


class PassBase(abc.ABC):
    """A pass as a class: `call` does the work, between `requires` and `ensures`."""

    def __call__(self, graph_module: Any) -> Any:
        self.requires(graph_module)
        result = self.call(graph_module)
        self.ensures(graph_module)
        return result

    @abc.abstractmethod
    def call(self, graph_module: Any, /) -> Any:
        """Runs the pass."""

    def requires(self, graph_module: Any, /) -> None:  # noqa: B027
        """May raise to refuse the graph before the pass."""

    def ensures(self, graph_module: Any, /) -> None:  # noqa: B027
        """May raise to refuse the same graph after the pass."""


def _to_standard_error(text: str) -> None:
    sys.stderr.write(text)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Hooks:
    """What a `PassManager` does after each pass on a `Graph`."""

    verify: bool = False
    """Fail unless the graph is well formed."""
    time: bool = False
    """Report how long the pass took."""
    print: bool = False
    """Report the graph."""
    diff: bool = False
    """Report the lines of the graph that changed."""
    compare: Sequence[Any] | None = None
    """Interpret the graph on copies of these arguments; fail if the pass changed the numbers."""
    reproducer: str | os.PathLike[str] | None = None
    """On a failure, save here the graph that the failing pass was given."""
    report: Callable[[str], object] = _to_standard_error
    """Takes the reports, in whole lines."""

    def __post_init__(self) -> None:
        if not isinstance(self.compare, tuple | list | None):
            raise TypeError("compare takes the graph's arguments as a tuple or a list")


def name_of(function: Pass) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


def wrap_pass(function: Pass, make_result: Callable[[Any, Any], Any]) -> Pass:
    """A pass named like `function`, whose result is `make_result(graph, function(graph))`."""

    @functools.wraps(function)
    def wrapped(graph: Any) -> Any:
        return make_result(graph, function(graph))

    wrapped.__name__ = name_of(function)
    return wrapped


def pass_result_wrapper(function: Pass) -> Pass:
    """Makes a pass of a function that returns nothing or a graph. It counts as a change."""

    def make_result(graph: Any, returned: Any) -> Any:
        if isinstance(returned, PassResult | bool):
            return returned
        return PassResult(graph if returned is None else returned, True)

    return wrap_pass(function, make_result)


def this_before_that_pass_constraint(this: Pass, that: Pass) -> Constraint:
    """The constraint that `this` runs before `that`."""
    return lambda early, late: (early, late) != (that, this)


def _may_precede(
    passes: Sequence[Pass], constraints: Sequence[Constraint]
) -> Callable[[int, int], bool]:
    def allowed(early: int, late: int) -> bool:
        first, second = passes[early], passes[late]
        return first == second or all(constraint(first, second) for constraint in constraints)

    return allowed


def sort_passes(passes: list[Pass], constraints: Sequence[Constraint]) -> list[Pass]:
    """The passes in an order that meets the constraints: first ready, first out."""
    if not constraints:
        return passes
    order, stuck = _core.order_passes(len(passes), _may_precede(passes, constraints))
    if stuck:
        # Callers of torch.fx compare this message whole.
        raise _core.InvalidProgram(
            "Circular dependency detected within the following passes: "
            f"{[passes[index] for index in stuck]}"
        )
    return [passes[index] for index in order]


class Schedule:
    """Passes, constraints and checks. A subclass says what a pass returns."""

    steps = 1

    def __init__(
        self, passes: list[Pass], constraints: list[Constraint], run_checks_after_each_pass: bool
    ) -> None:
        self.passes = passes
        self.constraints = constraints
        self.run_checks_after_each_pass = run_checks_after_each_pass
        self._checks: list[Callable[[Any], object]] = []
        self._validated = False

    def add_pass(self, _pass: Pass) -> None:
        """Appends a pass."""
        self.passes.append(_pass)
        self._validated = False

    def add_constraint(self, constraint: Constraint) -> None:
        """Adds a function of two passes that says whether the first may precede the second."""
        self.constraints.append(constraint)
        self._validated = False

    def validate_constraints(self) -> None:
        """Raises `InvalidProgram` unless `passes` meets the constraints as it stands."""
        pair = _core.find_misordered(len(self.passes), _may_precede(self.passes, self.constraints))
        if pair:
            early, late = (f"'{name_of(self.passes[index])}' (index {index})" for index in pair)
            raise _core.InvalidProgram(
                f"pass schedule constraint violated: {late} must run before {early}"
            )
        self._validated = True

    def solve_constraints(self) -> None:
        """Sorts `passes` to meet the constraints. Raises `InvalidProgram` on a cycle."""
        self.passes = sort_passes(self.passes, self.constraints)
        self._validated = True

    def add_checks(self, check: Callable[[Any], object]) -> None:
        """Adds a function of the graph that raises to refuse it."""
        signature = inspect.signature(check)
        if len(signature.parameters) != 1:
            raise TypeError(f"a check takes the graph alone, but this one takes {signature}")
        self._checks.append(check)

    def check(self, graph: Any, /) -> None:
        """Runs the checks."""
        for check in self._checks:
            check(graph)

    def _run(
        self, graph: Any, apply: Callable[[Pass, Any], tuple[Any, bool]], hooks: Hooks | None = None
    ) -> tuple[Any, bool]:
        if not self._validated:
            self.solve_constraints()
        passes = [(name_of(each), functools.partial(apply, each)) for each in self.passes]
        check_each = bool(self.run_checks_after_each_pass)
        return _core.run_passes(graph, passes, self.steps, self.check, check_each, hooks)


def apply_pass(function: Pass, graph: Any) -> tuple[Any, bool]:
    """The graph after the pass, and whether it changed."""
    result = function(graph)
    if isinstance(result, bool):
        return graph, result
    if not isinstance(result, PassResult):
        raise TypeError(
            f"a pass returns a bool or a PassResult, not {type(result).__name__}; "
            "see pass_result_wrapper"
        )
    return result.graph, bool(result.modified)


class PassManager(Schedule):
    """Runs passes in order, up to `steps` times or until none changes anything.

    A pass takes a graph, or anything else, and returns a `PassResult`; one that edits in place may
    return just whether it changed anything. A failure is a `PassError` that keeps its cause.
    """

    def __init__(
        self,
        passes: Iterable[Pass] = (),
        constraints: Iterable[Constraint] = (),
        steps: int = 1,
        *,
        run_checks_after_each_pass: bool = False,
        hooks: Hooks | None = None,
    ) -> None:
        super().__init__(list(passes), list(constraints), run_checks_after_each_pass)
        self.steps = steps
        self.hooks = hooks

    def __call__(self, graph: Any) -> PassResult:
        return PassResult(*self._run(graph, apply_pass, self.hooks))
