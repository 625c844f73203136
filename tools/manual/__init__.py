"""Writes the parts of the manual that follow from the compiler and from `bench/results.json`.

A page marks each such part with a comment that says what it is, and with one that ends it:

    <!-- table: models -->...<!-- end -->

`FILLERS` has the kinds. The words after the colon, parted by semicolons, are their arguments.
"""

import re
from collections.abc import Callable
from pathlib import Path

from manual import charts, figures, operators, stages

ROOT = Path(__file__).resolve().parents[2]
PART = re.compile(r"(<!-- ([a-z ]+?)(?:: (.*?))? -->)(.*?)(<!-- end -->)", re.S)

FILLERS: dict[str, Callable[..., str]] = {
    "table": figures.table,
    "figure": figures.figure,
    "processor": figures.processor,
    "slower": figures.slower_cases,
    "operators": operators.listing,
    "stage": stages.printed,
    "machine stage": stages.printed,
}


def pages() -> list[Path]:
    return sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


def filled(text: str, keeps: tuple[str, ...]) -> str:
    def fill(part: re.Match[str]) -> str:
        start, kind, arguments, old, end = part.groups()
        words = arguments.split("; ") if arguments else []
        return start + (old if kind in keeps else FILLERS[kind](*words)) + end

    return PART.sub(fill, text)


def current_files(keeps: tuple[str, ...] = ()) -> dict[Path, str]:
    """What each page and chart should hold. The parts of the kinds in `keeps` stay as they are."""
    files = {page: filled(page.read_text(), keeps) for page in pages()}
    return files | {ROOT / "docs" / name: text for name, text in charts.all_charts().items()}
