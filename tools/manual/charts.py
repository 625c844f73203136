"""Bar charts of Fuseline's leads over its peers."""

import html

from manual.figures import number, rows_of
from results import text_of

UNIT, ROW, TOP = 90, 18, 34
LONGEST = 5  # A greater lead is cut off here, and keeps its number.

Group = dict[str, float]

# Each bar of the README's chart, with the arguments of its figure.
OVERVIEW = [
    {
        "Tiny models, against the fastest of five peers": ("small", "Lead", "mean"),
        "Fused chains, against the same": ("fused", "Lead", "mean"),
        "Whole models, against the same": ("models", "Lead", "mean"),
    },
    {
        "Whole models in int8, against ONNX Runtime or OpenVINO": ("precision", "Lead", "mean"),
        "A prompt in int8, against llama.cpp Q8_0": (
            "decode",
            "Prompt",
            "Fuseline int8 / llama.cpp Q8_0",
        ),
        "Decoding in int8, against llama.cpp Q8_0": (
            "decode",
            "Decoding",
            "Fuseline int8 / llama.cpp Q8_0",
        ),
        "Decoding in int4, against llama.cpp Q4_0": (
            "decode",
            "Decoding",
            "Fuseline int4 / llama.cpp Q4_0",
        ),
    },
]


def draw(groups: list[Group], label_width: int) -> str:
    shapes, y = [], TOP
    for group in groups:
        for name, lead in group.items():
            length = min(lead, LONGEST) * UNIT
            colour = "#2b6cb0" if lead >= 1 else "#c53030"
            end = label_width + max(length, UNIT) + 6
            shapes += [
                f'<text x="{label_width - 8}" y="{y + 11}" text-anchor="end">'
                f"{html.escape(name)}</text>",
                f'<rect x="{label_width}" y="{y}" width="{length:.0f}" height="13" '
                f'fill="{colour}"/>',
                f'<text x="{end:.0f}" y="{y + 11}">{text_of(lead, "Lead")}</text>',
            ]
            y += ROW
        y += ROW // 2
    par, width = label_width + UNIT, label_width + LONGEST * UNIT + 60
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {y}" width="{width}" '
            f'height="{y}" font-family="sans-serif" font-size="12">',
            '<rect width="100%" height="100%" fill="white"/>',
            *shapes,
            f'<path d="M{par} {TOP - 8}V{y - 8}" stroke="#d69e2e" stroke-width="2"/>',
            f'<text x="{par}" y="{TOP - 14}" text-anchor="middle">the peer\'s speed</text>',
            "</svg>\n",
        ]
    )


def all_charts() -> dict[str, str]:
    overview = [{name: number(*figure) for name, figure in group.items()} for group in OVERVIEW]
    workloads = [
        {label.strip("`"): cells["Lead"] for label, cells in rows_of(name).items()}
        for name in ("fused", "small", "models", "others")
    ]
    return {"overview.svg": draw(overview, 370), "leads.svg": draw(workloads, 150)}
