"""What `Program.explain` returns."""

from __future__ import annotations

import html
import os

from fuseline import _core


class Report(str):
    """The HTML of a page that needs no other file. A notebook shows it in a frame."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the page to a file."""
        _core.write_file(path, self)

    def __repr__(self) -> str:
        return f"<Report of {len(self)} characters; save() it and open the file in a browser>"

    def _repr_html_(self) -> str:
        return f'<iframe srcdoc="{html.escape(self)}" width="100%" height="700"></iframe>'
