"""Calls that are passed a `Cache` of transformers, and change it.

A capture cannot change an object. So the code is recorded with a cache of its own, and `finish`
brings the caller's up to date. An empty cache is filled as transformers does it. Later steps write
into the buffers of `cache_buffers`, and attention reads views of those.
"""

import copy
import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from transformers import cache_utils
from transformers.cache_utils import DynamicCache, DynamicLayer, EncoderDecoderCache

from fuseline._accelerate.cache_buffers import Buffers, OnBuffers, Placement, is_known, place
from fuseline._accelerate.requests import Request
from fuseline._capture.arguments import Call
from fuseline._capture.declarations import Size, Sizes
from fuseline._capture.recording import Refused

_MARK = "the caller's cache"  # It stands for the cache in a recorded result.
_PARTS = "self_attention_cache", "cross_attention_cache"


def request_for(
    module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Request | str:
    names = [name for name, value in kwargs.items() if isinstance(value, cache_utils.Cache)]
    if not names and not any(isinstance(value, cache_utils.Cache) for value in args):
        return Request(args, kwargs)
    models = sys.modules.get("transformers.modeling_utils")
    if len(names) != 1 or models is None or not isinstance(module, models.PreTrainedModel):
        return "it is passed the cache of a whole model"

    others = dict(kwargs)
    cache = others.pop(names[0])
    parts = _parts_of(cache)
    if all(type(part) is DynamicCache and not part.offloading for part in parts):
        layers = parts[0].layers
        crossing = parts[1].layers if len(parts) > 1 else []
        if layers and layers[0].is_initialized is True and all(map(_is_filled, crossing)):
            if (placement := place(layers)) is not None:
                return _Step(names[0], args, others, cache, placement)
        elif all(is_known(x) for x in layers + crossing) and not any(map(_is_filled, layers)):
            return _Prompt(names[0], args, others, cache)
    return f"Fuseline does not know the kind or the state of its {type(cache).__name__}"


def _parts_of(cache: Any) -> list[Any]:
    """The cache of self-attention, and that of cross-attention if there is one."""
    if type(cache) is EncoderDecoderCache:
        return [cache.self_attention_cache, cache.cross_attention_cache]
    return [cache]


def _is_filled(layer: Any) -> bool:
    return type(layer) is DynamicLayer and bool(layer.is_initialized)


def _replaced(result: Any, is_old: Callable[[object], bool], new: object) -> Any:
    """A model returns its cache as an item of a tuple or of a `ModelOutput`."""
    if type(result) is tuple:
        return tuple(new if is_old(item) else item for item in result)
    if isinstance(result, dict):
        for key in [key for key, item in result.items() if is_old(item)]:
            result[key] = new
    return result


def _call_with(forward: Callable[..., Any], name: str, cache: Any, args: Any, kwargs: Any) -> Any:
    result = forward(*args, **kwargs, **{name: cache})
    return _replaced(result, lambda item: item is cache, _MARK)


def _is_mark(item: object) -> bool:
    return type(item) is str and item == _MARK


class _Prompt(Request):
    """The cache is an ordinary argument, and a filled copy of it is part of the result."""

    def __init__(self, name: str, args: Any, kwargs: dict[str, Any], cache: Any) -> None:
        super().__init__((name, args, kwargs, cache), {})
        self._cache = cache

    def function(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        def fill(name: str, args: Any, kwargs: Any, cache: Any) -> Any:
            filled = copy.copy(cache)
            if type(cache) is EncoderDecoderCache:
                vars(filled).update(zip(_PARTS, map(copy.copy, _parts_of(cache)), strict=True))
                filled.is_updated = dict(cache.is_updated)
            for part in _parts_of(filled):
                part.layers = [*map(copy.copy, part.layers)]
            return _call_with(forward, name, filled, args, kwargs), filled

        return fill

    def finish(self, result: Any) -> Any:
        result, filled = result
        for own, part in zip(_parts_of(self._cache), _parts_of(filled), strict=True):
            for own_layer, layer in zip(own.layers, part.layers, strict=False):
                vars(own_layer).update(vars(layer))
            own.layers += part.layers[len(own.layers) :]
            vars(own).update(vars(part), layers=own.layers)
        if type(filled) is EncoderDecoderCache:
            self._cache.is_updated.update(filled.is_updated)
        return _replaced(result, _is_mark, self._cache)


class _AppendingLayer(OnBuffers):
    """A layer of a recorded step. It has counts of its own, since layers are updated in turn."""

    is_initialized = True

    def __init__(self, buffers: Buffers, index: int, window: int | None, keeps_all: bool) -> None:
        self.buffers, self.index = copy.copy(buffers), index
        self.dtype, self.device = buffers.tensors[index].dtype, torch.device("cpu")
        if window is not None:
            self.sliding_window, self.record_past = window, keeps_all

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> Any:
        buffers, count, views = self.buffers, keys.shape[2], []
        for buffer, new in zip(buffers.tensors[self.index :], (keys, values), strict=False):
            room = buffer.narrow(2, buffers.end, count)
            if room.shape != new.shape or room.dtype != new.dtype:
                raise Refused("it adds tokens to its cache that are unlike those in it")
            room.copy_(new)
            views.append(buffer.narrow(2, buffers.end - buffers.kept, buffers.kept + count))
        buffers.advance(count)
        return tuple(views)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        """Unlike a sliding layer's own, this does not branch on whether the window is full."""
        buffers = self.buffers
        return buffers.kept + query_length, buffers.seen - buffers.kept

    def __reduce__(self) -> Any:
        raise TypeError("its cache lies too deep within its result")


class _AppendingSlidingWindowLayer(_AppendingLayer, cache_utils.DynamicSlidingWindowLayer):
    pass


@functools.lru_cache(maxsize=256)
@dataclasses.dataclass(eq=False)
class _Layout:
    """All of a cache but its tensors and lengths. Equal ones are one object, so that a call can
    compare them at once."""

    layers: tuple[tuple[int, int, int | None, bool], ...]  # As in `Placement`.
    limits: tuple[int | None, ...]  # Those of the groups.
    is_updated: tuple[tuple[int, bool], ...] | None  # Only an `EncoderDecoderCache` has these.

    def cache(self, tensors: Any, lengths: Any, crossing: Any) -> Any:
        # Layers without a window keep all that they have seen, so one int serves for all counts.
        groups = [
            Buffers(each, limit, *(counts * 3)[:3])
            for each, limit, counts in zip(tensors, self.limits, lengths, strict=True)
        ]
        own = DynamicCache()
        for group, index, window, keeps_all in self.layers:
            kind = _AppendingLayer if window is None else _AppendingSlidingWindowLayer
            own.layers.append(kind(groups[group], index, window, keeps_all))
        if self.is_updated is None:
            return own
        cache = EncoderDecoderCache(own, DynamicCache())
        cache.is_updated = dict(self.is_updated)
        for keys, values in zip(crossing[::2], crossing[1::2], strict=True):
            cache.cross_attention_cache.layers.append(layer := DynamicLayer())
            vars(layer).update(keys=keys, values=values, is_initialized=True)
            vars(layer).update(dtype=keys.dtype, device=keys.device)
        return cache


def _contents(cache: Any) -> list[int]:
    """The ids of all that a step must leave alone."""
    parts = _parts_of(cache)
    layers = [layer for part in parts for layer in part.layers]
    return [id(x) for each in (cache, *parts, *layers) for x in vars(each).values()]


class _Step(Request):
    """The buffers and their lengths are arguments, and the number of new tokens is a result."""

    def __init__(
        self, name: str, args: Any, kwargs: dict[str, Any], cache: Any, placement: Placement
    ) -> None:
        self._cache, self._groups = cache, placement.groups
        # There are at most as many new tokens as the longest sequence among the arguments has.
        given = *args, *(value for key, value in kwargs.items() if "mask" not in key)
        most = max((x.shape[1] for x in given if torch.is_tensor(x) and x.ndim > 1), default=1)
        for group in self._groups:
            group.make_room(most)

        is_updated, crossing = None, []
        if type(cache) is EncoderDecoderCache:
            is_updated = tuple(cache.is_updated.items())
            crossing = [
                x for each in cache.cross_attention_cache.layers for x in (each.keys, each.values)
            ]
        layout = _Layout(placement.layers, tuple(x.limit for x in self._groups), is_updated)
        tensors = [group.tensors for group in self._groups]
        lengths = [
            (x.end,) if x.end == x.kept == x.seen and x.limit is None else (x.end, x.kept, x.seen)
            for x in self._groups
        ]
        super().__init__((name, args, kwargs, layout, tensors, lengths, crossing), {})

    def function(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        def step(
            name: str,
            args: Any,
            kwargs: Any,
            layout: Any,
            tensors: Any,
            lengths: Any,
            crossing: Any,
        ) -> Any:
            cache = layout.cache(tensors, lengths, crossing)
            layers, contents = _parts_of(cache)[0].layers, _contents(cache)
            starts = [layer.buffers.end for layer in layers]
            result = _call_with(forward, name, cache, args, kwargs)
            count, *others = (
                x.buffers.end - start for x, start in zip(layers, starts, strict=False)
            )
            if _contents(cache) != contents or any(other != count for other in others):
                raise Refused("it does more to its cache than add tokens to each layer")
            return result, count

        return step

    def finish(self, result: Any) -> Any:
        result, count = result
        for group in self._groups:
            group.advance(count)
        return _replaced(result, _is_mark, self._cache)

    def expected_sizes(self, call: Call) -> Sizes:
        sizes = super().expected_sizes(call)
        for place_, name in enumerate(call.names):
            kind, _, group = name.partition(".")
            if kind == "lengths":
                sizes[place_, 0] = Size(name.replace(".", "_"))
            elif kind in ("tensors", "crossing"):
                length = "capacity_" + group.partition(".")[0] if kind == "tensors" else "source"
                sizes.update({(place_, 0): Size("batch"), (place_, 2): Size(length)})
        return sizes
