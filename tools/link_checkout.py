"""Makes this checkout importable from the running Python, with its entry points."""

import site
from pathlib import Path

import tomllib

root = Path(__file__).resolve().parents[1]
packages = Path(site.getsitepackages()[0])
(packages / "fuseline.pth").write_text(f"{root / 'python'}\n")

groups = tomllib.loads((root / "pyproject.toml").read_text())["project"]["entry-points"]
metadata = packages / "fuseline-0.dist-info"
metadata.mkdir(exist_ok=True)
(metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: fuseline\nVersion: 0\n")
(metadata / "entry_points.txt").write_text(
    "".join(
        f"[{group}]\n" + "".join(f"{name} = {target}\n" for name, target in entries.items())
        for group, entries in groups.items()
    )
)
