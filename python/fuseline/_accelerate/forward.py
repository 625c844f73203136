"""The `forward` that an accelerated module has as an attribute, in front of that of its class."""

import collections
import operator
import threading
import types
from collections.abc import Callable
from typing import Any

import torch

from fuseline import _torch_private as private
from fuseline._accelerate.runner import Miss, ModuleRunner
from fuseline._accelerate.shared import Shared


class _Thread(threading.local):
    is_eager = False  # Whether the modules that it calls now stay in PyTorch.

    # Within a call that is made part by part, whether each part so far has been compiled.
    parts: list[bool] | None = None


_thread = _Thread()


class Forward:
    """To `inspect` and its like, it is the method that it stands in front of."""

    def __init__(self, module: torch.nn.Module, path: str, shared: Shared) -> None:
        self._module, self._path, self.shared = module, path, shared
        self.earlier: Callable[..., Any] | None = vars(module).get("forward")
        self._runner: ModuleRunner | None = None
        self.compiled_calls = self.eager_calls = 0  # Only calls from outside the module count.
        self.places = collections.Counter[str]()  # Where all calls have run, and why.
        vars(module).update(forward=self, __reduce_ex__=types.MethodType(_reduce_as_before, module))

    def uninstall(self) -> None:
        _remove_from(vars(self._module))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or _thread.is_eager or private.is_intercepted():
            return self.__wrapped__(*args, **kwargs)
        return self._run(args, kwargs)

    @private.hidden_from_dynamo
    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._runner is None:
            self._runner = ModuleRunner(self._module, self._path, self._as_before, self.shared)
        outcome = self._runner.call(args, kwargs)
        if not isinstance(outcome, Miss):
            self._count("compiled", [True])
            return outcome[0]

        outer, parts = _thread.parts, [] if outcome.splits else [False]
        if outcome.refused is not None:
            install(self._module, self._path, self.shared)  # Submodules may have been added.
        try:
            _thread.is_eager, _thread.parts = not outcome.splits, parts
            result = self._as_before(*args, **kwargs)
        except Exception:
            self._runner.excuse(outcome)
            raise
        finally:
            _thread.is_eager, _thread.parts = False, outer
        where = "part by part" if outcome.splits and parts else "in PyTorch"
        self._count(f"{where}, since {outcome.reason}", parts)
        return result

    def _as_before(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)

    def _count(self, place: str, parts: list[bool]) -> None:
        self.places[place] += 1
        if _thread.parts is not None:
            _thread.parts += parts
        elif parts and all(parts):
            self.compiled_calls += 1
        else:
            self.eager_calls += 1

    @property
    def __wrapped__(self) -> Any:
        if self.earlier is not None:
            return self.earlier
        kind = type(self._module)
        method = next(vars(base)["forward"] for base in kind.__mro__ if "forward" in vars(base))
        return method.__get__(self._module, kind) if hasattr(method, "__get__") else method

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> tuple[Any, ...]:
        """A class that copies its attributes by itself gets the plain method of its copy."""
        if self.earlier is not None:
            return operator.getitem, ([self.earlier], 0)
        return getattr, (self._module, "forward")


def install(root: torch.nn.Module, path: str, shared: Shared) -> None:
    """Accelerates `root`, and the modules within it that have parameters and are not yet."""
    for name, module in root.named_modules(prefix=path):
        is_worthwhile = module is root or next(module.parameters(), None) is not None
        is_script = any(kind.__name__ == "ScriptModule" for kind in type(module).__mro__)
        is_installed = "__reduce_ex__" in vars(module) and "forward" in vars(module)
        if is_worthwhile and not is_script and not is_installed:
            Forward(module, name, shared)


def forwards_in(root: torch.nn.Module) -> list[tuple[str, Forward]]:
    found = ((path, vars(module).get("forward")) for path, module in root.named_modules())
    return [(path, forward) for path, forward in found if isinstance(forward, Forward)]


def _remove_from(attributes: dict[str, Any]) -> None:
    del attributes["__reduce_ex__"]
    if isinstance(forward := attributes.get("forward"), Forward):
        del attributes["forward"]
        if forward.earlier is not None:
            attributes["forward"] = forward.earlier


def _reduce_as_before(module: torch.nn.Module, protocol: int) -> Any:
    """A copy or a pickle is of the plain module, so a saved file does not need Fuseline."""

    def plain(part: object) -> object:
        if isinstance(part, dict) and "__reduce_ex__" in part:
            _remove_from(part := dict(part))
        return part

    reduced: Any = type(module).__reduce_ex__(module, protocol)
    make, arguments, *rest = reduced
    return make, tuple(map(plain, arguments)), *map(plain, rest)
