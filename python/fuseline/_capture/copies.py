"""A program's own copy of its module."""

import collections
import copy
import sys
from collections.abc import Iterable
from typing import Any

import torch

from fuseline._aten import is_plain, memory_of, window_of
from fuseline._capture.closures import rebind_closures
from fuseline._capture.state import State
from fuseline._core import Lease, Weight, lend, share

PLAIN_CLASSES = torch.Tensor, torch.nn.Parameter


def _reach(tensor: torch.Tensor) -> tuple[int, int]:
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    last = sum((size - 1) * stride for size, stride in steps)
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize


def overlapping(tensors: list[torch.Tensor]) -> set[int]:
    """The ids of those plain tensors that share elements with another, or may."""
    found, holder, end = set(), None, 0
    for (start, stop), tensor in sorted(((_reach(x), x) for x in tensors), key=lambda p: p[0]):
        if start < end:
            found |= {id(holder), id(tensor)}
        if stop > end:
            holder, end = tensor, stop
    return found


def is_ordinary(tensor: torch.Tensor) -> bool:
    is_usual = type(tensor) in PLAIN_CLASSES and is_plain(tensor)
    return is_usual and tensor.numel() > 0 and not tensor.is_neg()


def like(tensor: torch.Tensor, elements: torch.Tensor) -> torch.Tensor:
    """`elements`, as the kind of object that `tensor` is."""
    if isinstance(tensor, torch.nn.Parameter):
        elements = torch.nn.Parameter(elements, tensor.requires_grad)
    vars(elements).update(vars(tensor))
    return elements


