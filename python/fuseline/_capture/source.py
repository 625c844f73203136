"""A module or a function, with what all its recordings share."""

from collections.abc import Callable
from typing import Any

import torch

from fuseline import _torch_private as private
from fuseline._capture.arguments import Call, parameter_names
from fuseline._capture.copies import OwnCopy
from fuseline._capture.declarations import Declaration, Sizes
from fuseline._collector import without_collection
from fuseline._core import InvalidProgram


class Source:
    def __init__(
        self, code: Any, dynamic_shapes: object, threads: int | None, *, may_defer: bool = False
    ) -> None:
        """A module is copied, and so is one whose method `code` is."""
        exported = code if isinstance(code, torch.export.ExportedProgram) else None
        code = code if exported is None else exported.module()
        if not callable(code):
            raise InvalidProgram(f"cannot compile a value of type {type(code).__name__}")
        self.own = OwnCopy(threads)
        if isinstance(getattr(code, "__self__", code), torch.nn.Module):
            with without_collection():
                self.own.copy_module(code, may_defer=may_defer)
        self.function: Callable[..., Any] = self.own.root if self.own.root is not None else code
        self._parameters = parameter_names(self._forward)

        self.dynamic_shapes = dynamic_shapes
        self.declaration: Declaration | None = None
        if dynamic_shapes is None:
            self.declaration = self._declared_by(exported or code)

        # Whether it is known to read and change nothing but tensors, as a graph from Dynamo is.
        self.is_trusted = False
        self.takes_derivatives = False  # Whether any call of it so far has.

    def copy(self) -> "Source":
        """It has its own copy of the module, as that is now."""
        leases = self.own.leases()
        made = Source(self.function, self.dynamic_shapes, self.own.threads)
        made.declaration = self.declaration
        del leases
        return made

    @property
    def _forward(self) -> Callable[..., Any]:
        function = self.function
        return function.forward if isinstance(function, torch.nn.Module) else function

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        return Call(self._parameters, args, kwargs)

    def declared_sizes(self, call: Call) -> Sizes:
        """`dynamic_shapes` has the structure of the first call, and names in the later ones."""
        if self.declaration is None:
            self.declaration = Declaration.of_shapes(self.dynamic_shapes, self._forward, call)
            self.dynamic_shapes = None
        return self.declaration.sizes_of(call)

    def _declared_by(self, code: object) -> Declaration:
        """The symbolic sizes of an exported program's inputs, or of a graph from Dynamo."""
        if isinstance(code, torch.export.ExportedProgram):
            nodes = code.graph.find_nodes(op="placeholder")
            values = [
                node.meta.get("val")
                for node, spec in zip(nodes, code.graph_signature.input_specs, strict=True)
                if spec.kind.name == "USER_INPUT"
            ]
            call = self.call(*private.pytree.tree_unflatten(values, code.call_spec.in_spec))
            return Declaration.of_examples(call, code.range_constraints)
        if isinstance(code, torch.fx.GraphModule):
            nodes = code.graph.find_nodes(op="placeholder")
            examples = tuple(node.meta.get("example_value") for node in nodes)
            return Declaration.of_examples(self.call(examples, {}), {})
        return Declaration({})
