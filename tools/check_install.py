"""Installs Fuseline in a new environment outside the checkout, and tries it as a user would.

Its argument is what pip takes: a wheel or a `git+file://` address. PyTorch and Triton are borrowed
from the Python that runs this. A wheel must also work with nothing but a plain system's libraries.
"""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PLAIN_LIBRARIES = r"lib(c|m|dl|rt|z|pthread|gcc_s|stdc\+\+)\.so"

BESIDE_TRITON = """
import importlib, sys
for name in sys.argv[1:]:
    importlib.import_module(name)
import fuseline, torch
from triton._C.libtriton import llvm
llvm.init_targets()
model, x = torch.nn.Linear(4, 4).requires_grad_(False), torch.randn(3, 4)
torch.testing.assert_close(torch.compile(model, backend="fuseline")(x), model(x))
torch.export.save(torch.export.export(model, (x,)), "linear.pt2")
"""


def run(*words: object, **variables: str) -> str:
    environment = {**os.environ, **variables}
    arguments = [str(word) for word in words]
    return subprocess.run(
        arguments, env=environment, check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def check_files(package: Path, is_portable: bool) -> None:
    assert (package / "_core.pyi").exists() and (package / "py.typed").exists()
    (extension,) = package.glob("_core.*.so")
    command = package / "bin/fuseline" if is_portable else shutil.which("fuseline")
    for binary in extension, command:
        assert "llvm" not in run("nm", "--dynamic", binary).lower(), f"{binary} shows LLVM"
        for name, path in re.findall(r"(\S+) => (.*)", run("ldd", binary)):
            is_at_hand = path.startswith(str(package)) or re.match(PLAIN_LIBRARIES, name)
            assert "LLVM" not in name and (is_at_hand or not is_portable), f"it needs {name}"


def check_without_tools(folder: Path) -> None:
    """Only the environment is on the path, so there is no compiler."""
    for order in ("triton", "fuseline"), ("fuseline", "triton"):
        run(folder / "python", "-c", BESIDE_TRITON, *order, PATH=str(folder))
    assert "passed" in run(folder / "fuseline", "run", "linear.pt2", "--check", PATH=str(folder))


def run_tutorial() -> None:
    run("python", ROOT / "tests/docs/run_page.py", ROOT / "docs/tutorial.md")


def main(source: str) -> None:
    is_portable = source.endswith(".whl")
    source = os.path.abspath(source) if is_portable else source
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        home = Path(scratch, "a new environment")
        venv.create(home, with_pip=True)
        os.environ.pop("PYTHONPATH", None)
        os.environ["PATH"] = f"{home / 'bin'}:{os.environ['PATH']}"
        os.environ["FUSELINE_CACHE_DIR"] = f"{scratch}/kernels"

        run("python", "-m", "pip", "install", source)
        (packages,) = home.glob("lib/*/site-packages")
        (packages / "borrowed.pth").write_text(sysconfig.get_path("platlib"))
        check_files(packages / "fuseline", is_portable)
        check_without_tools(home / "bin")
        run_tutorial()
    print(f"{source} works")


if __name__ == "__main__":
    main(sys.argv[1])
