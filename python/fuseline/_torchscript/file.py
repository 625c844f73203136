"""Loads a TorchScript archive, if all that it can do is compute.

PyTorch runs an archive's `__setstate__` while it loads, and has operators that reach files. So it
is given a new archive of the entries that have been checked, and never sees the file itself.
"""

import os
import re
import shutil
import tempfile
import warnings
import zipfile
from typing import Any

from fuseline._core import Error, InvalidProgram, Unsupported

_MOST_ENTRIES = 1 << 20
_MOST_CODE_BYTES = 32 << 20
_MOST_PICKLE_BYTES = 256 << 20

# An archive may unpack to this many bytes, and this many times its own size.
_FREE_BYTES, _MOST_RATIO = 256 << 20, 100

# The entries that loading needs, by their names within the archive's one folder.
_CODE = re.compile(r"code/[\w/]+\.py")
_PICKLE = re.compile(r"(data|constants)\.pkl|code/[\w/]+\.py\.debug_pkl")
_BYTES = re.compile(r"(data|constants)/\d+|(\.data/)?version|byteorder")

Path = str | os.PathLike[str]


def _entries(archive: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    folder = archive.namelist()[0].partition("/")[0] + "/"
    entries = (entry for entry in archive.infolist() if entry.filename.startswith(folder))
    return {entry.filename.removeprefix(folder): entry for entry in entries}


def is_script_file(path: Path) -> bool:
    if not os.path.isfile(path):
        return False
    try:
        with zipfile.ZipFile(path) as archive:
            return "constants.pkl" in _entries(archive)
    except Exception:  # The core says what is wrong with it.
        return False


def _check_sizes(entries: dict[str, zipfile.ZipInfo], packed_bytes: int) -> None:
    if len(entries) > _MOST_ENTRIES:
        raise InvalidProgram(f"it has more than {_MOST_ENTRIES} entries")
    methods = {entry.compress_type for entry in entries.values()}
    if not methods <= {zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED}:
        raise InvalidProgram("it is compressed in a way that PyTorch does not read")
    for what, pattern, most in (
        ("code", _CODE, _MOST_CODE_BYTES),
        ("pickles", _PICKLE, _MOST_PICKLE_BYTES),
        ("tensors", _BYTES, _FREE_BYTES + _MOST_RATIO * packed_bytes),
    ):
        if sum(x.file_size for name, x in entries.items() if pattern.fullmatch(name)) > most:
            raise InvalidProgram(f"it unpacks to more than {most} bytes of {what}")


def _copy_checked(path: Path, copy: zipfile.ZipFile) -> None:
    from fuseline._torchscript.vetting import check_code, check_pickle

    with zipfile.ZipFile(path) as archive:
        entries = _entries(archive)
        _check_sizes(entries, os.path.getsize(path))
        code = {}
        for name, entry in entries.items():
            if _BYTES.fullmatch(name):
                with copy.open(f"model/{name}", "w", force_zip64=True) as to:
                    shutil.copyfileobj(archive.open(entry), to)
            elif _CODE.fullmatch(name) or _PICKLE.fullmatch(name):
                contents = archive.open(entry).read(entry.file_size)
                copy.writestr(f"model/{name}", contents)
                if _CODE.fullmatch(name):
                    code[name] = contents
                else:
                    check_pickle(name, contents)
        check_code(code)


def _loader(path: Path) -> Any:
    try:
        import torch
    except ImportError:
        cause = "PyTorch is not installed"
    else:
        if load := getattr(getattr(torch, "jit", None), "load", None):
            return load
        cause = f"PyTorch {torch.__version__} has no torch.jit.load"
    raise Unsupported(
        f"{path} is a TorchScript archive, and {cause}. With a PyTorch before 2.16, convert it "
        'once:\n  fuseline.capture(path, example_inputs).save("model.ir")'
    )


def load_script(path: Path) -> Any:
    """The scripted module in the archive at `path`."""
    load = _loader(path)
    try:
        with tempfile.NamedTemporaryFile(prefix="fuseline-", suffix=".pt") as file:
            with zipfile.ZipFile(file, "w") as copy:
                _copy_checked(path, copy)
            file.flush()
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "`torch.jit.load` is")
                return load(file.name, map_location="cpu")
    except Error as refusal:
        raise type(refusal)(f"{path}: {refusal}") from None
    except Exception as failure:
        raise InvalidProgram(f"cannot read {path}: {failure}") from failure
