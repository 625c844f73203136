"""A program's own copies of the tensors that its Python code reaches."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch import fx
from torch.export.graph_signature import InputKind

from fuseline._core import Lease, Unsupported, Weight, lend
from fuseline._importer import is_plain

# The copy of a weight: Fuseline's own, or PyTorch's where only PyTorch can use it.
_Copy = Weight | torch.Tensor

# The name and the copy that each placeholder of a graph stands for.
Bound = dict[fx.Node, tuple[str, _Copy]]

PLAIN_CLASSES = torch.Tensor, torch.nn.Parameter

_LITERAL = torch.ops.aten.lift_fresh_copy.default


def _address_of(tensor: torch.Tensor) -> int:
    return (
        tensor.untyped_storage().data_ptr() if is_plain(tensor) and tensor.numel() else id(tensor)
    )


def key_of(tensor: torch.Tensor) -> object:
    """Export hands over a new object for the same weight each time, so its memory is the key."""
    if not is_plain(tensor):
        return id(tensor)
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


class WeightCopies:
    """Each weight is copied once, and all captures share that copy."""

    def __init__(self, threads: int | None) -> None:
        self._threads = threads
        self.copies: dict[object, tuple[torch.Tensor, _Copy]] = {}
        self._weights: dict[str, _Copy] = {}
        self._is_state: dict[int, bool] = {}
        # By the keys of the user's tensors: a weak reference to each, and what stands for it.
        self._originals: dict[object, tuple[Callable[[], Any], torch.Tensor]] = {}
        self._memories: dict[int, int] = {}  # Where each copy came from, by its id.

    def __getstate__(self) -> dict[str, Any]:
        """Addresses and ids mean nothing in another process."""
        copies = [(*pair, self._is_state.get(id(pair[1]))) for pair in self.copies.values()]
        memories = [self._memories.get(id(copy)) for _, copy in self.copies.values()]
        portable = {"copies": copies, "_is_state": None, "_originals": None, "_memories": memories}
        return {**vars(self), **portable}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        copies = state["copies"]
        self.copies = {key_of(tensor): (tensor, copy) for tensor, copy, _ in copies}
        self._is_state = {id(copy): known for _, copy, known in copies if known is not None}
        memories = zip(copies, state.get("_memories", []), strict=False)
        self._memories = {id(copy): number for (_, copy, _), number in memories if number}
        self._originals = {}

    def unnamed_state(self) -> set[object]:
        """The keys of the tensors that calls write, and that are no attribute of the module."""
        named = {id(copy) for copy in self._weights.values()}
        return {
            key
            for key, (_, copy) in self.copies.items()
            if self._is_state.get(id(copy)) and id(copy) not in named and isinstance(copy, Weight)
        }

    def stand_in_for(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """A tensor on the program's own memory, if `tensor` is one of the user's module."""
        reference, stand_in = self._originals.get(key_of(tensor), (lambda: None, None))
        original = reference()
        return stand_in if original is not None and key_of(original) == key_of(tensor) else None

    def _copy(self, tensor: torch.Tensor) -> _Copy:
        if (stand_in := self.stand_in_for(tensor)) is not None:
            tensor = stand_in
        plain, key = is_plain(tensor), key_of(tensor)
        if key not in self.copies:
            self.copies[key] = (
                tensor.detach() if plain else tensor,
                Weight(tensor, self._threads) if plain else tensor.detach().clone(),
            )
        return self.copies[key][1]

    def _make_stand_in(self, tensor: torch.Tensor) -> None:
        is_ordinary = type(tensor) in PLAIN_CLASSES and is_plain(tensor) and not tensor.is_neg()
        if is_ordinary and tensor.numel() > 0 and self.stand_in_for(tensor) is None:
            weight = Weight(tensor, self._threads)
            stand_in = lend(weight)
            self.copies[key_of(stand_in)] = stand_in, weight
            self._originals[key_of(tensor)] = weakref.ref(tensor), stand_in
            self._memories[id(weight)] = _address_of(tensor)

    def copy_weights(self, root: torch.nn.Module) -> None:
        for path, module in root.named_modules(prefix="root", remove_duplicate=False):
            for name, value in {**vars(module), **module._parameters, **module._buffers}.items():
                for leaf in pytree.tree_leaves(value):
                    if isinstance(leaf, torch.Tensor) and not torch.nn.parameter.is_lazy(leaf):
                        self._make_stand_in(leaf)
                        copy = self._copy(leaf)
                        if leaf is value:
                            self._weights[f"{path}.{name}"] = copy

    def move_to_copies(self, owned: list[Any]) -> None:
        """Points the tensors that no one else can reach at the copies, which frees their memory."""
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            # Autograd may hold a tensor without a reference that Python counts.
            tensors = [x for x in owned if type(x) in PLAIN_CLASSES and x._use_count() == 1]
            plain = [x for x in tensors if is_plain(x) and x.storage_offset() == 0]
            for tensor, stand_in in [(x, self.stand_in_for(x)) for x in plain]:
                if stand_in is not None:
                    self._originals.pop(key_of(tensor), None)
                    tensor.data = stand_in

    def bind_weights(self, exported: torch.export.ExportedProgram, graph: fx.Graph) -> Bound:
        stored: dict[Any, Any] = {**exported.state_dict, **exported.constants}
        weights = {}
        specs = exported.graph_signature.input_specs
        for node, spec in zip(graph.find_nodes(op="placeholder"), specs, strict=True):
            node.meta["is_argument"] = spec.kind == InputKind.USER_INPUT
            if node.meta["is_argument"] or not node.users:
                continue
            name = spec.target or ""
            if not isinstance(stored.get(name), torch.Tensor):
                raise Unsupported(
                    f"the program's {spec.kind.name.lower()} {node.name} is not supported"
                )
            if name in self._weights:
                copy = self._weights[name]
            elif is_plain(stored[name]) and all(user.target is _LITERAL for user in node.users):
                copy = Weight(stored[name])  # Each capture makes its own, and takes it along.
            else:
                copy = self._copy(stored[name])
            weights[node] = name.removeprefix("root."), copy
        return weights

    def check_state(self, weights: Bound, written_nodes: set[fx.Node]) -> None:
        """A plan that only reads a weight may fold it, and would not see another plan's write."""
        written = {id(weights[node][1]) for node in written_nodes & set(weights)}
        memory = {
            id(copy): self._memories.get(id(copy)) or _address_of(tensor)
            for tensor, copy in self.copies.values()
        }
        for name, copy in weights.values():
            if id(copy) not in memory:
                continue
            if any(memory[other] == memory[id(copy)] for other in written - {id(copy)}):
                raise Unsupported(f"{name} shares its memory with another weight that is written")
            if self._is_state.setdefault(id(copy), id(copy) in written) != (id(copy) in written):
                raise Unsupported(f"{name} is written by some calls, and only read by others")

    @contextlib.contextmanager
    def weights_in_memory(self) -> Iterator[None]:
        """Python code may read the stand-ins, whose elements are evicted once they are packed."""
        leases = [Lease(copy) for _, copy in self.copies.values() if isinstance(copy, Weight)]
        try:
            yield
        finally:
            leases.clear()
