"""The tables that benchmarks print, and the one file from which the docs take their figures.

A table is always printed, row by row. If the variable `RESULTS` names a file, as it does under
`make bench`, a finished table also replaces its earlier self there, with the command, the processor
and the versions that gave it.
"""

import importlib.metadata
import json
import os
import re
import shlex
import statistics
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
FILE = ROOT / "bench/results.json"

Cell = float | str | None
Rows = dict[str, dict[str, Cell]]

# A column whose name has one of these holds ratios.
RATIO_WORDS = ("Lead", "Speed-up")
EXTENSIONS = {"avx2": "AVX2", "avx512f": "AVX-512", "avx512_vnni": "VNNI", "avx_vnni": "VNNI"}
EXTENSIONS |= {"avx512_bf16": "BF16", "amx_tile": "AMX"}


def text_of(cell: Cell, column: str) -> str:
    """A measured number has three digits. A count and a text stay as they are."""
    if not isinstance(cell, float):
        return "" if cell is None else f"{cell:,}" if isinstance(cell, int) else cell
    rounded = f"{cell:.2e}"
    decimals = max(2 - int(rounded.partition("e")[2]), 0)
    unit = "x" if any(word in column for word in RATIO_WORDS) else ""
    return f"{float(rounded):,.{decimals}f}{unit}"


def line_of(cells: list[str]) -> str:
    return "| " + " | ".join(cells) + " |"


def header_of(corner: str, columns: list[str]) -> str:
    return f"{line_of([corner, *columns])}\n|---|{'--:|' * len(columns)}"


def row_of(label: str, cells: dict[str, Cell]) -> str:
    return line_of([label, *(text_of(cell, column) for column, cell in cells.items())])


def numbers_in(rows: Rows, column: str) -> list[float]:
    return [cell for row in rows.values() if isinstance(cell := row[column], float)]


def processor() -> str:
    """A virtual machine may hide the model's name, so its numbers and extensions follow."""
    text = Path("/proc/cpuinfo").read_text()
    facts = dict(re.findall(r"^(.*?)\s*: (.*)$", text, re.MULTILINE))
    flags = facts.get("flags", "").split()
    details = [f"{key} {facts[key]}" for key in ("cpu family", "model") if key in facts]
    details += dict.fromkeys(name for flag, name in EXTENSIONS.items() if flag in flags)
    name = facts.get("model name", os.uname().machine)
    return f"{len(os.sched_getaffinity(0))} cores of {name} ({', '.join(details)})"


def read(path: Path = FILE) -> dict[str, Any]:
    return json.loads(path.read_text()) if path.exists() else {}


class Table:
    """Use it in a `with` statement. `peers` are the packages whose versions matter to it."""

    def __init__(self, name: str, corner: str, peers: tuple[str, ...] = ()) -> None:
        self.name, self.corner, self.peers = name, corner, peers
        self.rows: Rows = {}

    def add(self, label: str, cells: dict[str, Cell]) -> None:
        if not self.rows:
            print(f"\n{header_of(self.corner, list(cells))}")
        self.rows[label] = cells
        print(row_of(label, cells), flush=True)

    def __enter__(self) -> "Table":
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if failure or not self.rows:
            return
        for column in next(iter(self.rows.values())):
            if "Lead" in column and len(leads := numbers_in(self.rows, column)) > 1:
                mean = text_of(statistics.geometric_mean(leads), column)
                print(f"{column}: {mean} in geometric mean, least {text_of(min(leads), column)}")
        if path := os.environ.get("RESULTS"):
            self._record(Path(path))

    def _record(self, path: Path) -> None:
        script = Path(sys.argv[0]).resolve().relative_to(ROOT)
        entry = {
            "command": shlex.join([str(script), *sys.argv[1:]]),
            "processor": processor(),
            "versions": {
                package: importlib.metadata.version(package).partition("+")[0]
                for package in ("torch", *self.peers)
            },
            "corner": self.corner,
            "rows": self.rows,
        }
        tables = dict(sorted({**read(path), self.name: entry}.items()))
        temporary = path.with_suffix(".tmp")
        temporary.write_text(json.dumps(tables, indent=1, ensure_ascii=False) + "\n")
        temporary.replace(path)
