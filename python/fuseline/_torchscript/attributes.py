"""Finds which attributes of a scripted module its code changes."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from fuseline import _torch_private as private

_CONTAINERS = ("ListType", "DictType", "ClassType")


class Module(NamedTuple):
    module: Any
    path: str

    def path_of(self, name: str) -> str:
        return f"{self.path}.{name}" if self.path else name

    def get(self, name: str) -> Any:
        return self.module.getattr(name)


def _all_nodes(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from _all_nodes(inner)


def _writes_first(node: Any) -> bool:
    schema = node.schema()
    return "!" in schema and bool(private.parse_schema(schema).arguments[0].is_write)


def _holds_container(kind: Any) -> bool:
    return kind.kind() in _CONTAINERS or any(map(_holds_container, kind.containedTypes()))


class Attributes:
    """An attribute is a variable if it is assigned, or is a container that is changed.

    A tensor that is only written in place is none: it stays one memory.
    """

    def __init__(self, graph: Any, owner: Module | None) -> None:
        self._modules = {next(graph.inputs()).unique(): owner} if owner else {}
        self.variables: dict[str, tuple[Any, Any]] = {}  # The first value of each, and its type.
        declared: dict[str, Any] = {}
        for node in _all_nodes(graph) if owner else []:
            if node.kind() == "prim::GetAttr" and (module := self.module_of(node.input())):
                name = node.s("name")
                declared[module.path_of(name)] = node.output().type()
                if isinstance(module.get(name), private.CompiledModule):
                    self._modules[node.output().unique()] = Module(
                        module.get(name), module.path_of(name)
                    )
            elif node.kind() == "prim::SetAttr" and (module := self.module_of(node.inputsAt(0))):
                if not self._keeps_identity(module, node):
                    self._add(module, node.s("name"), node.inputsAt(1).type())
            elif (
                node.inputsSize() > 0
                and node.inputsAt(0).type().kind() in _CONTAINERS
                and (node.kind() == "prim::SetAttr" or _writes_first(node))
            ):
                self._add_sources(node.inputsAt(0))
        self.variables = {
            path: (value, declared.get(path, kind))
            for path, (value, kind) in self.variables.items()
        }

    def module_of(self, value: Any) -> Module | None:
        return self._modules.get(value.unique())

    def assigned_in(self, node: Any) -> list[str]:
        paths = {
            module.path_of(inner.s("name"))
            for block in (node.blocks() if self.variables else [])
            for inner in _all_nodes(block)
            if inner.kind() == "prim::SetAttr" and (module := self.module_of(inner.inputsAt(0)))
        }
        return sorted(paths & set(self.variables))

    def _add(self, module: Module, name: str, kind: Any) -> None:
        known = self.variables.get(module.path_of(name))
        value = module.get(name)
        # One that is never read has only the types of what is assigned to it.
        if (known and known[1] != kind) or (value is None and kind.kind() != "OptionalType"):
            kind = private.AnyType.get()
        self.variables[module.path_of(name)] = value, kind

    def _keeps_identity(self, module: Module, assignment: Any) -> bool:
        """`self.total += x` assigns the tensor that it has written."""
        node = assignment.inputsAt(1).node()
        while node.inputsSize() > 0 and node.kind() != "prim::GetAttr" and _writes_first(node):
            node = node.inputsAt(0).node()
        return bool(
            node.kind() == "prim::GetAttr"
            and self.module_of(node.input()) == module
            and node.s("name") == assignment.s("name")
        )

    def _add_sources(self, container: Any) -> None:
        """The attributes that `container` may be, or lie within."""
        pending, seen = [container], set()
        while pending:
            value = pending.pop()
            node = value.node()
            if value.unique() in seen or not _holds_container(value.type()):
                continue
            seen.add(value.unique())
            if node.kind() == "prim::GetAttr" and (module := self.module_of(node.input())):
                self._add(module, node.s("name"), value.type())
            elif node.kind() == "prim::Param":
                loop = node.owningBlock().owningNode()
                pending += [*loop.inputs(), *node.owningBlock().outputs()] if loop else []
            elif node.kind() not in ("aten::list", "aten::slice", "aten::add", "aten::copy") or any(
                map(_holds_container, value.type().containedTypes())
            ):
                pending += [
                    *node.inputs(),
                    *(x for block in node.blocks() for x in block.outputs()),
                ]