class OwnCopy:
    """A deep copy of a module whose tensors lie on Fuseline's memory. Graphs have those as
    constants, until they turn out to be written."""

    def __init__(self, threads: int | None) -> None:
        self.threads = threads
        self.root: Any = None
        self.weights: dict[int, tuple[torch.Tensor, Weight]] = {}  # By the tensor's id.
        self.excerpts: set[int] = set()  # The ids of those that did not start their storage.
        self.private: dict[int, torch.Tensor] = {}  # Tensors that share no memory with others.
        self.paths: dict[int, str] = {}  # The paths of modules and tensors, by their ids.
        self.scope = ""  # The path of the module whose `forward` is recorded.
        self.state_count = 0  # How many weights have turned out to be written.
        self.assigned: list[tuple[dict[str, Any], str]] = []  # Slots that calls have set.
        self._guarded: list[object] = []
        self._state: State | None = None
        self._deferred: list[tuple[Weight, torch.Tensor]] = []

    @property
    def state(self) -> State:
        if self._state is None:
            self._state = State()
            self._state.add(self.root)
        return self._state

    def has_changed(self) -> bool:
        """Whether anything differs from the last snapshot, which is then dropped."""
        if self._state is not None and self._state.holds():
            return False
        self._state = None
        return True

    def settle(self) -> None:
        """Copies what has been deferred and is not packed by now."""
        for weight, _ in self._deferred:
            weight.settle()
        self._deferred.clear()

    def copy_tensor(self, tensor: torch.Tensor, *, is_deferred: bool = False) -> torch.Tensor:
        weight = Weight(tensor, self.threads, is_deferred)
        if is_deferred:
            self._deferred.append((weight, tensor.detach()))
        made = like(tensor, lend(weight))
        self.weights[id(made)], self.private[id(made)] = (made, weight), made
        self.paths[id(made)] = f"weight_{len(self.weights)}"
        if tensor.storage_offset() != 0:
            self.excerpts.add(id(made))
        return made

    def copy_module(self, source: Any, *, may_defer: bool) -> None:
        """`source` is a module, or a method of one. If the caller compiles at once and then calls
        `settle`, it `may_defer`: weights are then packed straight from the module's memory."""
        original, memo = State(), dict[int, Any]()
        original.add(source)
        with torch.no_grad(), torch.inference_mode(False):
            is_deferred = may_defer and not any(map(_restores_itself, original.borders.values()))
            self._copy_tensors(original.tensors, memo, is_deferred)
            for value in *original.opaque, *original.tensors:
                _copy_or_share(value, memo)
            cells = rebind_closures(original, memo)
            self.root = copy.deepcopy(source, memo)
        for cell, held in cells:
            cell.cell_contents = copy.deepcopy(held, memo)
        memo.clear()  # It is part of a cycle, and would count as holding the copies.

        modules = getattr(self.root, "__self__", self.root).named_modules()
        names: dict[int, str] = {}
        for path, module in modules:
            self.paths[id(module)] = path
            self._guarded.append(module)
            named = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
            for name, value in [*named, *vars(module).items()]:
                if isinstance(value, torch.Tensor):
                    names.setdefault(id(value), f"{path}.{name}".lstrip("."))
        self.paths.update(names)
        self._guarded += [tensor for tensor, _ in self.weights.values()]

    def _copy_tensors(
        self, tensors: list[torch.Tensor], memo: dict[int, Any], is_deferred: bool
    ) -> None:
        windows = collections.defaultdict(list)
        for tensor in filter(is_ordinary, tensors):
            windows[window_of(tensor)].append(tensor)
        shared = overlapping([first for first, *_ in windows.values()])
        for first, *others in windows.values():
            if id(first) in shared:
                continue
            made = memo[id(first)] = self.copy_tensor(first, is_deferred=is_deferred)
            for tensor in others:
                twin = memo[id(tensor)] = like(tensor, made.detach())
                self.weights[id(twin)] = twin, self.weights[id(made)][1]
                self.private.pop(id(made), None)
        # Those that overlap keep doing so, on PyTorch's memory.
        rest = [x for x in tensors if id(x) not in memo and type(x) in PLAIN_CLASSES]
        copies = copy.deepcopy([tensor.detach() for tensor in rest])
        memo.update((id(x), like(x, made)) for x, made in zip(rest, copies, strict=True))

    def make_state(self, weight: Weight) -> None:
        """The tensors on this weight are no constants from now on."""
        share(weight)
        self.state_count += 1
        self.weights = {key: pair for key, pair in self.weights.items() if pair[1] is not weight}

    def make_private(self) -> bool:
        """Gives memory of their own to the tensors that calls have assigned, unless another part of
        the module shares it. A later assignment can then be a write. Returns whether it did."""
        slots, self.assigned = self.assigned, []
        count = 0
        for holder, name in slots:
            tensor = holder.get(name)
            if type(tensor) is torch.Tensor and is_plain(tensor) and self.is_held_once(tensor):
                made = holder[name] = tensor.detach().clone()
                self.private = {**self._present_private(), id(made): made}
                count += 1
        return count > 0 and self.has_changed()

    def _present_private(self) -> dict[int, torch.Tensor]:
        return {key: tensor for key, tensor in self.private.items() if key in self.state.seen}

    def is_held_once(self, value: object) -> bool:
        """Whether nothing else in the module is `value`, or has the memory of that tensor."""
        containers = [each for each in self.state.seen.values() if isinstance(each, tuple)]
        containers += [fact.saved for fact in self.state.facts]
        count = sum(item is value for container in containers for item in _items_of(container))
        memory = memory_of(value)
        is_shared = (
            memory is not None and sum(memory_of(x) is memory for x in self.state.tensors) != 1
        )
        return count == 1 and not is_shared

    def keep_readable(self, tensor: torch.Tensor | None = None) -> None:
        """The elements of a packed weight are given back to the system, unless this is called."""
        for key, (_, weight) in self.weights.items():
            if tensor is None or key == id(tensor):
                share(weight)

    def leases(self) -> list[Lease]:
        """All weights are readable while these live."""
        return [Lease(weight) for _, weight in self.weights.values()]

    def count_references(self) -> int:
        return sum(map(sys.getrefcount, self._guarded))

    def keep_readable_if_let_out(self, references: int) -> None:
        """Other code can read the weights if a call has left it a module or a weight. There are
        then more references to those than before the call."""
        if self.count_references() > references:
            self.keep_readable()


def _items_of(container: object) -> Iterable[Any]:
    if isinstance(container, dict):
        return container.values()
    return container if isinstance(container, tuple | list) else ()


def _restores_itself(kind: Any) -> bool:
    """Whether a user's class has code that runs when it is copied, and might read its weights."""
    bases = (
        base for base in getattr(kind, "__mro__", ()) if not base.__module__.startswith("torch.")
    )
    hooks = {"__setstate__", "__deepcopy__", "__reduce__", "__reduce_ex__"}
    return any(
        base.__module__ not in ("builtins", "collections") and hooks & vars(base).keys()
        for base in bases
    )


def _copy_or_share(value: object, memo: dict[int, Any]) -> None:
    """A lock, a thread or an open file cannot be copied, nor a node apart from its graph."""
    if isinstance(value, torch.fx.Node):
        memo[id(value)] = value
    if id(value) in memo or type(value).__module__.startswith("torch.fx"):
        return
    trial = dict(memo)
    try:
        copy.deepcopy(value, trial)
    except Exception:
        memo[id(value)] = value
    else:
        # A memo keeps the originals alive under its own id, which another object will soon have.
        memo.setdefault(id(memo), []).extend(trial.pop(id(trial), []))
        memo.update(trial)
