"""Writes the list in docs/operators.md from the operator table."""

import re
import textwrap
from collections import defaultdict
from pathlib import Path

from fuseline import _core

PAGE = Path(__file__).resolve().parents[1] / "docs" / "operators.md"
LIST = re.compile(r"(?<=<!-- Made by `make operators`. -->\n).*(?=<!-- End of the list. -->)", re.S)

# Each operator is under the first heading that one of its overloads suits. A pattern is matched
# against the schema, followed by the traits.
HEADINGS = {
    "Gradients": r"^[^(]*_backward",
    "Random": r"\brandom$",
    "Element-wise": r"\belementwise",
    "Views": r"-> Tensor\(a\)",
    "Factories": r"pin_memory=None.*-> Tensor ",
    "Products, layers, reductions, indexing and others": r"-> \(?Tensor",
    "Numbers and containers": r"",
}


def listing() -> str:
    overloads = defaultdict(list)
    for schema, traits in _core.schemas().items():
        name = re.split(r"[.(]", schema)[0]
        if not name.startswith("fl::"):
            overloads[name.removeprefix("aten::")].append(f"{schema} {' '.join(sorted(traits))}")

    def is_in_place_form(name: str) -> bool:
        functional = name.replace("__i", "__", 1) if name.endswith("__") else name.removesuffix("_")
        return functional != name and functional in overloads

    names = defaultdict(list)
    for name in sorted(overloads, key=lambda name: (name.strip("_").lower(), name)):
        suited = (
            heading
            for heading, pattern in HEADINGS.items()
            if any(re.search(pattern, overload) for overload in overloads[name])
        )
        if not is_in_place_form(name):
            names[next(suited)].append(f"`{name}`")
    sections = (
        f"\n### {heading}\n\n{textwrap.fill(' '.join(names[heading]), 100)}\n"
        for heading in sorted(names)
    )
    return "".join(sections) + "\n"


def current_page() -> str:
    page, count = LIST.subn(lambda _: listing(), PAGE.read_text())
    assert count == 1, f"{PAGE} has lost the marks around its list"
    return page


if __name__ == "__main__":
    PAGE.write_text(current_page())
