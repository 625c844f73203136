"""Calls that are passed a `Cache` of transformers, and change it.

A capture cannot change an object. So the code is recorded with a cache of its own, and `finish`
brings the caller's up to date. An empty cache is filled as transformers does it. Later steps write
into the buffers of `cache_buffers`, and attention reads views of those.
"""

import collections
import copy
import sys
from collections.abc import Callable
from typing import Any

import torch
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, EncoderDecoderCache
from transformers.utils.generic import ModelOutput

from fuseline._accelerate.cache_buffers import Placement, is_known, place
from fuseline._accelerate.requests import Request
from fuseline._capture.arguments import Call
from fuseline._capture.declarations import Size, Sizes
from fuseline._capture.recording import Refused

_MARK = "the caller's cache"  # It stands for the cache in a recorded result.
_PARTS = "self_attention_cache", "cross_attention_cache"


def request_for(module: torch.nn.Module, args: Any, kwargs: dict[str, Any]) -> Request | str:
    """A text says why there is none."""
    names = [name for name, value in kwargs.items() if isinstance(value, Cache)]
    if not names and not any(isinstance(value, Cache) for value in args):
        return Request(args, kwargs)
    models = sys.modules.get("transformers.modeling_utils")
    if len(names) != 1 or models is None or not isinstance(module, models.PreTrainedModel):
        return "it is passed the cache of a whole model"

    others = dict(kwargs)
    cache = others.pop(names[0])
    parts = _parts_of(cache)
    if all(type(part) is DynamicCache and not part.offloading for part in parts):
        layers = parts[0].layers
        if layers and _has_all_crossing(cache) and (placement := place(layers)):
            return _Step(names[0], args, others, cache, placement)
        is_plain = all(is_known(layer) for part in parts for layer in part.layers)
        if is_plain and not any(layer.is_initialized for layer in layers):
            return _Prompt(names[0], args, others, cache)
    return f"Fuseline does not know the kind or the state of its {type(cache).__name__}"


def _parts_of(cache: Any) -> list[Any]:
    """The cache of self-attention, and that of cross-attention if there is one."""
    if type(cache) is EncoderDecoderCache:
        return [cache.self_attention_cache, cache.cross_attention_cache]
    return [cache]


def _has_all_crossing(cache: Any) -> bool:
    """Whether the keys and values of cross-attention are complete, so that steps only read."""
    return type(cache) is not EncoderDecoderCache or all(
        type(layer) is DynamicLayer and layer.is_initialized and cache.is_updated.get(index)
        for index, layer in enumerate(cache.cross_attention_cache.layers)
    )


def _without_cache(result: Any, cache: Cache) -> tuple[type | None, Any]:
    """A model returns its cache within a tuple or a `ModelOutput`. The latter is taken apart, since
    its constructor would be the slowest part of a step's Python."""
    if isinstance(result, ModelOutput):
        fields = {name: _MARK if item is cache else item for name, item in vars(result).items()}
        return type(result), (list(result), fields)
    if type(result) is tuple:
        return tuple, [_MARK if item is cache else item for item in result]
    return None, result


def _with_cache(kind: Any, contents: Any, cache: Cache) -> Any:
    if kind is None:
        return contents
    if kind is tuple:
        return tuple(cache if type(x) is str and x == _MARK else x for x in contents)
    (keys, fields), result = contents, kind.__new__(kind)
    for key in keys:
        if type(fields[key]) is str and fields[key] == _MARK:
            fields[key] = cache
        collections.OrderedDict.__setitem__(result, key, fields[key])
    vars(result).update(fields)
    return result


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
            return _without_cache(forward(*args, **kwargs, **{name: filled}), filled), filled

        return fill

    def finish(self, result: Any) -> Any:
        (kind, contents), filled = result
        for own, part in zip(_parts_of(self._cache), _parts_of(filled), strict=True):
            for own_layer, layer in zip(own.layers, part.layers, strict=False):
                vars(own_layer).update(vars(layer))
            own.layers += part.layers[len(own.layers) :]
            vars(own).update(vars(part), layers=own.layers)
        if type(filled) is EncoderDecoderCache:
            self._cache.is_updated.update(filled.is_updated)
        return _with_cache(kind, contents, self._cache)


