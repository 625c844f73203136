"""Decides which sizes a capture leaves symbolic, from the captures that came before it."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.utils._pytree as pytree

from fuseline._call import Call, Measure, as_tensor
from fuseline._capture import Capture, Source
from fuseline._core import Compiled, InvalidProgram, Unsupported, is_logging, log
from fuseline._dynamic_shapes import Size, Sizes, size_name
from fuseline._small_sizes import add_branches


class Entry:
    """A capture as the dispatcher keeps it, without its FX graph."""

    bakes_offsets = False  # A pickle has no entry that does.

    def __init__(
        self, capture: Capture, call: Call, varied: set[Measure], refused: set[Measure]
    ) -> None:
        self.fallbacks, self.bakes_offsets = capture.fallbacks, capture.bakes_offsets
        self._assumptions, self._places = capture.assumptions, capture.places
        self.is_symbolic = capture.assumptions is not None
        # For each int among the arguments, its place among the inputs, or -1 if it is baked in.
        self.integer_positions = [
            capture.places.index(place) if place in capture.places else -1
            for place in call.integers
        ]
        self.compiled: Compiled | None = None  # None if parts run in PyTorch.
        self.rebuild: Callable[..., Any] | None = None
        self.parts: list[Compiled] = []

        self.measures, self.facts = call.measures(), call.facts()
        self.varied, self.refused = varied, refused
        self.default_dtype = torch.get_default_dtype()
        self._example = call.on_device("meta")

    def example(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Arguments like those that were captured, whose tensors are not initialised."""
        return Call([], *self._example).on_device("cpu")

    def violation(self, leaves: list[Any]) -> str | None:
        inputs = [as_tensor(leaves[place]) for place in self._places]
        return self._assumptions.violation(inputs) if self._assumptions else None

    def admits(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        return self.violation(pytree.tree_leaves((args, kwargs))) is None


def _log_miss(call: Call, relatives: list[Entry], entries: list[Entry]) -> None:
    facts, lines = call.facts(), ["capturing a call"]
    for entry in relatives or entries[-1:]:
        if relatives and (violation := entry.violation(call.leaves)):
            lines.append(f"a capture misses: it assumes {violation}")
            continue
        differences = [
            f"{name} is {facts.get(name, 'absent')}, not {entry.facts.get(name, 'absent')}"
            for name in {**facts, **entry.facts}
            if facts.get(name) != entry.facts.get(name)
        ]
        reason = "; ".join(differences[:4]) or "the arguments are nested or passed in another way"
        lines.append(f"a capture misses: {reason}")
    log("\n  ".join(lines))


def _varied(call: Call, relatives: list[Entry]) -> set[Measure]:
    """What has differed between calls, and what is likely to differ next.

    A capture takes seconds, so a tensor that varies gets an open outermost size at once, which
    costs little speed. One of ints or bools holds indices or a mask, and gets all sizes open.
    """
    measures = call.measures()
    varied = {
        key for entry in relatives for key in measures if measures[key] != entry.measures[key]
    }
    places = {place for place, _ in varied} & set(call.tensors)
    indices = {place for place in places if not as_tensor(call.leaves[place]).is_floating_point()}
    varied |= {
        (place, dim)
        for place, dim in measures
        if place in indices or (place in places and dim == 0)
    }
    return varied.union(*(entry.varied for entry in relatives))


def _with_typical_sizes(source: Source, call: Call, sizes: Sizes) -> Call:
    """`call`, with stand-ins for the tensors whose sizes of 0 or 1 export would bake in."""
    measures = call.measures()
    small = {
        size.name for key, size in sizes.items() if key[0] in call.tensors and measures[key] < 2
    }
    small -= {size.name for size in sizes.values() if size.high is not None and size.high < 2}
    stand_ins: dict[int, torch.Tensor] = {}
    for (place, dim), size in sizes.items():
        if size.name in small and place in call.tensors:
            tensor = stand_ins.get(place, as_tensor(call.leaves[place]))
            shape = list(tensor.shape)
            shape[dim] = size.at(max(2, size.root(size.factor + 1), size.root(shape[dim])))
            stand_ins[place] = torch.zeros(shape, dtype=tensor.dtype)
    return source.call(*call.with_values(stand_ins, keep_identity=True)) if stand_ins else call


def _symbolic_capture(source: Source, call: Call, sizes: Sizes, *, is_final: bool) -> Capture:
    typical = _with_typical_sizes(source, call, sizes) if source.is_exported else call
    for example in [call] if typical is call else [typical, call]:
        try:
            capture = source.capture(example, sizes, is_final=is_final)
        except (InvalidProgram, Unsupported):
            if example is call:
                raise
            continue
        assumptions = capture.assumptions
        violation = assumptions and assumptions.violation(capture.inputs_of(call.leaves))
        if not violation:
            return capture
    raise Unsupported(f"torch.export assumes {violation}")


def _fixed_sizes(capture: Capture, call: Call, sizes: Sizes) -> Sizes:
    """Those that were declared to vary, and are constants in `capture`."""
    examples = dict(zip(capture.places, (node.meta["val"] for node in capture.inputs), strict=True))

    def is_symbolic(place: int, dim: int) -> bool:
        value = examples[place].size(dim) if place in call.tensors else examples.get(place)
        return isinstance(value, torch.SymInt) and bool(value.node.expr.free_symbols)

    return {key: size for key, size in sizes.items() if size.must_vary and not is_symbolic(*key)}


def make_entry(
    source: Source, call: Call, relatives: list[Entry], entries: list[Entry], strict: bool
) -> tuple[Entry, Capture]:
    """The most general capture that works, and needs no fallback that a fixed one does without."""
    declared = source.declaration(call).sizes_of(call)
    if is_logging():
        _log_miss(call, relatives, entries)
    varied = _varied(call, relatives)
    refused = set[Measure]().union(*(entry.refused for entry in relatives))
    sizes = {(place, dim): Size(size_name(call.names[place], dim)) for place, dim in varied}
    sizes = {
        key: size
        for key, size in {**sizes, **declared}.items()
        if not size.is_fixed and key not in refused
    }

    fixed, obstacle = None, ""
    while sizes:
        try:
            capture = _symbolic_capture(source, call, sizes, is_final=False)
        except Exception as failure:  # If the call is at fault, the fixed capture says so.
            obstacle = str(failure)
        else:
            known = set[str]().union(*(entry.fallbacks for entry in relatives))
            if (
                capture.is_native
                or not capture.assumptions
                or (not strict and capture.fallbacks <= known)
            ):
                break
            fixed = fixed or source.capture(call, {}, is_final=False)
            if not strict and capture.fallbacks <= fixed.fallbacks:
                break
            obstacle = f"{', '.join(sorted(capture.fallbacks)) or 'a part'} would run in PyTorch"
        # Ints steer Python code more often than sizes do, so they are given up first.
        lost = {key for key in sizes if key[0] in call.integers} or set(sizes)
        refused |= lost
        sizes = {key: size for key, size in sizes.items() if key not in lost}
        log(f"{'some ints' if sizes else 'the sizes'} stay fixed, because {obstacle}")
    else:
        capture = fixed or source.capture(call, {}, is_final=False)

    measures = call.measures()
    lost_sizes = _fixed_sizes(capture, call, declared).items()
    names = sorted({size.name for key, size in lost_sizes if measures[key] > 1})
    if names and not relatives:
        reason = obstacle or "the code depends on its value"
        message = f"Fuseline compiles for each value of {', '.join(names)}, because {reason}"
        warnings.warn(message, stacklevel=3)
    return Entry(capture, call, varied, refused), capture


def final_capture(source: Source, call: Call) -> Capture:
    """A capture that serves all calls of the declared sizes, or else says what it assumes."""
    declared = source.declaration(call).sizes_of(call)
    sizes = {key: size for key, size in declared.items() if not size.is_fixed}
    capture = _symbolic_capture(source, call, sizes, is_final=True)
    if fixed := _fixed_sizes(capture, call, sizes):
        (key, size), *_ = fixed.items()
        value = call.measures()[key]
        cause = "export bakes in an example of 0 or 1" if value < 2 else "the code fixes it"
        raise InvalidProgram(f"the size {size.name} must vary, but is {value}: {cause}")
    if not source.is_exported:
        add_branches(source, call, sizes, capture)
    return capture
