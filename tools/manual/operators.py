"""The list of operators, by the files that declare them."""

import re
from collections import defaultdict

from fuseline import _core


def listing() -> str:
    families: dict[str, set[str]] = defaultdict(set)
    for schema, family in _core.families().items():
        name = re.split(r"[.(]", schema)[0].removeprefix("aten::")
        if not name.startswith("fl::"):
            families[family].add(name)
    known = set().union(*families.values())

    def is_in_place_form(name: str) -> bool:
        functional = name.replace("__i", "__", 1) if name.endswith("__") else name.removesuffix("_")
        return functional != name and functional in known

    folders: dict[str, list[str]] = defaultdict(list)
    for family in sorted(families, key=lambda family: ("/" not in family, family)):
        folder, _, file = family.rpartition("/")
        names = sorted(families[family], key=lambda name: (name.strip("_").lower(), name))
        listed = " ".join(f"`{name}`" for name in names if not is_in_place_form(name))
        folders[folder].append(f"| `{file}.cpp` | {listed} |\n")
    return (
        "".join(
            f"\n\n## {f'`{folder}/`' if folder else 'Other names for those'}\n\n"
            f"| File | Operators |\n|---|---|\n{''.join(rows)}".rstrip("\n")
            for folder, rows in folders.items()
        )
        + "\n\n"
    )
