"""A `.pt` file is loaded only if all that it can do is compute."""

import zipfile

import pytest
import torch
from torch import nn

import fuseline
from exporting import entries_of, pack
from support import assert_same, cases, needs_torchscript, sample

CODE = "code/__torch__.py"

MODULE = """class Model(Module):
  __parameters__ = []
  __buffers__ = []
  training : bool
  def forward(self: __torch__.Model, x: Tensor) -> Tensor:
    return torch.neg(x)
  def __getstate__(self: __torch__.Model) -> bool:
    return self.training
  def __setstate__(self: __torch__.Model, state: bool) -> NoneType:
    self.training = state
    x = torch.zeros([1])
    {}
    return None
"""

# An object of that class, whose state is `True`.
PICKLE = b"\x80\x02c__torch__\nModel\n)\x81\x88b."


def archive_with(path, statement="pass", pickle=PICKLE, compression=zipfile.ZIP_STORED):
    code = MODULE.format(statement.replace("; ", "\n    "))
    entries = {"data.pkl": pickle, CODE: code, "constants.pkl": b"\x80\x02).", "version": "3"}
    return pack(path, entries, compression)


@needs_torchscript
def test_a_state_that_only_computes_is_restored(tmp_path):
    x = sample(3)
    path = archive_with(tmp_path / "model.pt", "y = (x).add(1); z = torch.linalg_qr(torch.eye(2))")
    assert_same(fuseline.compile(path)(x), -x)


@needs_torchscript
@cases("""
    torch.save(x, PATH)
    ops.aten.save(x, PATH)
    space = ops.aten; space.save(x, PATH)
    f = torch.save; f(x, PATH)
""")
def test_a_file_is_refused_before_it_can_write(line, tmp_path):
    written = tmp_path / "written"
    path = archive_with(tmp_path / "model.pt", line.replace("PATH", f'"{written}"'))
    with pytest.raises(fuseline.Unsupported, match=f"model.pt: {CODE} .* may only compute"):
        fuseline.compile(path)
    assert not written.exists()

    # The same archive does write when PyTorch loads it.
    torch.jit.load(path)
    assert written.exists()


@needs_torchscript
@pytest.mark.parametrize(
    "changes, reason",
    [
        ({"statement": "torch.manual_seed(1)"}, "calls aten::manual_seed"),
        ({"statement": 'y = torch.from_file("a", True, 4)'}, "calls aten::from_file"),
        ({"statement": '(x).save("a")'}, "calls aten::save"),
        ({"statement": 'f = x.save; f("a")'}, "calls the variable f"),
        ({"statement": 'getattr(x, "save")("a")'}, "calls the result of an expression"),
        ({"statement": "ops.mine.op(x)"}, "calls mine::op"),
        ({"statement": 'fork(x.save, "a")'}, "calls aten::save"),
        ({"statement": "y = __torch__.torch.classes.a.B"}, "names __torch__.torch.classes.a.B"),
        ({"statement": "y = 1 # a"}, "text that PyTorch does not write"),
        ({"statement": "y = ("}, "cannot read"),
        ({"statement": " " * (33 << 20), "compression": zipfile.ZIP_DEFLATED}, "bytes of code"),
        ({"pickle": b"\x80\x02cos\ngetcwd\n)R."}, "data.pkl names os.getcwd"),
        ({"pickle": b"\x80\x02c__torch__.torch.classes.a\nB\n."}, "names __torch__.torch.classes"),
        ({"pickle": b"\x80\x04\x8c\x01a\x8c\x01b\x93."}, "the instruction SHORT_BINUNICODE"),
        ({"pickle": PICKLE[:-1]}, "cannot read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_listed_is_refused(changes, reason, tmp_path):
    with pytest.raises(fuseline.Error, match=reason):
        fuseline.compile(archive_with(tmp_path / "model.pt", **changes))


class Ordinary(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.Upsample(size=6))
        self.recurrent, self.save = nn.GRU(6, 3), [0, 1]

    def forward(self, x):
        return self.recurrent(self.layers(x))[0] * len(self.save)


@torch.no_grad()
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form", ["scripted", "traced", "frozen"])
def test_ordinary_archives_load(form, tmp_path):
    module, x = Ordinary().eval(), sample(3, 2, 5)
    script = torch.jit.trace(module, x) if form == "traced" else torch.jit.script(module)
    script = torch.jit.freeze(script) if form == "frozen" else script
    script.save(tmp_path / "model.pt", _extra_files={"notes.py": "import os"})
    packed = pack(tmp_path / "packed.pt", entries_of(tmp_path / "model.pt"), zipfile.ZIP_DEFLATED)
    torch.testing.assert_close(fuseline.compile(packed)(x), module(x))


def test_a_pytorch_without_torchscript(tmp_path, monkeypatch):
    x = sample(3)
    for name in "load", "script", "trace", "ScriptFunction":
        monkeypatch.delattr(torch.jit, name, raising=False)
    with pytest.raises(fuseline.Unsupported, match="has no torch.jit.load"):
        fuseline.compile(archive_with(tmp_path / "model.pt"))
    assert_same(fuseline.compile(torch.neg)(x), -x)
