"""What `fuseline opt` prints for one small program, at each stage of the compiler."""

import os
import re
import subprocess
import tempfile
from pathlib import Path

import torch

import fuseline

COMMAND = Path(__file__).resolve().parents[2] / "build/dev/fuseline"

# Source marks name files of one machine, and devices only make the lines long.
CLUTTER = re.compile(r"(, scope: .*| # \S+\.py:\d+.*|(, )?device=cpu)")


def printed(stage: str, start: str = "", count: str = "") -> str:
    """The stage's text, or `count` lines of it from the first that has `start`."""
    layer = torch.nn.Sequential(torch.nn.Linear(32, 16), torch.nn.ReLU())
    with tempfile.TemporaryDirectory() as folder:
        fuseline.capture(layer, torch.ones(6, 32)).save(f"{folder}/layer.ir")
        words = [COMMAND, "opt", f"{folder}/layer.ir", "--stage", stage, "--threads", "2"]
        text = subprocess.check_output(words, text=True, env=os.environ | {"FUSELINE_ISA": "avx2"})
    lines = CLUTTER.sub("", text).expandtabs().splitlines()
    if start:
        first = next(index for index, line in enumerate(lines) if start in line)
        lines = lines[first : first + int(count)]
    return "\n\n```text\n" + "\n".join(lines) + "\n```\n\n"
