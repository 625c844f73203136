"""Archives from `torch.export.save`."""

import collections
import copy
import dataclasses
import re
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.export import Dim

import fuseline
from exporting import Function, entries_of, pack, save, with_field
from support import INF, assert_same, command, function_of, run_python, sample

both_forms = pytest.mark.parametrize("decompose", [False, True])

Pair = collections.namedtuple("Pair", "first second")
torch.utils._pytree._register_namedtuple(Pair, serialized_type_name="test_pt2.Pair")


@dataclasses.dataclass
class Batch:
    ids: torch.Tensor
    mask: torch.Tensor


torch.export.register_dataclass(Batch, serialized_type_name="test_pt2.Batch")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.pt2"


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.GELU("tanh"))
        self.head = nn.Linear(8, 4096)
        self.register_buffer("scale", sample(4096), persistent=False)
        self.requires_grad_(False).eval()

    def forward(self, x):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            left, right = self.stem(x).mean((2, 3)).chunk(2, 1)
        y = self.head(torch.cat([right, left * torch.tensor([1.0, -2.0, 3.0, 0.5])], 1))
        return (y * self.scale).clamp(min=-INF, max=0.5), y.double().argmax(1, keepdim=True)


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dossier d'été")
    module, x = Network(), sample(2, 3, 6, 6)
    shapes = ({0: Dim("batch", max=9)},)
    return save(folder / "mon modèle.pt2", module, x, dynamic_shapes=shapes), module


def test_one_plan_serves_the_exported_range(network):
    path, module = network
    program = fuseline.compile(path)
    for batch in 2, 9, 1:
        x = sample(batch, 3, 6, 6)
        assert_same(program(x=x), module(x))
        assert batch == 1 or program.stats.compilations == 1
    with pytest.raises(fuseline.InvalidProgram, match="x_0 is 10 .* at most 9"):
        program(sample(10, 3, 6, 6))


def test_a_decomposed_program_gives_the_same(path):
    module, x = Network(), sample(2, 3, 6, 6)
    assert_same(fuseline.compile(save(path, module, x, decompose=True))(x), module(x))


def test_a_decomposed_program_takes_other_strides(path):
    module, x = nn.Linear(4, 5).requires_grad_(False), sample(4, 3, 2).permute(2, 1, 0)
    assert_same(fuseline.compile(save(path, module, x.contiguous(), decompose=True))(x), module(x))


def test_nodes_know_their_line_and_module(network):
    (node,) = (node for node in fuseline.load(network[0]).nodes if node.kind == "aten::linear")
    assert node.scope == "head"
    assert re.fullmatch(re.escape(__file__) + r":\d+", node.source)


@pytest.mark.parametrize("packing", ["as saved", "unaligned", "compressed", "no folder", "zip64"])
def test_the_command_runs_an_archive(network, packing, tmp_path, monkeypatch):
    path, module = network
    if packing == "zip64":
        monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 10)
    if packing != "as saved":
        method = zipfile.ZIP_DEFLATED if packing == "compressed" else zipfile.ZIP_STORED
        folder = "" if packing == "no folder" else "é/"
        path = pack(tmp_path / "packed.pt2", entries_of(path), method, folder)
    x = sample(5, 3, 6, 6)
    np.save(tmp_path / "x.npy", x.numpy())
    command("run", path, "--input", f"x={tmp_path}/x.npy", "--output", tmp_path / "out")
    outputs = safetensors.torch.load_file(tmp_path / "out")
    assert_same((outputs["output0"], outputs["output1"]), module(x))


def test_an_archive_becomes_ir_text(network, tmp_path):
    path, module = network
    command("opt", path, "-o", tmp_path / "model.ir")
    x = sample(3, 3, 6, 6)
    assert_same(fuseline.compile(tmp_path / "model.ir")(x), module(x))


def test_pytorch_is_not_needed(network):
    code = """
import sys
sys.modules["torch"] = None
import fuseline, numpy
print(fuseline.compile(sys.argv[1])(numpy.ones((3, 3, 6, 6), "f"))[1].tolist())"""
    path, module = network
    assert run_python(code, path).strip() == str(module(torch.ones(3, 3, 6, 6))[1].tolist())


@both_forms
def test_written_buffers_are_state_and_inputs_are_written(path, decompose):
    def body(self, x):
        before = self.older.clone()
        self.older.copy_(self.newer)
        self.newer[1:].copy_(x[:-1] + self.calls)
        self.calls.add_(1)
        self.others.sub_(2)
        return before + self.others, x.mul_(2)

    zeros = {name: torch.tensor(0) for name in ("calls", "others")}
    module = Function(body, older=sample(4), newer=sample(4), **zeros)
    program = fuseline.compile(save(path, copy.deepcopy(module), sample(4), decompose=decompose))
    for _ in range(4):
        x = sample(4)
        ours = x.clone()
        got = program(ours)
        assert_same((*got, ours), (*module(x), x))


