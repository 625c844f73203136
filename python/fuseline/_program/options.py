"""What a program has been asked for."""

from __future__ import annotations

import fnmatch
from collections.abc import Iterable
from typing import NamedTuple

from fuseline._core import InvalidProgram

PRECISIONS = (None, "bfloat16", "int8", "int4")


class Options(NamedTuple):
    """Pickles hold these fields by their positions, so new ones go last."""

    threads: int | None = None
    strict: bool = False
    exact: bool = False
    precision: str | None = None
    keep_float32: tuple[str, ...] = ()

    def check(self) -> None:
        threads = self.threads
        if threads is not None and not (isinstance(threads, int) and 0 < threads < 2**31):
            raise InvalidProgram(f"threads must be a positive int or None, not {threads!r}")
        if not isinstance(self.precision, str | None) or self.precision not in PRECISIONS:
            raise InvalidProgram(
                f"the precision must be None, 'bfloat16', 'int8' or 'int4', not {self.precision!r}"
            )


def module_names(given: object) -> tuple[str, ...]:
    """The argument `keep_float32`, which may be a single name."""
    names = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if not all(isinstance(name, str) for name in names):
        raise InvalidProgram(f"keep_float32 must be names of modules, not {given!r}")
    return names


def require_modules(source: object, patterns: tuple[str, ...]) -> None:
    """A name that is misspelt would leave its module narrow without a word."""
    if not patterns or not hasattr(source, "named_modules"):
        return
    names = [name for name, _ in source.named_modules(remove_duplicate=False)]
    for pattern in patterns:
        if not fnmatch.filter(names, pattern):
            raise InvalidProgram(f"keep_float32 names {pattern!r}, but there is no such module")
