"""`accelerate`, `status` and `restore`, which work on a module in place."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, TypeVar

from fuseline._accelerate.report import Status
from fuseline._core import InvalidProgram
from fuseline._program.options import Options, module_names, require_modules

if TYPE_CHECKING:
    import torch

_Module = TypeVar("_Module", bound="torch.nn.Module")


def _require_module(module: object) -> None:
    if "torch" not in sys.modules or not isinstance(module, sys.modules["torch"].nn.Module):
        raise InvalidProgram(f"expected an nn.Module, not a value of type {type(module).__name__}")


def accelerate(
    module: _Module,
    *,
    precision: str | None = None,
    keep_float32: Iterable[str] = (),
    threads: int | None = None,
) -> _Module:
    """Has calls of `module` and of its submodules run as generated code, and returns `module`.

    Calls that need gradients, or that Fuseline cannot take, run in PyTorch. So do those whose code
    is still being compiled, unless a `precision` is given: such a call waits. The options are those
    of `compile`, and replace the ones of an earlier `accelerate`.
    """
    _require_module(module)
    options = Options(threads, precision=precision, keep_float32=module_names(keep_float32))
    options.check()
    require_modules(module, options.keep_float32)
    from fuseline._accelerate.forward import install
    from fuseline._accelerate.mapped_files import copy_mapped_tensors
    from fuseline._accelerate.shared import Shared

    copy_mapped_tensors(restore(module))
    install(module, "", Shared(module, options))
    return module


def restore(module: _Module) -> _Module:
    """Undoes `accelerate` for `module` and its submodules, and returns `module`."""
    _require_module(module)
    from fuseline._accelerate.forward import forwards_in

    for _, forward in forwards_in(module):
        forward.uninstall()
    return module


def status(module: torch.nn.Module) -> Status:
    """What has run where so far, in `module` and its submodules."""
    _require_module(module)
    from fuseline._accelerate.forward import forwards_in

    return Status(module, forwards_in(module))