@both_forms
def test_branches_and_loops(path, decompose):
    def body(self, x):
        y = torch.cond(x.sum() > 0, lambda x: x * self.w + x.shape[0], lambda x: x.cos(), (x,))
        y = torch.cond(x.shape[0] > 3, lambda y: y + 1, lambda y: y - 1, (y,))
        start = torch.tensor(0), y
        return torch.while_loop(
            lambda n, y: (y.abs().sum() < 50) & (n < 9), lambda n, y: (n + 1, y * 2 + x), start
        )

    module = Function(body, w=sample(3))
    save(path, module, sample(4, 3), dynamic_shapes=(({0: Dim("n")},),), decompose=decompose)
    graph = fuseline.load(path)
    for x in torch.rand(2, 3), -torch.rand(5, 3), torch.rand(6, 3) + 100:
        n, y = 0, (x * module.w + len(x) if x.sum() > 0 else x.cos()) + (1 if len(x) > 3 else -1)
        while y.abs().sum() < 50 and n < 9:
            n, y = n + 1, y * 2 + x
        assert_same(fuseline.interpret(graph, x), (torch.tensor(n), y))


class Nested(nn.Module):
    def forward(self, x, table, batch, flag, *, count, gain):
        y = (x if flag else -x) + table["a"] * table["b"][1] - table["b"][0] * count * gain
        masked = Batch(batch.ids * batch.mask, ~batch.mask)
        return {"pair": Pair(y, None), "sizes": [x.shape[0] * 2, 3], "batch": masked}


def test_arguments_and_results_keep_their_nesting(path):
    def arguments(n):
        table = {"a": sample(3), "b": [sample(3), sample(3)]}
        return sample(n, 3), table, Batch(torch.arange(3), sample(3) > 0), True

    shapes = torch.export.ShapesCollection()
    example = arguments(4)
    shapes[example[0]] = {0: Dim("n")}
    keywords = {"count": 3, "gain": 0.5}
    shapes = {**shapes.dynamic_shapes(Nested(), example, keywords), "count": Dim.DYNAMIC}
    save(path, Nested(), *example, kwargs=keywords, dynamic_shapes=shapes)
    names = ["x", "table.a", "table.b.0", "table.b.1", "batch.ids", "batch.mask", "count"]
    assert [value.name for value in fuseline.load(path).inputs] == names

    program, (x, table, batch, flag) = fuseline.compile(path), arguments(6)
    got = program(x, dict(reversed(table.items())), batch, gain=0.5, count=7, flag=flag)
    want = Nested()(x, table, batch, flag, count=7, gain=0.5)
    assert_same((got["pair"].first, got["batch"].ids), (want["pair"].first, want["batch"].ids))
    assert (got["pair"].second, got["sizes"], list(got)) == (None, [12, 3], list(want))

    with pytest.raises(fuseline.InvalidProgram, match="exported for flag=True, not False"):
        program(x, table, batch, False, **keywords)
    with pytest.raises(fuseline.InvalidProgram, match=r"table\['b'\] must be a list of 2"):
        program(x, {**table, "b": [x]}, batch, flag, **keywords)
    with pytest.raises(fuseline.InvalidProgram, match="expected the arguments"):
        program(x, table, batch, flag)


