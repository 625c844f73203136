"""Tables and single figures from the results of the benchmarks."""

import statistics

import results

SUMMARIES = {"mean": statistics.geometric_mean, "least": min, "most": max}
TITLES = {"torch": "PyTorch", "onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"}


def rows_of(name: str) -> results.Rows:
    return results.read()[name]["rows"]


def processor(name: str) -> str:
    return results.read()[name]["processor"]


def table(name: str) -> str:
    entry = results.read()[name]
    header = results.header_of(entry["corner"], list(next(iter(entry["rows"].values()))))
    rows = "\n".join(results.row_of(label, cells) for label, cells in entry["rows"].items())
    versions = ", ".join(
        f"{TITLES.get(key, key)} {each}" for key, each in entry["versions"].items()
    )
    return (
        f"\n\n{header}\n{rows}\n\n*`{entry['command']}` on {entry['processor']}; {versions}.*\n\n"
    )


def number(name: str, column: str, which: str) -> float:
    """`which` is a row, a summary of the whole column, or `ROW / ROW` for a ratio."""
    rows = rows_of(name)
    if which in SUMMARIES:
        return SUMMARIES[which](results.numbers_in(rows, column))
    above, _, below = which.partition(" / ")
    return rows[above][column] / rows[below][column] if below else rows[above][column]


def figure(name: str, column: str, which: str) -> str:
    return results.text_of(number(name, column, which), "Lead" if " / " in which else column)


def slower_cases(name: str) -> str:
    """The cases of a sweep in which eager PyTorch is faster, the worst first."""
    leads = [
        (lead, f"{label} ({column.removeprefix('Lead, ')})")
        for label, cells in rows_of(name).items()
        for column, lead in cells.items()
        if column.startswith("Lead") and lead < 1
    ]
    cases = (f"{case} {results.text_of(lead, 'Lead')}" for lead, case in sorted(leads))
    return ", ".join(cases) or "none"
