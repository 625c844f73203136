"""Runs the snippets of one page in turn, in the present folder. usage: run_page.py PAGE

The tutorial and the guides must stand alone. A page of reference may use `surroundings`.
"""

import re
import subprocess
import sys
from pathlib import Path

import surroundings

# Commands that install or build Fuseline itself. `make check-install` runs those.
INSTALLING = re.compile(r"^(make|pip|apt-get|cmake) ", re.M)


def snippets_of(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.M | re.S)


def run(page):
    snippets = snippets_of(page)
    stands_alone = page.stem == "tutorial" or page.parent.name == "guides"
    scope = {"__name__": "snippets"}
    if not stands_alone:
        scope |= surroundings.prepare("".join(text for _, text in snippets))
    for number, (language, text) in enumerate(snippets):
        if language == "python":
            source = Path(f"snippet{number}.py")  # TorchScript and tracebacks read the source.
            source.write_text(text)
            exec(compile(text, source, "exec"), scope)
        elif language == "sh" and not INSTALLING.search(text):
            subprocess.run(["bash", "-euo", "pipefail", "-c", text], check=True)
        elif language == "c":
            Path(text.partition("\n")[0].removeprefix("// ")).write_text(text)


if __name__ == "__main__":
    run(Path(sys.argv[1]))
