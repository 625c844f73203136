"""Draws the leads in the tables of `race.py` as bars.

usage: chart.py TABLES.md CHART.svg
"""

import argparse
import html
import re
from pathlib import Path

LABELS, UNIT, ROW, TOP = 170, 110, 18, 34
LONGEST = 5  # A greater lead is cut off here, and keeps its number.


def read_groups(text: str) -> list[list[tuple[str, float]]]:
    """The name and the lead in each row, for each table that has a column of leads."""
    groups = []
    for table in re.findall(r"(?:^\|.*\n)+", text, re.MULTILINE):
        header, _, *rows = ([cell.strip() for cell in row.split("|")] for row in table.splitlines())
        titles = [title.lower() for title in header]
        if "lead" in titles:
            place = titles.index("lead")
            groups.append(
                [(row[1].replace("`", ""), float(row[place].rstrip("x"))) for row in rows]
            )
    return groups


def draw(groups: list[list[tuple[str, float]]]) -> str:
    shapes, y = [], TOP
    for group in groups:
        for name, lead in group:
            length = min(lead, LONGEST) * UNIT
            colour = "#2b6cb0" if lead >= 1 else "#c53030"
            shapes += [
                f'<text x="{LABELS - 8}" y="{y + 11}" text-anchor="end">{html.escape(name)}</text>',
                f'<rect x="{LABELS}" y="{y}" width="{length:.0f}" height="13" fill="{colour}"/>',
                f'<text x="{LABELS + max(length, UNIT) + 6:.0f}" y="{y + 11}">{lead:.2f}x</text>',
            ]
            y += ROW
        y += ROW // 2
    par = LABELS + UNIT
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{LABELS + LONGEST * UNIT + 60}" '
            f'height="{y}" font-family="sans-serif" font-size="12">',
            '<rect width="100%" height="100%" fill="white"/>',
            *shapes,
            f'<path d="M{par} {TOP - 8}V{y - 8}" stroke="#d69e2e" stroke-width="2"/>',
            f'<text x="{par}" y="{TOP - 14}" text-anchor="middle">the peer</text>',
            "</svg>\n",
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path)
    parser.add_argument("chart", type=Path)
    args = parser.parse_args()
    args.chart.write_text(draw(read_groups(args.tables.read_text())))


if __name__ == "__main__":
    main()
