"""Holds the interpreter and compiled code to what eager PyTorch does with a case."""

import contextlib
import os
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

import fuseline
from fuzz import eager
from fuzz.generator import Case
from fuzz.memory import copied, fenced, map_tensors, storage_of, tensors_in, whole_storage
from fuzz.operators import Operator
from fuzz.rounding import Disturbance, Spread
from fuzz.unspecified import Unspecified

_MOST_DISTURBANCES = 64
_UNDECIDED = "calls whose sizes or errors depend on rounding"


class Fault(Exception):
    """Fuseline is wrong. The `kind` stays the same while the case is made smaller."""

    def __init__(self, kind: str, detail: str) -> None:
        super().__init__(kind, detail)
        self.kind, self.detail = kind, detail


@dataclass
class Coverage:
    """What has been compared, and why the rest has not."""

    schemas: set[str] = field(default_factory=set)
    counts: Counter[str] = field(default_factory=Counter)
    """The calls of compiled code, by how they went."""
    unsupported: Counter[str] = field(default_factory=Counter)
    """The calls that raised `Unsupported`, by its reason."""
    dropped: Counter[str] = field(default_factory=Counter)
    """The generator's guesses that an exclusion fired on, by its reason."""
    skipped: Counter[str] = field(default_factory=Counter)
    """Likewise, the calls of whole programs."""

    def add(self, other: "Coverage") -> None:
        self.schemas |= other.schemas
        self.counts += other.counts
        self.unsupported += other.unsupported
        self.dropped += other.dropped
        self.skipped += other.skipped


def check(case: Case, coverage: Coverage, enter: Callable[[str], None] = lambda _: None) -> None:
    """Raises a `Fault` at the first difference. Tells `enter` of each stage, in case of a crash."""
    coverage.dropped += case.dropped
    enter("text")
    reread = _check_text(case.graph)
    settings = Random(f"settings {case.seed}")
    os.environ["FUSELINE_ISA"] = settings.choice(["", "", "avx2", "avx2", "neon"])
    program = fuseline.compile(reread, threads=settings.choice([1, 1, 3, 64]))
    at_end = settings.random() < 0.8
    engines: dict[str, Callable[..., Any]] = {
        "interpreter": lambda *inputs: fuseline.interpret(case.graph, *inputs),
        "compiled": program,
    }

    for inputs in case.calls:
        enter("eager")
        try:
            reference = _Reference(case, inputs, coverage)
        except Unspecified as unspecified:
            coverage.counts["calls that are excluded"] += 1
            coverage.skipped[unspecified.reason] += 1
            continue
        for name, engine in engines.items():
            enter(name)
            try:
                outcome = reference.judge(engine, name == "compiled", at_end)
            except Fault as fault:
                raise Fault(f"{name}: {fault.kind}", fault.detail) from None
            if name == "compiled":
                coverage.counts[outcome] += 1
        if outcome == "calls with equal results":
            enter("text")
            _check_text(program.graph)
            coverage.schemas.update(filter(None, (node._schema() for node in case.graph.nodes)))


def _reason_of(error: Exception) -> str:
    """The message without its arguments, its numbers and its place."""
    text = re.sub(r"\(.*\): ", ": ", str(error).partition("\n")[0])
    return re.sub(r"(?<!\w)-?\d+", "N", text.partition(" (at ")[0])


def _check_text(graph: fuseline.Graph) -> fuseline.Graph:
    """Returns the graph as it is read back, if its text holds all its constants."""
    text = str(graph)
    try:
        reread = fuseline.parse(text)
    except fuseline.Error as error:
        raise Fault("text: does not parse", f"{error}\n{text}") from None
    if str(reread) != text:
        raise Fault("text: changes", f"{text}\nbecomes\n{reread}")
    return graph if "<Tensor>" in text else reread


class _Observed:
    """All that a caller can see after a call."""

    def __init__(self, outputs: Any, inputs: Sequence[Any]) -> None:
        self.inputs = list(tensors_in(inputs))
        self.outputs = tree_leaves(outputs)
        # Whole storages, so that a write between an input's elements shows.
        self.values = {
            f"input {i}": whole_storage(x) for i, x in enumerate(self.inputs) if x.numel()
        }
        for index, item in enumerate(self.outputs):
            if isinstance(item, bool | int | float):
                item = torch.tensor(item, dtype=torch.float64 if type(item) is float else None)
            if isinstance(item, torch.Tensor):
                self.values[f"output {index}"] = item

    def types(self) -> list[Any]:
        def describe(item: Any) -> Any:
            if isinstance(item, torch.Tensor):
                return item.dtype, list(item.shape)
            return type(item) if isinstance(item, int | float) else str(item)

        return [describe(item) for item in self.outputs]

    def strides(self) -> list[Any]:
        return [x.squeeze().stride() for x in tensors_in(self.outputs) if x.numel() > 0]

    def sharing(self) -> list[tuple[int, int]]:
        """For each output, the first tensor of its storage and its distance from that."""
        outputs = [x for x in tensors_in(self.outputs) if x.numel() > 0]
        tensors = [*self.inputs, *outputs]
        storages = [storage_of(tensor) if tensor.numel() > 0 else None for tensor in tensors]
        firsts = [storages.index(storage_of(output)) for output in outputs]
        pairs = zip(outputs, firsts, strict=True)
        return [(first, x.data_ptr() - tensors[first].data_ptr()) for x, first in pairs]

    def input_layouts(self) -> list[Any]:
        return [(x.shape, x.numel() and x.squeeze().stride()) for x in self.inputs]


