"""The built-in tests of failure for FX graphs."""

import dataclasses
import inspect
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import fx

from fuseline import _torch_private as private
from fuseline._core import ASSERT_NO_NAN, PRINT_RESULTS, Case, Graph, InvalidProgram
from fuseline._minifier.failures import Fails
from fuseline.fx import _accuracy
from fuseline.fx._script import import_line

_NAMES = ("mismatch", "nan", "exception", "crash", "hang")

_UNNAMED_BACKEND = """if "backend" not in globals():
    print(forward(*make_inputs()))
    print("This is eager's result. To see the failure, define `backend` in this script.")
else:
"""


def _import_root(module: ModuleType) -> str:
    """The folder from which the module is imported."""
    path = Path(module.__file__ or "").absolute()
    return str(path.parents[module.__name__.count(".") + (path.stem == "__init__")])


@dataclasses.dataclass(frozen=True)
class differs_from_eager:
    """A test of failure: a `torch.compile` backend raises, or gives other results than eager.

    Floats are judged against a run in float64, so rounding is no failure. Gradients count too.
    With `dynamic`, the backend gets symbolic sizes. It takes a `GraphModule` or a `Graph`.
    """

    backend: Any
    dynamic: bool = False

    worker_modules = ("torch._dynamo",)

    def __post_init__(self) -> None:
        private.lookup_backend(self.backend)

    def __call__(self, program: fx.GraphModule | Graph, inputs: Sequence[Any]) -> str | None:
        if isinstance(program, Graph):
            inputs = [torch.as_tensor(x) if hasattr(x, "dtype") else x for x in inputs]
            scope: dict[str, Any] = {"torch": torch, "inf": torch.inf, "nan": torch.nan}
            exec(Case(program, tuple(inputs)).to_python(), scope)
            try:
                program = _accuracy.traced(scope["forward"], inputs)
            except Exception:
                return None  # There is nothing to compare with.
        return _accuracy.backend_difference(program, inputs, self.backend, self.dynamic)

    def script_parts(self, module: str) -> tuple[str, str, str]:
        """What a script defines and runs to show the failure of `module`, and what it prints."""
        source = inspect.getsource(_accuracy)
        definitions = "\n\n" + source[source.index("import copy") :]
        arguments = f"{module}, make_inputs(), backend, dynamic={self.dynamic}"
        main = f"assert not (found := backend_difference({arguments})), found\n"
        if isinstance(self.backend, str):
            return definitions, f"backend = {self.backend!r}\n{main}", "backend_difference"
        if line := import_line(self.backend, "backend"):
            home = _import_root(sys.modules[self.backend.__module__])
            main = f"import sys\nsys.path.append({home!r})\n{line}\n{main}"
            return definitions, main, "backend_difference"
        return definitions, f"{_UNNAMED_BACKEND}    {main}", ""


def _has_nan(value: object) -> bool:
    leaves = private.pytree.tree_leaves(value)
    return any(isinstance(x, torch.Tensor) and bool(x.isnan().any()) for x in leaves)


class _NanFinder(fx.Interpreter):
    found: fx.Node | None = None

    def run_node(self, node: fx.Node) -> Any:
        result = super().run_node(node)
        if self.found is None and _has_nan(result):
            self.found = node
        return result


@dataclasses.dataclass(frozen=True)
class _InEager:
    """Runs the module in PyTorch, and looks for a NaN, an exception, or leaves it to its worker."""

    name: str

    def __call__(self, module: fx.GraphModule, inputs: Sequence[Any]) -> str | None:
        finder = _NanFinder(module)
        try:
            finder.run(*inputs) if self.name == "nan" else module(*inputs)
        except Exception:
            if self.name == "exception":
                raise
        node = finder.found
        if node is None or node.op in ("placeholder", "get_attr"):
            return None
        return f"the first NaN comes from {getattr(node.target, '__name__', node.target)}"

    def script_parts(self, module: str) -> tuple[str, str, str]:
        if self.name == "nan":
            return "", ASSERT_NO_NAN, "AssertionError"
        return "", PRINT_RESULTS, ", in forward" if self.name == "exception" else self.name


def built_in(name: str) -> Fails:
    """The test of this name, as `fuseline.minify` knows them."""
    if name == "mismatch":
        return differs_from_eager("fuseline")
    if name not in _NAMES:
        raise InvalidProgram(
            f"there is no test {name!r}; the built-in ones are: {', '.join(_NAMES)}"
        )
    return _InEager(name)
