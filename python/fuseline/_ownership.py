"""Notices when a program is all that holds its module, so that the user's weights can be freed.

Later captures need the very objects of the module, since hooks, closures and containers may refer
to them. So the module is never copied. Its reference count says when to look at who holds it.
"""

import collections
import gc
import sys
import types
import weakref
from typing import Any, Protocol

import torch

_MOST_OBJECTS = 1 << 20


class Holder(Protocol):
    def free_dropped_weights(self, after_full_collection: bool) -> None: ...


_holders: "weakref.WeakSet[Holder]" = weakref.WeakSet()

# It is not None within a region of `torch.compile`, where Dynamo would trace the search.
frame_evaluator = torch._C._dynamo.eval_frame.get_eval_frame_callback


def _after_collection(phase: str, info: dict[str, int]) -> None:
    if phase == "stop":
        for holder in list(_holders):
            holder.free_dropped_weights(info["generation"] == 2)


def ask_after_collections(holder: Holder) -> None:
    if _after_collection not in gc.callbacks:
        gc.callbacks.append(_after_collection)
    _holders.add(holder)


def _referents(value: object) -> list[Any]:
    """It leaves out the ways to the rest of the process. What lies there counts as shared."""
    if type(value) is types.FunctionType:
        return [value.__closure__]
    is_opaque = issubclass(type(value), (type, types.ModuleType, torch.Tensor))
    return [] if is_opaque else gc.get_referents(value)


def _reachable(root: object) -> tuple[dict[int, Any], dict[int, list[int]]]:
    """The objects by their ids, and for each the ids of those that it refers to."""
    objects, children = {id(root): root}, {}
    pending = [id(root)]
    while pending and len(objects) < _MOST_OBJECTS:
        key = pending.pop()
        found = _referents(objects[key])
        children[key] = [*map(id, found)]
        new = {id(child): child for child in found if id(child) not in objects}
        objects.update(new)
        pending.extend(new)
    return objects, children


def owned_by(root: object) -> list[Any]:
    """What can be reached through `root` alone, found as the garbage collector finds garbage."""
    objects, children = _reachable(root)
    inner = collections.Counter(child for some in children.values() for child in some)

    # An object that nothing else holds shows how many references the search itself adds.
    objects[0] = object()
    counts = dict(zip(objects, [*map(sys.getrefcount, objects.values())], strict=True))
    pending = [key for key in objects if counts[key] - counts[0] > inner[key] and key != id(root)]
    shared = set(pending)
    while pending:
        reached = set(children.get(pending.pop(), ())) - shared
        shared |= reached
        pending.extend(reached)
    return [value for key, value in objects.items() if key not in shared]
