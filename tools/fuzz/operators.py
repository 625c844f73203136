"""Fuseline's operator table, with PyTorch's function for each entry."""

import functools
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from fuseline import _core

# What PyTorch raises when it does not take an operator's arguments.
REFUSALS = (RuntimeError, IndexError, ValueError, TypeError, OverflowError, MemoryError)

# Only autograd, or a function that has checked their arguments, calls these. So their kernels check
# little, and may crash on random arguments.
_TRUSTING = re.compile(
    "_backward|_for_cpu|_batch_norm|native_group_norm|_weight_norm|_fused_rms_norm|_embedding_bag"
    "|_no_grad_|::__(upsample|interpolate)|_attention_math|_multi_head|_encoder_layer|_with_noise"
    "|_masked_softmax|_trilinear$|_euclidean_dist|dist_forward|ctc_loss|_pad_circular|mkldnn_"
    "|::(lstm|gru|rnn_tanh|rnn_relu)$"
)

# Python cannot call TorchScript's operators whose schemas have type variables.
_ON_ANY_TYPE = {
    "aten::__getitem__.t": list.__getitem__,
    "aten::__is__": lambda a, b: a is b,
    "aten::__isnot__": lambda a, b: a is not b,
    "prim::unchecked_cast": lambda x: x,
    "aten::add.t": list.__add__,
    "aten::len.t": len,
    "aten::mul.left_t": lambda items, count: items * count,
    "aten::mul.right_": lambda count, items: items * count,
}


class Operator:
    """One overload. Calling it runs PyTorch's."""

    def __init__(self, text: str, traits: set[str]) -> None:
        self.name = text.partition("(")[0]
        self.schema: Any = torch._C.parse_schema(text)
        self.kind: str = self.schema.name
        self.stem = self.kind.partition("::")[2].strip("_")  # The same for the in-place form.
        self.parameters: list[Any] = self.schema.arguments
        effects: Any = torch._C._SchemaInfo(self.schema)  # It knows that a batch norm may write.
        self.written = [
            i for i, each in enumerate(self.parameters) if effects.is_mutable(each.name)
        ]
        self.is_view = not self.written and any(result.alias_info for result in self.schema.returns)
        self.is_random = "random" in traits
        self.resizes = "resizes" in traits
        self._positional = sum(not parameter.kwarg_only for parameter in self.parameters)
        self._keywords = [parameter.name for parameter in self.parameters[self._positional :]]

        found: Any = torch._C._get_operation_overload(self.kind, self.schema.overload_name)
        function, _, tags = found or (None, None, ())
        self._function: Any = _ON_ANY_TYPE.get(self.name, function)
        self.takes_numbers = all(str(parameter.type) == "number" for parameter in self.parameters)
        self.is_in_pytorch = found is not None
        self.is_elementwise = "elementwise" in traits or torch.Tag.pointwise in tags

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        """The results for `arguments`, which are in the schema's order."""
        keywords = dict(zip(self._keywords, arguments[self._positional :], strict=False))
        function = self._function
        if self.takes_numbers:
            function = _for_numbers(self.kind, tuple(map(type, arguments))) or function
        result = function(*arguments[: self._positional], **keywords)
        return [result] if len(self.schema.returns) == 1 else list(result or ())

    def named(self, arguments: Sequence[Any]) -> dict[str, Any]:
        """The arguments by the names of their parameters."""
        return {p.name: item for p, item in zip(self.parameters, arguments, strict=False)}


@functools.cache
def _for_numbers(kind: str, types: tuple[type, ...]) -> Any:
    """TorchScript has an overload for ints and one for floats where the table has `Scalar`."""
    for schema in torch._C._jit_get_schemas_for_operator(kind):
        if [str(parameter.type) for parameter in schema.arguments] == [t.__name__ for t in types]:
            return torch._C._get_operation_overload(kind, schema.overload_name)[0]
    return None


@functools.cache
def table() -> dict[str, Operator]:
    """Every operator but the primitives, by the text of its schema."""
    schemas = _core.schemas().items()
    # Eager lacks the primitives, and has PT2E's operators only once their module is imported.
    foreign = "fl::", "quantized_decomposed::"
    return {
        text: Operator(text, traits) for text, traits in schemas if not text.startswith(foreign)
    }


def _is_for_scripts(operator: Operator) -> bool:
    """Strings, lists of any type and modes have tests of their own."""
    first = str(operator.parameters[0].type)
    is_generic = first in ("str", "t", "List[t]", "Optional[t]", "Device")
    return (is_generic and operator.name not in _ON_ANY_TYPE) or operator.stem == "rangelist"


@functools.cache
def candidates() -> list[Operator]:
    """The operators that PyTorch can judge, and whose schemas say what they take and give."""
    return [
        operator
        for text, operator in table().items()
        if operator.is_in_pytorch and operator.parameters and operator.schema.returns
        if "..." not in text and "Any" not in text and not _is_for_scripts(operator)
        if not _TRUSTING.search(operator.schema.name)
        if all(str(operator.parameters[index].type) != "List[t]" for index in operator.written)
    ]


@functools.cache
def groups() -> dict[str, list[Operator]]:
    """The candidates by their sort, so that the many element-wise ones do not crowd out others."""
    found = defaultdict(list)
    for operator in candidates():
        found[_group_of(operator)].append(operator)
    return dict(found)


def _group_of(operator: Operator) -> str:
    types = [str(parameter.type) for parameter in operator.parameters]
    tensors = sum(1 + ("List" in name) for name in types if "Tensor" in name)
    if "Tensor" not in str(operator.schema.returns[0].type):
        return "number"
    if operator.is_random:
        return "random"
    if operator.written:
        return "element-wise write" if operator.is_elementwise else "write"
    if operator.is_view:
        return "view"
    if operator.is_elementwise:
        return "element-wise"
    if any(parameter.name == "pin_memory" for parameter in operator.parameters):
        return "factory"
    return "of several tensors" if tensors > 1 else "of one tensor"