class _Step(Request):
    """The buffers and their counts are arguments, and the number of new tokens is a result."""

    def __init__(
        self, name: str, args: Any, kwargs: dict[str, Any], cache: Any, placement: Placement
    ) -> None:
        self._cache, self._placement = cache, placement

        # There are at most as many new tokens as the longest sequence among the arguments has.
        values = *args, *[value for key, value in kwargs.items() if "mask" not in key]
        lengths = [x.shape[1] for x in values if isinstance(x, torch.Tensor) and x.ndim > 1]
        tensors, counts = placement.arguments(room=max(lengths, default=1))

        crossing = None
        if type(cache) is EncoderDecoderCache:
            layers: list[Any] = cache.cross_attention_cache.layers
            crossing = [(layer.keys, layer.values) for layer in layers]

        # A `ModelOutput` holds each tensor twice, and overlapping inputs fix the sizes of a plan.
        outputs = {key: (type(x), {**x}) for key, x in kwargs.items() if isinstance(x, ModelOutput)}
        for key in outputs:
            del kwargs[key]
        given = name, args, kwargs, outputs
        super().__init__((given, placement.text, tensors, counts, crossing), {})

    def function(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        make_layers = self._placement.recorded_layers()

        def step(given: Any, text: str, tensors: Any, counts: Any, crossing: Any) -> Any:
            name, args, kwargs, outputs = given
            kwargs = {**kwargs, **{key: kind(**items) for key, (kind, items) in outputs.items()}}
            layers = make_layers(tensors, counts)
            cache = _cache_of(layers, crossing)
            starts, before = [layer.buffers.end for layer in layers], _attributes_in(cache)
            result = forward(*args, **kwargs, **{name: cache})
            added = [x.buffers.end - start for x, start in zip(layers, starts, strict=True)]
            if _attributes_in(cache) != before or any(count != added[0] for count in added):
                raise Refused("it does more to its cache than add tokens to each layer")
            return _without_cache(result, cache), added[0]

        return step

    def finish(self, result: Any) -> Any:
        (kind, contents), count = result
        for buffers in self._placement.groups:
            buffers.advance(count)
        return _with_cache(kind, contents, self._cache)

    def expected_sizes(self, call: Call) -> Sizes:
        """A step of a single token has a plan of its own anyway."""
        measures, usual = call.measures(), super().expected_sizes(call)
        sizes = {key: size for key, size in usual.items() if key[1] == 0 or measures[key] != 1}
        for leaf, name in enumerate(call.names):
            parameter, *path = name.split(".")
            if parameter == "counts":
                sizes[leaf, 0] = Size("_".join([parameter, *path]))
            elif parameter in ("tensors", "crossing"):
                length = f"capacity_{path[0]}" if parameter == "tensors" else "source_length"
                sizes.update({(leaf, 0): Size("batch"), (leaf, 2): Size(length)})
        return sizes


def _cache_of(layers: list[Any], crossing: list[tuple[torch.Tensor, torch.Tensor]] | None) -> Cache:
    own = DynamicCache()
    own.layers += layers
    if crossing is None:
        return own
    cache = EncoderDecoderCache(own, DynamicCache())
    for index, (keys, values) in enumerate(crossing):
        layer = DynamicLayer()
        vars(layer).update(keys=keys, values=values, dtype=keys.dtype, device=keys.device)
        layer.is_initialized = cache.is_updated[index] = True
        cache.cross_attention_cache.layers.append(layer)
    return cache


def _attributes_in(cache: Cache) -> list[int]:
    """The ids of all that a step must leave alone."""
    parts = _parts_of(cache)
    layers = [layer for part in parts for layer in part.layers]
    return [id(value) for each in (cache, *parts, *layers) for value in vars(each).values()]
