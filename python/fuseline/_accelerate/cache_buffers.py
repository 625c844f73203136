"""Moves the layers of a `DynamicCache` of transformers onto buffers that have room for more tokens.

Such a layer makes the views `keys` and `values` only when they are asked for, so a step just moves
a few counts. Any assignment to it, as in `crop` or an eager `update`, first makes it an ordinary
layer again. What a buffer holds is never overwritten, so those views stay valid.
"""

import dataclasses
from typing import Any

import torch
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

_LEAST_CAPACITY = 256  # Pages that no token reaches take no memory.


@dataclasses.dataclass(eq=False)
class Buffers:
    """Those of the layers that have the same window, and hold the same tokens."""

    tensors: list[torch.Tensor]  # The keys and the values of each layer.
    limit: int | None  # The most tokens that are kept from one step to the next.
    end: int  # The position after the last token.
    kept: int  # How many tokens before that are in the cache.
    seen: int  # How many it has ever had.

    def view(self, index: int) -> torch.Tensor:
        return self.tensors[index].narrow(2, self.end - self.kept, self.kept)

    def make_room(self, count: int) -> None:
        if self.end + count > self.tensors[0].shape[2]:
            capacity = max(_LEAST_CAPACITY, 2 * (self.kept + count))
            for index in range(len(self.tensors)):
                view = self.view(index)
                self.tensors[index] = view.new_empty(*view.shape[:2], capacity, view.shape[3])
                self.tensors[index].narrow(2, 0, self.kept).copy_(view)
            self.end = self.kept

    def advance(self, count: int) -> None:
        self.end, self.kept, self.seen = self.end + count, self.kept + count, self.seen + count
        if self.limit is not None:
            self.kept = torch.sym_min(self.kept, self.limit)


class OnBuffers(DynamicLayer):
    """A layer whose keys are `buffers.tensors[index]`, and whose values come next."""

    buffers: Buffers
    index: int

    @property
    def keys(self) -> torch.Tensor:
        return self.buffers.view(self.index)

    @property
    def values(self) -> torch.Tensor:
        return self.buffers.view(self.index + 1)

    @property
    def cumulative_length(self) -> int:
        if not isinstance(self, DynamicSlidingWindowLayer):
            raise AttributeError("cumulative_length")
        return self.buffers.seen

    def get_seq_length(self) -> int:
        return self.buffers.seen


class BufferedLayer(OnBuffers):
    """The user's side. A recording has layers of its own."""

    def __setattr__(self, name: str, value: object) -> None:
        setattr(_release(self), name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _release(self).__reduce_ex__(protocol)

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        buffers = self.buffers
        for index in self.index, self.index + 1:
            old = buffers.tensors[index]
            new = old.new_empty(len(beam_idx), *old.shape[1:])
            for row, source in enumerate(beam_idx.tolist()):
                new[row, :, : buffers.end] = old[source, :, : buffers.end]
            buffers.tensors[index] = new


class BufferedSlidingWindowLayer(BufferedLayer, DynamicSlidingWindowLayer):
    pass


_BUFFERED = {DynamicLayer: BufferedLayer, DynamicSlidingWindowLayer: BufferedSlidingWindowLayer}
_ORDINARY = {buffered: ordinary for ordinary, buffered in _BUFFERED.items()}


def is_known(layer: object) -> bool:
    return type(layer) in _BUFFERED or type(layer) in _ORDINARY


def _release(layer: Any) -> Any:
    if type(layer) in _ORDINARY:
        names = "keys", "values", "cumulative_length"
        vars(layer).update({name: getattr(layer, name) for name in names if hasattr(layer, name)})
        del vars(layer)["buffers"], vars(layer)["index"], vars(layer)["placement"]
        object.__setattr__(layer, "__class__", _ORDINARY[type(layer)])
    return layer


@dataclasses.dataclass(eq=False)
class Placement:
    """Where the layers of one cache lie. It does not hold them, which would make a cycle."""

    groups: list[Buffers]
    layers: tuple[tuple[int, int, int | None, bool], ...]  # See `place`.
    layer_ids: list[int]


def place(layers: list[Any]) -> Placement | None:
    """Moves the layers, if they have not been and can be. For each, the result has the number of its
    group, its `index`, its window, and whether it keeps tokens that have left the window."""
    known: Placement | None = getattr(layers[0], "placement", None)
    if known and known.layer_ids == [id(x) for x in layers if type(x) in _ORDINARY]:
        return known if len(layers) == len(known.layers) else None
    if not all(is_known(layer) and _is_movable(_release(layer)) for layer in layers):
        return None

    groups: dict[tuple[int | None, int, int], Buffers] = {}
    places = []
    for layer in layers:
        window, keeps_all = (
            getattr(layer, "sliding_window", None),
            getattr(layer, "record_past", False),
        )
        limit = None if window is None or keeps_all else window - 1
        kept, seen = layer.keys.shape[2], layer.get_seq_length()
        buffers = groups.setdefault((limit, kept, seen), Buffers([], limit, kept, kept, seen))
        places.append(
            (list(groups.values()).index(buffers), len(buffers.tensors), window, keeps_all)
        )
        buffers.tensors += layer.keys, layer.values  # They are full, so the next step moves them.
    placement = Placement(list(groups.values()), tuple(places), [*map(id, layers)])
    for layer, (group, index, _, _) in zip(layers, places, strict=True):
        vars(layer).update(keys=None, values=None, index=index, placement=placement)
        layer.buffers, layer.__class__ = placement.groups[group], _BUFFERED[type(layer)]
    return placement


def _is_movable(layer: Any) -> bool:
    keys, values, seen = layer.keys, layer.values, layer.get_seq_length()
    if not all(type(x) is torch.Tensor and x.is_cpu and x.ndim == 4 for x in (keys, values)):
        return False
    # The layer's own `get_mask_sizes` takes it to hold this many tokens.
    kept = min(seen, layer.sliding_window - 1) if layer.is_sliding else seen
    is_whole = keys.shape[2] == values.shape[2] == kept > 0
    return is_whole and not (keys.requires_grad or values.requires_grad)
