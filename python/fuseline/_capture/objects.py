"""Which of Python's objects are nothing but their attributes."""

import types
from typing import Any

import torch

# Objects of these modules belong to the workings of Python or PyTorch, and are not looked into.
_MACHINERY = (
    *("abc.", "asyncio.", "concurrent.", "importlib.", "logging.", "multiprocessing.", "re."),
    *("threading.", "typing.", "dataclasses.", "_pytest.", "fuseline."),
    *("torch._", "torch.fx.graph.", "torch.fx.node.", "torch.utils._", "torch.backends."),
)


def is_machinery(kind: type) -> bool:
    if issubclass(kind, torch.nn.Module):
        return False
    return f"{kind.__module__}.".startswith(_MACHINERY)


def slots_of(kind: type) -> dict[str, Any]:
    """The descriptor of each attribute that lies outside an object's `__dict__`."""
    if not hasattr(kind, "__slots__"):
        return {}
    return {
        name: member
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    }


def dict_of(value: object) -> dict[str, Any] | None:
    """The `__dict__` of an object, found without running any code of its class."""
    try:
        found = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return None
    return found if isinstance(found, dict) else None


def attributes_of(value: object) -> dict[str, Any]:
    slots = {name: getattr(value, name) for name in slots_of(type(value)) if hasattr(value, name)}
    return {**(dict_of(value) or {}), **slots}


def is_record(value: object) -> bool:
    """Whether an argument is data, such as a dataclass, as against a module or a function."""
    kind = type(value)
    is_plain = kind.__new__ in (object.__new__, types.SimpleNamespace.__new__)
    return is_plain and not is_machinery(kind) and not isinstance(value, torch.nn.Module)
