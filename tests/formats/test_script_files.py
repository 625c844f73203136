"""TorchScript's archives are read without PyTorch, and can only compute."""

import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import fuseline
from exporting import entries_of, pack
from scripted_module import Colour, Everything
from support import assert_same, cases, command, run_python, sample

pytestmark = pytest.mark.filterwarnings("ignore")

OLD = Path(__file__).parent / "old_archives"
CODE = "code/__torch__.py"

MODULE = """class Model(Module):
  __parameters__ = []
  __buffers__ = []
  training : bool
  def forward(self: __torch__.Model, x: Tensor) -> Tensor:
    {forward}
    return torch.neg(x)
  def __setstate__(self: __torch__.Model, state: bool) -> NoneType:
    self.training = state
    x = torch.zeros([1])
    {restore}
    return None
"""

# An object of that class, whose state is `True`.
PICKLE = b"\x80\x02c__torch__\nModel\n)\x81\x88b."


def archive_with(path, forward="pass", restore="pass", data=PICKLE, more="", version="3"):
    lines = {"forward": forward, "restore": restore}
    code = MODULE.format(**{key: text.replace("; ", "\n    ") for key, text in lines.items()})
    entries = {
        "data.pkl": data,
        CODE: code + more,
        "constants.pkl": b"\x80\x02).",
        "version": version,
    }
    return pack(path, entries, zipfile.ZIP_DEFLATED)


def saved(script, folder):
    script.save(str(path := folder / "model.pt"))
    return path


class Ordinary(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.Upsample(size=6))
        self.recurrent, self.save = nn.GRU(6, 3), [0, 1]

    def forward(self, x):
        return self.recurrent(self.layers(x))[0] * len(self.save)


@torch.no_grad()
@pytest.mark.parametrize("form", ["scripted", "traced", "frozen"])
def test_ordinary_archives_load(form, tmp_path):
    module, x = Ordinary().eval(), sample(3, 2, 5)
    script = torch.jit.trace(module, x) if form == "traced" else torch.jit.script(module)
    script = torch.jit.freeze(script) if form == "frozen" else script
    script.save(tmp_path / "model.pt", _extra_files={"notes.py": "import os"})
    packed = pack(tmp_path / "packed.pt", entries_of(tmp_path / "model.pt"), zipfile.ZIP_DEFLATED)
    program = fuseline.compile(packed, strict=True)
    torch.testing.assert_close(program(x), module(x))
    assert fuseline.complexity(program.graph) == (0, 0)


@torch.no_grad()
@pytest.mark.parametrize("is_saved", [False, True])
def test_every_construct(is_saved, tmp_path):
    module, twin, x = Everything().eval(), Everything().eval(), sample(4, 2)
    twin.load_state_dict(module.state_dict())
    script = torch.jit.script(twin)
    program = fuseline.compile(saved(script, tmp_path) if is_saved else script, strict=True)
    for options in {}, {"shift": x, "times": "a"}, {"colour": Colour.GREEN, "limits": (9, 40.0)}:
        (pair, found, colour), wanted = program(x, **options), module(x, **options)
        torch.testing.assert_close([pair.first, pair.count, found], [*wanted[0], wanted[1]])
        assert colour is wanted[2]
        program = pickle.loads(pickle.dumps(program))
    with pytest.raises(fuseline.ExecutionError, match=r"(?s)3 dimensions.*scripted_module.py:\d"):
        program(sample(2, 4, 2))


@pytest.mark.parametrize("path", sorted(OLD.glob("*.pt")), ids=lambda path: path.stem)
def test_archives_of_old_releases(path):
    release, _, name = path.stem.rpartition("_")
    results = np.load(OLD / f"{release}.npz")
    got = fuseline.compile(path, strict=True)(results["x"])
    torch.testing.assert_close(got, (results[f"{name}0"], results[f"{name}1"]))


@pytest.mark.parametrize(
    "statement, before, after",
    [
        ("x = torch.div(torch.to(x, 4), -2)", [0, -1], [-0.5, -1.5]),
        ("x = torch.div(x, torch.item(torch.tensor(2)))", [0.5, 1.5], [0.5, 1.5]),
        ("x = torch.full([2], 7)", [7.0, 7.0], [7, 7]),
    ],
)
def test_an_operator_has_the_meaning_of_its_archives_version(statement, before, after, tmp_path):
    for version, wanted in ("3", before), ("5", after):
        path = archive_with(tmp_path / "model.pt", statement, version=version)
        assert_same(fuseline.compile(path)(torch.tensor([1.0, 3.0])), -torch.tensor(wanted))


