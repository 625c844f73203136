"""A call of an accelerated module, in the form in which it is recorded and replayed."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from fuseline._capture.arguments import Call
from fuseline._capture.declarations import Size, Sizes, size_name


class Request:
    """An ordinary call. One that has a cache of keys and values is of a subclass."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs = args, kwargs

    def function(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        """What is recorded. It takes `args` and `kwargs`."""
        return forward

    def finish(self, result: Any) -> Any:
        """The caller's result, from that of `function`."""
        return result

    def expected_sizes(self, call: Call) -> Sizes:
        """Token ids and masks mean sequences, whose number and length will vary. So will those of
        the sequences of vectors that come with them."""
        tensors = {place: call.leaves[place] for place in call.tensors}
        if all(
            x.is_floating_point() or x.dtype == torch.uint8 or not x.ndim for x in tensors.values()
        ):
            return {}
        return {
            (place, dim): Size(size_name(call.names[place], dim))
            for place, tensor in tensors.items()
            for dim in range(tensor.ndim)
            if dim == 0 or not tensor.is_floating_point() or (dim, tensor.ndim) == (1, 3)
        }


def request_for(
    module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Request | str:
    """A text says why there is none."""
    if "transformers.cache_utils" in sys.modules:
        return _adapter()(module, args, kwargs)
    return Request(args, kwargs)


@functools.cache
def _adapter() -> Callable[..., Request | str]:
    from fuseline._accelerate import cache_requests

    return cache_requests.request_for
