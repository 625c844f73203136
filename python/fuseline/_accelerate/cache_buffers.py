"""Moves the layers of a `DynamicCache` of transformers onto buffers that have room for more tokens.

Such a layer makes the views `keys` and `values` only when they are asked for, so a step just moves
a few counts. Any assignment to it, as in `crop` or an eager `update`, first makes it an ordinary
layer again. What a buffer holds is never overwritten, so those views stay valid.
"""

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from fuseline._capture.recording import Refused

_LEAST_CAPACITY = 256  # Pages that no token reaches take no memory.


@dataclasses.dataclass(eq=False)
class Buffers:
    """The buffers of the layers that hold the same tokens, and go on to do so."""

    tensors: list[torch.Tensor]  # The keys and the values of each layer, in turn.
    limit: int | None  # The most tokens that are kept from one step to the next.
    end: int  # The position after the last token.
    kept: int  # How many tokens before that are in the cache.
    seen: int  # How many the cache has ever had.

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


class _OnBuffers(DynamicLayer):
    """A layer whose keys are in `buffers.tensors[index]`, and whose values come next."""

    buffers: Buffers
    index: int

    keys = property(lambda self: self.buffers.view(self.index))
    values = property(lambda self: self.buffers.view(self.index + 1))

    def get_seq_length(self) -> int:
        return self.buffers.seen


class BufferedLayer(_OnBuffers):
    """A layer of the caller's cache, between steps."""

    placement: "Placement"

    def __setattr__(self, name: str, value: object) -> None:
        setattr(_as_ordinary(self), name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _as_ordinary(self).__reduce_ex__(protocol)

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        buffers = self.buffers
        for index in self.index, self.index + 1:
            old, tokens = buffers.view(index), buffers.tensors[index]
            buffers.tensors[index] = tokens.new_empty(len(beam_idx), *tokens.shape[1:])
            torch.stack([old[row] for row in beam_idx.tolist()], out=buffers.view(index))


class BufferedSlidingWindowLayer(BufferedLayer, DynamicSlidingWindowLayer):
    cumulative_length = property(_OnBuffers.get_seq_length)


_BUFFERED: dict[type, type] = {
    DynamicLayer: BufferedLayer,
    DynamicSlidingWindowLayer: BufferedSlidingWindowLayer,
}
_ORDINARY = {buffered: ordinary for ordinary, buffered in _BUFFERED.items()}


def is_known(layer: object) -> bool:
    return type(layer) in _BUFFERED or type(layer) in _ORDINARY


def _as_ordinary(layer: Any) -> Any:
    if type(layer) in _ORDINARY:
        names = "keys", "values", "cumulative_length"
        vars(layer).update({name: getattr(layer, name) for name in names if hasattr(layer, name)})
        del vars(layer)["buffers"], vars(layer)["index"], vars(layer)["placement"]
        object.__setattr__(layer, "__class__", _ORDINARY[type(layer)])
    return layer


class _RecordedLayer(_OnBuffers):
    """A layer of a recorded step. It has counts of its own, since layers are updated in turn."""

    def __init__(self, buffers: Buffers, index: int) -> None:
        self.buffers, self.index, self.is_initialized = copy.copy(buffers), index, True
        self.dtype, self.device = buffers.tensors[index].dtype, torch.device("cpu")

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *_: Any, **__: Any
    ) -> Any:
        buffers, count, views = self.buffers, key_states.shape[2], []
        states = key_states, value_states
        for buffer, new in zip(buffers.tensors[self.index :], states, strict=False):
            room = buffer.narrow(2, buffers.end, count)
            if room.shape != new.shape or room.dtype != new.dtype:
                raise Refused("it adds tokens to its cache that are unlike those in it")
            room.copy_(new)
            views.append(buffer.narrow(2, buffers.end - buffers.kept, buffers.kept + count))
        buffers.advance(count)
        return tuple(views)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        """Unlike a sliding layer's own, this does not branch on whether the window is full."""
        return self.buffers.kept + query_length, self.buffers.seen - self.buffers.kept

    def __reduce__(self) -> Any:
        raise TypeError("the cache lies too deep within it")


