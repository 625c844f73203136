"""`Program.profile` and `Program.explain`."""

from __future__ import annotations

import html
import os
from typing import TYPE_CHECKING, Any, TypeAlias

from fuseline import _core

if TYPE_CHECKING:
    from fuseline._regions import Regions

# What would run a call: one compiled graph with its arguments, or regions and PyTorch in turn.
_Prepared: TypeAlias = "tuple[_core.Compiled, tuple[Any, ...]] | Regions"


class Report(str):
    """The HTML of a page that needs no other file. A notebook shows it in a frame."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the page to a file."""
        _core.write_file(path, self)

    def __repr__(self) -> str:
        return f"<Report of {len(self)} characters; save() it and open the file in a browser>"

    def _repr_html_(self) -> str:
        return f'<iframe srcdoc="{html.escape(self)}" width="100%" height="700"></iframe>'


def profile(prepared: _Prepared, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _core.Profile:
    if isinstance(prepared, tuple):
        return _core.profile(*prepared, _core.PROFILE_SECONDS)
    from fuseline._region_profile import profile_regions

    return profile_regions(prepared, args, kwargs)


def explain(prepared: _Prepared, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Report:
    if isinstance(prepared, tuple):
        return Report(_core.explain(*prepared))
    from fuseline._region_profile import explain_regions

    return Report(explain_regions(prepared, args, kwargs))
