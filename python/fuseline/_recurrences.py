"""Keeps `torch.export` from walking through each step of a recurrent layer.

It records the layer as one call, but finds the results' sizes by running all its steps on fake
tensors. That takes seconds for a long sequence, and fixes its length.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._C import DispatchKey
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

_aten = torch.ops.aten
_LAYERS = _aten.lstm.input, _aten.gru.input, _aten.rnn_tanh.input, _aten.rnn_relu.input
_KEYS = DispatchKey.CompositeImplicitAutograd, DispatchKey.Autograd


def _results(steps: Callable[..., Any], x: torch.Tensor, state: Any, *rest: Any) -> Any:
    # Under a tracer, what runs here would become the graph.
    if not isinstance(x, FakeTensor) or get_proxy_mode() is not None:
        return steps(x, state, *rest)
    is_bidirectional, has_batch_first = rest[-2:]
    states = [state] if isinstance(state, torch.Tensor) else state
    sizes = (x.transpose(0, 1) if has_batch_first else x).shape[:2]
    output = x.new_empty(*sizes, states[0].size(2) * (2 if is_bidirectional else 1))
    last = (x.new_empty(part.shape) for part in states)
    return output.transpose(0, 1) if has_batch_first else output, *last


@contextlib.contextmanager
def recurrences_by_their_sizes() -> Iterator[None]:
    originals = {(layer, key): layer.py_kernels[key] for layer in _LAYERS for key in _KEYS}

    def install(kernels: dict[tuple[Any, DispatchKey], Any]) -> None:
        for (layer, key), kernel in kernels.items():
            layer.py_kernels[key] = kernel
            layer._dispatch_cache.clear()

    install({place: functools.partial(_results, steps) for place, steps in originals.items()})
    try:
        yield
    finally:
        install(originals)
