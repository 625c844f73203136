"""What a recording needs to know of one of PyTorch's operators."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from fuseline import _torch_private as private
from fuseline._aten import ATEN_CODES, is_known
from fuseline._operator_effects import attributes_of, written_parameters

# The signs of eigenvectors and singular vectors are arbitrary, and Fuseline's are not LAPACK's. For
# fewer matrices than this, there is too little to gain by differing from eager.
_LEAST_BATCH_WITH_OWN_SIGNS = 16
_WITH_VECTORS = "aten::linalg_eigh", "aten::linalg_svd"
_PERHAPS_WITH_VECTORS = "aten::_linalg_eigh", "aten::_linalg_svd"


def tensors_in(argument: Any) -> list[torch.Tensor]:
    """The tensors that an argument of an operator is, or has in its lists."""
    if isinstance(argument, list | tuple):
        return [tensor for item in argument for tensor in tensors_in(item)]
    return [argument] if isinstance(argument, torch.Tensor) else []


class Operator:
    def __init__(self, op: Any) -> None:
        schema, name = private.schema_of(op), op.name()
        self.op, self.kind, self.results = op, schema.name, len(schema.returns)
        self.run: Callable[..., Any] = op
        self._parameters = [(each.name, each.default_value) for each in schema.arguments]
        self.is_known = is_known(name)
        self.is_random = torch.Tag.nondeterministic_seeded in op.tags
        self.resizes = torch.Tag.inplace_view in op.tags
        self.makes_tensors = any("Tensor" in str(result.type) for result in schema.returns)
        self.may_alias = any(result.alias_info for result in schema.returns)
        self.counts_from_storage = [name for name, _ in self._parameters[-1:]] == ["storage_offset"]
        self.sees_storage = self.counts_from_storage or self.kind == "aten::storage_offset"
        self.is_composite = self._has_kernel("CompositeImplicitAutograd")
        self.is_aten = name.startswith(("aten::", "prims::"))

    def _has_kernel(self, key: str) -> bool:
        name = self.op.name()
        return bool(private.has_kernel(name) and private.has_kernel_for_key(name, key))

    @functools.cached_property
    def is_autocast(self) -> bool:
        return self._has_kernel("AutocastCPU")

    @property
    def has_fixed_sizes(self) -> bool:
        """Whether the sizes of its results are known to follow from those of its arguments."""
        tags, words = self.op.tags, ("unique", "pack", "sparse", "nested", "lstsq")
        if torch.Tag.dynamic_output_shape in tags or any(word in self.kind for word in words):
            return False
        is_simple = torch.Tag.pointwise in tags or (self.may_alias and len(self._parameters) == 1)
        return self.is_aten and (is_simple or not self.is_known)

    def in_order(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """A value for each parameter."""
        rest = self._parameters[len(args) :]
        return [*args, *(kwargs.get(name, default) for name, default in rest)]

    def as_result(self, results: list[Any]) -> Any:
        """What a call returns, given a value for each result."""
        return results[0] if self.results == 1 else tuple(results) or None

    def written(self, values: list[Any]) -> list[torch.Tensor]:
        """The tensors that a call with these values, which are in order, may write."""
        named = {name: value for (name, _), value in zip(self._parameters, values, strict=True)}
        targets = [named[name] for name in written_parameters(self.op, named)]
        return tensors_in(targets)

    def draws(self, values: list[Any]) -> bool:
        """Whether a call with these values, which are in order, takes random numbers."""
        named = {name: value for (name, _), value in zip(self._parameters, values, strict=True)}
        switches = "train", "training", "p", "dropout", "dropout_p"
        is_off = any(isinstance(named.get(x), int | float) and not named[x] for x in switches)
        return self.is_random and not is_off

    def prefers_lapack(self, values: list[Any]) -> bool:
        """Whether a call with these values, which are in order, should keep eager's signs."""
        if self.kind in _WITH_VECTORS or (self.kind in _PERHAPS_WITH_VECTORS and values[2]):
            return bool(math.prod(values[0].shape[:-2]) < _LEAST_BATCH_WITH_OWN_SIGNS)
        return False

    def foreign_attributes(self, values: list[Any]) -> dict[str, Any]:
        """The attributes of a node that is to run in PyTorch."""
        named = {name: value for (name, _), value in zip(self._parameters, values, strict=True)}
        attributes = attributes_of(self.op, named)
        overload = private.schema_of(self.op).overload_name
        return {"overload": overload, **attributes, **({"foreign": 1} if self.is_known else {})}

    @functools.cached_property
    def decompositions(self) -> list[Callable[..., Any]]:
        """PyTorch's ways to write it in terms of other operators. Eager's own comes first."""
        ways: list[Callable[..., Any]] = []
        if self.is_composite:
            ways.append(functools.partial(private.run_composite, self.op))
        if not self.is_known and self.op in _decompositions():
            ways.append(_decompositions()[self.op])
        return ways


@functools.cache
def _decompositions() -> dict[Any, Any]:
    return {**private.decomposition_table}


operator_for = functools.cache(Operator)


def node_settings() -> dict[str, int]:
    """The attributes of a node that stand for PyTorch's present settings."""
    dtype = torch.get_default_dtype()
    return {} if dtype == torch.float32 else {"default_dtype": ATEN_CODES[dtype]}
