"""Finds private C++ names that could change the meaning of another file in the same batch.

The files of a folder are compiled together (see `cmake/BuildSpeed.cmake`), so what one declares in
its unnamed namespace is seen by the others. The compiler reports a name that is defined twice. It
says nothing if a private function overloads another file's, or hides one from a header.
"""

import re
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FOLDERS = ["include", "src", "python/bindings"]

# These rely on clang-format, which starts only what is at namespace scope in the first column.
FUNCTION = re.compile(r"^[A-Za-z\[][^=(\n]*?[ *&>](\w+)\(", re.M)
CONSTANT = re.compile(r"^(?:inline )?constexpr [^=(\n]*?\b(k[A-Z]\w*)", re.M)


def code_of(path: Path) -> str:
    """The text without strings and comments, but for the one that ends an unnamed namespace."""
    text = re.sub(r"^\}  // namespace$", "@", path.read_text(), flags=re.M)
    return re.sub(r'"(?:\\.|[^"\\\n])*"|//.*', "", text)


def declared_in(code: str) -> set[str]:
    return {*FUNCTION.findall(code), *CONSTANT.findall(code)}


def private_names(code: str) -> set[str]:
    return declared_in("\n".join(re.findall(r"^namespace \{$(.*?)^@", code, re.M | re.S)))


def find_clashes() -> list[str]:
    paths = sorted(path for folder in FOLDERS for path in (ROOT / folder).rglob("*"))
    public = declared_in("\n".join(code_of(path) for path in paths if path.suffix == ".h"))
    sources = {path: code_of(path) for path in paths if path.suffix == ".cpp"}
    private = {path: private_names(code) for path, code in sources.items()}

    def is_affected(other: Path, name: str) -> bool:
        is_used = name in public and re.search(rf"(?<![\w.>:]){name}\b", sources[other])
        return name in private[other] or bool(is_used)

    return [
        f"{path.relative_to(ROOT)}: rename the private `{name}`, which {other.name} would see"
        for path, names in private.items()
        for name in sorted(names)
        for other in sources
        if other != path and other.parent == path.parent and is_affected(other, name)
    ]


if __name__ == "__main__":
    sys.exit("\n".join(find_clashes()) or None)