def test_it_needs_no_pytorch(tmp_path):
    path = saved(torch.jit.script(Everything().eval()), tmp_path)
    code = f"""
import sys
sys.modules["torch"] = None
import fuseline, numpy
x = numpy.ones((4, 2), numpy.float32)
assert fuseline.compile({str(path)!r})(x, times=2)[0].first.shape == (2, 2)
assert len(fuseline.capture({str(path)!r}, (x,)).inputs) == 1
"""
    run_python(code)


def test_the_command_takes_defaults_and_builds(tmp_path):
    results = np.load(OLD / "1_0.npz")
    np.save(tmp_path / "x.npy", results["x"])
    given = "--input", f"x_1={tmp_path / 'x.npy'}"
    command(
        "run", OLD / "1_0_scripted.pt", *given, "--check", "--output", tmp_path / "y.safetensors"
    )
    got = safetensors.torch.load_file(tmp_path / "y.safetensors")["output0.0"]
    torch.testing.assert_close(got.numpy(), results["scripted0"])
    assert "wrote" in command("build", OLD / "1_0_scripted.pt", *given, "-o", tmp_path / "built")


def test_pytorch_runs_the_operators_that_are_lacking(tmp_path):
    path, x = archive_with(tmp_path / "model.pt", "x = torch.linalg_matrix_exp(x)"), sample(3, 3)
    program = fuseline.compile(path)
    torch.testing.assert_close(program(x), -x.matrix_exp())
    assert program.fallbacks == ["aten::linalg_matrix_exp"]
    with pytest.raises(fuseline.Unsupported, match="aten::linalg_matrix_exp"):
        fuseline.compile(path, strict=True)(x)


@cases("""
    torch.save(x, PATH)
    ops.aten.save(x, PATH)
    space = ops.aten; space.save(x, PATH)
    f = torch.save; f(x, PATH)
    (x).save(PATH)
    fork(torch.save, x, PATH)
    x = torch.from_file(PATH, True, 4)
    torch.manual_seed(1)
    ops.mine.op(x, PATH)
""")
@pytest.mark.parametrize("place", ["forward", "restore"])
def test_a_file_can_only_compute(line, place, tmp_path):
    written = tmp_path / "written"
    line = line.replace("PATH", f'"{written}"')
    with pytest.raises(fuseline.Unsupported, match="save|from_file|manual_seed|mine::op"):
        fuseline.compile(archive_with(tmp_path / "model.pt", **{place: line}))(sample(2))
    assert not written.exists()


def doubling(levels):
    text = "def f0(x: Tensor) -> Tensor:\n  return x\n"
    for level in range(1, levels + 1):
        inner = f"__torch__.f{level - 1}"
        text += f"def f{level}(x: Tensor) -> Tensor:\n  return {inner}({inner}(x))\n"
    return text


@pytest.mark.parametrize(
    "changes, reason",
    [
        ({"forward": "y = ("}, "__torch__.py, line 7"),
        ({"forward": "y = " + "(" * 999}, "nest"),
        ({"forward": "x = (self).forward(x)"}, "nest too deeply"),
        ({"forward": "x = __torch__.f60(x)", "more": doubling(60)}, "expand to more than"),
        ({"forward": "x = self.absent"}, "lacks the attribute 'absent'"),
        ({"forward": "x = CONSTANTS.c0"}, "lacks the constant c0"),
        ({"more": " " * (33 << 20)}, "bytes"),
        ({"restore": "t = True; while t:;   self.training = t"}, "loading a file runs no code"),
        ({"restore": "self.w = torch.zeros([100000, 100000])"}, "loading a file runs no code"),
        ({"data": b"\x80\x02cos\ngetcwd\n)R."}, "data.pkl: it names os.getcwd"),
        ({"data": b"\x80\x04\x8c\x01a\x8c\x01b\x93."}, "the instruction 0x8c"),
        ({"data": PICKLE[:-1]}, "cut short"),
        ({"data": PICKLE[:-3] + b"]q\x00(h\x00eb."}, "holds itself"),
        ({"version": "11"}, "its version is 11"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_or_endless_archive_is_refused(changes, reason, tmp_path):
    with pytest.raises(fuseline.Error, match=f"model.pt: .*{reason}"):
        fuseline.load(archive_with(tmp_path / "model.pt", **changes))