class _Reference:
    """What eager does with one call."""

    def __init__(self, case: Case, inputs: list[Any], coverage: Coverage) -> None:
        self._case, self._inputs, self._coverage = case, inputs, coverage
        self._disturbances = 0
        self._refusal: eager.Refused | None = None
        try:
            self._expected = self._run_eager(eager.apply)
        except eager.Refused as refusal:
            self._refusal = refusal
            return
        self._spreads = {name: Spread(x) for name, x in self._expected.values.items()}

    def _run_eager(self, step: eager.Step) -> _Observed:
        inputs = copied(self._inputs)
        return _Observed(eager.evaluate(self._case.graph, inputs, step), inputs)

    def judge(self, engine: Callable[..., Any], is_compiled: bool, at_end: bool) -> str:
        """Runs `engine` on guard pages, and says how that went unless it raises a `Fault`."""
        inputs = fenced(self._inputs, at_end)
        torch.default_generator.manual_seed(eager.DRAW_SEED)
        try:
            outputs = engine(*inputs)
        except fuseline.Unsupported as error:
            self._coverage.unsupported[_reason_of(error)] += is_compiled
            return "calls that are unsupported"
        except (fuseline.InvalidProgram, fuseline.ExecutionError) as error:
            if self._refusal:
                return "calls that both refuse"
            raise Fault(f"refuses {str(error).partition('(')[0]}", str(error)) from None
        except Exception as error:
            raise Fault(type(error).__name__, str(error)) from None
        if self._refusal:
            raise Fault(f"accepts an invalid {self._refusal.node.kind}", str(self._refusal))

        actual = _Observed(outputs if self._case.graph.outputs else [], inputs)
        for aspect in "types", "strides", "sharing", "input_layouts":
            ours, theirs = getattr(actual, aspect)(), getattr(self._expected, aspect)()
            if ours == theirs:
                continue
            if aspect == "types" and self._sizes_depend_on_rounding():
                return _UNDECIDED
            if aspect not in ("strides", "sharing") or not self._excuses(aspect, is_compiled):
                raise Fault(aspect, f"{ours} should be {theirs}")
        return self._judge_values(actual)

    def _excuses(self, aspect: str, is_compiled: bool) -> bool:
        """Whether the outputs' strides or sharing may differ here. It counts each time they do."""
        if self._depends_on_dynamic_strides(aspect):
            excuse = "strides or sharing follow from those of a dimension of size 1"
        elif is_compiled and self._has_open_size_of_one():
            excuse = "strides or sharing follow from a copy at a dynamic size of 1"
        else:
            return False
        self._coverage.counts[f"times that {excuse}"] += 1
        return True

    def _sizes_depend_on_rounding(self) -> bool:
        while self._disturbances < _MOST_DISTURBANCES:
            if not self._disturb():
                return True
        return False

    def _depends_on_dynamic_strides(self, aspect: str) -> bool:
        """Whether eager's own answer changes with the strides of dimensions of size 1."""
        random = Random(0)

        def restrided(x: torch.Tensor) -> torch.Tensor:
            pairs = zip(x.shape, x.stride(), strict=True)
            choices = [1, x.numel(), *x.stride()]
            strides = [random.choice(choices) if size == 1 else stride for size, stride in pairs]
            return x.as_strided(x.shape, strides) if 1 in x.shape else x

        def step(operator: Operator, arguments: list[Any]) -> list[Any]:
            kept = operator.resizes or operator.written
            return eager.apply(operator, arguments if kept else map_tensors(restrided, arguments))

        expected = getattr(self._expected, aspect)()
        for _ in range(16):
            # Strides for which eager has no answer excuse nothing.
            with contextlib.suppress(eager.Refused, Unspecified):
                if getattr(self._run_eager(step), aspect)() != expected:
                    return True
        return False

    def _has_open_size_of_one(self) -> bool:
        """There a plan may copy where eager makes a view."""
        for value, given in zip(self._case.graph.inputs, self._inputs, strict=True):
            declared = re.findall(r"[(,] ?([^,()]+)", str(value.type))
            sizes = zip(declared, getattr(given, "shape", ()), strict=False)
            if any(size == 1 and not text.isdigit() for text, size in sizes):
                return True
        return False

    def _judge_values(self, actual: _Observed) -> str:
        for name, spread in self._spreads.items():
            ours, theirs = actual.values[name], self._expected.values[name]
            if ours.shape != theirs.shape:
                raise Fault("storage", f"{name} has {len(ours)} elements, not {len(theirs)}")
            while (wrong := spread.unexplained(ours)).any():
                if self._disturbances == _MOST_DISTURBANCES:
                    place = tuple(wrong.nonzero()[0].tolist())
                    raise Fault(
                        "values",
                        f"{int(wrong.sum())} of {wrong.numel()} elements of {name} are wrong; at "
                        f"{list(place)}, {ours[place].item()} should be {theirs[place].item()}",
                    )
                if not self._disturb():
                    return _UNDECIDED
        return "calls with equal results"

    def _disturb(self) -> bool:
        """Adds one run to the spreads. Returns whether its results have the expected sizes."""
        try:
            disturbed = self._run_eager(Disturbance(self._disturbances))
        except (eager.Refused, Unspecified):
            return False
        if disturbed.types() != self._expected.types():
            return False
        for name, spread in self._spreads.items():
            spread.add(disturbed.values[name])
        self._disturbances += 1
        return True
