"""Compiles an example's C program, and links it with a library that Fuseline has built."""

import os
import subprocess
from pathlib import Path


def compile_c(source: Path, folder: Path, library: str) -> Path:
    """Returns the executable, which lies in `folder` beside the library."""
    executable = folder.resolve() / source.stem
    compiler = (os.environ.get("CC") or "cc").split()
    linked = [folder / f"lib{library}.a", "-lm", "-pthread"]
    subprocess.run([*compiler, "-O2", "-I", folder, source, *linked, "-o", executable], check=True)
    return executable