def test_derived_sizes_and_arithmetic_on_them(path):
    def body(self, x, y):
        n = y.shape[0]
        scale = n**2 / (n % 3 + 1) + torch.sym_max(n // 4, 2) - n**0.5
        return (x[1::2] + y[::3]) * scale

    n, module = Dim("n", min=3, max=20), Function(body)
    save(path, module, sample(9), sample(12), dynamic_shapes=(({0: 2 * n + 1}, {0: 3 * n}),))
    program = fuseline.compile(path)
    for n in 3, 20:
        inputs = sample(2 * n + 1), sample(3 * n)
        assert_same(program(*inputs), module(*inputs))
    for sizes, message in ((5, 6), "at least 3"), ((9, 15), "is 12, but 15"), ((8, 9), "cannot be"):
        with pytest.raises(fuseline.InvalidProgram, match=message):
            program(*map(sample, sizes))


@pytest.mark.parametrize("least, factor, offset", [(2, 8, 0), (1, 8, 0), (2, 1, 5)])
def test_the_least_value_of_a_derived_size_is_kept(path, least, factor, offset):
    lowest, size = factor * least + offset, factor * Dim("n", min=least, max=8) + offset
    module = Function(lambda _, x: x * 2 if x.shape[0] >= lowest else x * 0)
    save(path, module, sample(4 * factor + offset), dynamic_shapes=(({0: size},),))
    for source in path, torch.export.load(path):
        program, x = fuseline.compile(source), sample(lowest)
        assert_same(program(x), x * 2)
        with pytest.raises(fuseline.InvalidProgram, match="at least"):
            program(sample(lowest - factor))


@pytest.mark.parametrize(
    "line, fits, overflows",
    [("k * k * k % 1009", 2 * 10**6, 3 * 10**6), ("3**k % 10", 30, 39), ("k / 3", 2**50, 2**54)],
)
def test_ints_that_would_overflow_are_refused(path, line, fits, overflows):
    body, x = function_of(f"x * ({line})", "_xk"), sample(3)
    save(path, Function(body), x, 5, dynamic_shapes=((None, Dim.DYNAMIC),))
    program = fuseline.compile(path)
    assert_same(program(x, fits), body(None, x, fits))
    with pytest.raises(fuseline.InvalidProgram, match="does not overflow"):
        program(x, overflows)


@both_forms
def test_the_default_dtype_of_the_export_is_kept(path, decompose):
    def body(_, x, ids):
        return x @ torch.eye(3), (ids * 1000.1).sin(), ids + 2**24 > 2**24 + 1.5, ids.float().exp()

    inputs = sample(2, 3, dtype=torch.float64), torch.arange(6)
    torch.set_default_dtype(torch.float64)
    try:
        save(path, Function(body), *inputs, decompose=decompose)
        want = body(None, *inputs)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_same(fuseline.compile(path)(*inputs), want)


def test_doubles_do_not_change_the_default_dtype(path):
    def body(_, x, ids):
        return x * 2, ids.double(), ids.float_power(2), torch.ones(2, dtype=x.dtype), ids / 3

    inputs = sample(3, dtype=torch.float64), torch.arange(6)
    assert "default_dtype" not in str(fuseline.load(save(path, Function(body), *inputs)))


def test_extra_files_may_have_any_name(path):
    exported, x = torch.export.export(nn.ReLU(), (sample(3),)), sample(3)
    torch.export.save(exported, path, extra_files={"archive_format": "a", "constants.pkl": "b"})
    assert_same(fuseline.compile(path)(x), x.relu())


def test_a_guard_tells_a_key_with_a_dot_from_two_keys(path):
    module = Function(lambda _, x: x["a"]["b"].reshape(2, -1) + x["a.b"].sum())
    x = {"a.b": sample(5), "a": {"b": sample(8)}}
    save(path, module, x, dynamic_shapes=(({"a.b": None, "a": {"b": {0: Dim.AUTO}}},),))
    assert_same(fuseline.compile(path)(x), module(x))


@pytest.mark.parametrize("strict", [False, True])
def test_what_export_assumed_is_checked(path, strict):
    def body(self, x, y, z):
        holds = x.shape[0] % 2 == 0 and max(x.shape[0], 7) != y["k"].shape[0] - 1
        return torch.outer(x, y["k"]).flatten() + z if holds else x

    module, auto = Function(body), {0: Dim.AUTO}
    shapes = ((auto, {"k": auto}, auto),)
    save(
        path, module, sample(4), {"k": sample(3)}, sample(12), dynamic_shapes=shapes, strict=strict
    )
    program = fuseline.compile(path)
    inputs = sample(6), {"k": sample(5)}, sample(30)
    assert_same(program(*inputs), module(*inputs))
    for x, y, z in (5, 3, 15), (4, 8, 32), (4, 3, 1):
        with pytest.raises(fuseline.InvalidProgram, match="the graph was exported for"):
            program(sample(x), {"k": sample(y)}, sample(z))


def test_shared_and_strided_weights(path):
    block = sample(300, 100)
    views = {"turned": block.t(), "rows": block[7::2], "tied": block, "same": block}
    views |= {"spread": sample(1).expand(300), "empty": sample(0, 3), "small": sample(3).half()}
    module = Function(lambda self, x: [getattr(self, name) + x for name in views], **views)
    x = sample()
    assert_same(fuseline.compile(save(path, module, x))(x), module(x))
    assert "passed" in command("run", path, "--check")
    assert str(fuseline.load(path)).count("[weight=") == len(views) - 1


def test_a_write_to_overlapping_weights_is_refused(path):
    block = sample(8)
    module = Function(lambda self, x: self.a.add_(x) + self.b, a=block[:6], b=block[2:], all=block)
    with pytest.raises(fuseline.Unsupported, match="a is written, and shares its memory"):
        fuseline.load(save(path, module, sample(6)))


@torch.library.custom_op("test_pt2::first", mutates_args=())
def first(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


first.register_fake(torch.empty_like)


def test_missing_operators_are_named_at_once(path):
    def body(self, x):
        with torch.autocast("cpu"):
            y = x @ x
        return first(y)

    message = command("run", save(path, Function(body), sample(2, 2)), status=1)
    assert "higher_order::wrap_with_autocast, test_pt2::first" in message


def test_schema_versions(network, path):
    entries, model = entries_of(network[0]), "models/model.json"
    pack(path, with_field(entries, model, "schema_version", {"major": 9, "minor": 3}))
    with pytest.raises(fuseline.Unsupported, match="schema version is 9.3"):
        fuseline.load(path)
    pack(path, with_field(entries, model, "schema_version/minor", 99))
    assert str(fuseline.load(path)) == str(fuseline.load(network[0]))