class _RecordedSlidingWindowLayer(_RecordedLayer, DynamicSlidingWindowLayer):
    cumulative_length = property(_OnBuffers.get_seq_length)


class _Slot(NamedTuple):
    """Where one layer lies, and what a recording needs in order to make its like."""

    group: int
    position: int
    window: int | None
    limit: int | None


class Placement:
    """Where the layers of one cache lie. It does not hold them, which would make a cycle."""

    def __init__(self, layers: list[Any]) -> None:
        groups: dict[tuple[int | None, int, int], Buffers] = {}
        self._slots: list[_Slot] = []
        for layer in layers:
            window = layer.sliding_window if layer.is_sliding else None
            limit = None if window is None or layer.record_past else window - 1
            kept, seen = layer.keys.shape[2], layer.get_seq_length()
            buffers = groups.setdefault((limit, kept, seen), Buffers([], limit, kept, kept, seen))
            group, index = list(groups.values()).index(buffers), len(buffers.tensors)
            self._slots.append(_Slot(group, index, window, limit))

            # These tensors are full, so the next step first moves their elements.
            buffers.tensors += layer.keys, layer.values
            vars(layer).update(keys=None, values=None, buffers=buffers, index=index, placement=self)
            layer.__class__ = _BUFFERED[type(layer)]
        self.groups, self.layer_ids = list(groups.values()), [*map(id, layers)]
        self.text = repr(self._slots)  # Caches with equal texts differ only in their `arguments`.

    def arguments(self, room: int) -> tuple[list[list[torch.Tensor]], list[tuple[int, ...]]]:
        """The tensors and the counts of each group, with `room` for as many new tokens."""
        counts: list[tuple[int, ...]] = []
        for each in self.groups:
            each.make_room(room)
            # An int that is 1, or that equals another, would get a plan of its own.
            shifted = each.kept + 1, each.end + 2, each.seen + 3
            counts.append(shifted[:1] if each.limit is None and each.kept == each.seen else shifted)
        return [each.tensors for each in self.groups], counts

    def recorded_layers(self) -> Callable[[Any, Any], list[Any]]:
        """Makes layers like these from `arguments`. It does not keep the buffers alive."""
        return functools.partial(_recorded_layers, tuple(self._slots))


def _recorded_layers(slots: tuple[_Slot, ...], tensors: Any, counts: Any) -> list[Any]:
    layers: list[Any] = []
    for group, index, window, limit in slots:
        kept, *others = (count - shift for shift, count in enumerate(counts[group], start=1))
        end, seen = others or (kept, kept)
        kind = _RecordedLayer if window is None else _RecordedSlidingWindowLayer
        layers.append(kind(Buffers(tensors[group], limit, end, kept, seen), index))
        if window is not None:
            vars(layers[-1]).update(sliding_window=window, record_past=limit is None)
    return layers


def place(layers: list[Any]) -> Placement | None:
    """Moves the layers onto buffers, unless they are there already or cannot be."""
    if isinstance(layers[0], BufferedLayer):
        known = layers[0].placement
        places = [getattr(layer, "placement", None) for layer in layers]
        if known.layer_ids == [*map(id, layers)] and places.count(known) == len(layers):
            return known
    is_movable = all(is_known(layer) and _is_movable(_as_ordinary(layer)) for layer in layers)
    return Placement(layers) if is_movable else None


def _is_movable(layer: Any) -> bool:
    keys, values = layer.keys, layer.values
    if not all(type(x) is torch.Tensor and x.is_cpu and x.ndim == 4 for x in (keys, values)):
        return False
    # The layer's own `get_mask_sizes` takes it to hold this many tokens.
    seen = layer.get_seq_length()
    kept = min(seen, layer.sliding_window - 1) if layer.is_sliding else seen
    is_whole = keys.shape[2] == values.shape[2] == kept > 0
    return is_whole and not (keys.requires_grad or values.requires_grad)
