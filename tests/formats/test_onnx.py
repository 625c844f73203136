"""ONNX models, against the modules that they were exported from and ONNX's own reference."""

import os
import pickle

import numpy as np
import onnx
import pytest
import safetensors.numpy
import torch
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator
from torch import nn

import fuseline
import onnx_nodes
from support import command, plan_of, run_python, sample

pytestmark = pytest.mark.filterwarnings("ignore")


def written(folder, text, version=21, **weights):
    header = f'<ir_version: 10, opset_import: ["": {version}, "own": 1]>'
    model = onnx.parser.parse_model(f"{header} {text}")
    for name, array in weights.items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
    onnx.save(model, path := folder / "model.onnx")
    return path


def agree(path, *inputs, program=None):
    program = program or fuseline.compile(path)
    reference = ReferenceEvaluator(str(path))
    wanted = reference.run(None, dict(zip(reference.input_names, inputs, strict=True)))
    got = program(*inputs)
    torch.testing.assert_close(
        list(got) if len(wanted) > 1 else [got], wanted, rtol=1e-4, atol=1e-5
    )
    return program


def floats(*sizes):
    return sample(*sizes).numpy()


def test_a_slice_of_the_node_tests(tmp_path):
    outcomes = {
        case.name: onnx_nodes.run(case, onnx_nodes.FORMS[index % 3], tmp_path)
        for index, case in enumerate(list(onnx_nodes.cases())[::3])
    }
    assert {name: why for name, (outcome, why) in outcomes.items() if outcome == "wrong"} == {}
    assert sum(outcome == "passed" for outcome, _ in outcomes.values()) >= 0.85 * len(outcomes)


class Vision(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(
            *(nn.Conv2d(3, 8, 3, padding=1, padding_mode="reflect"), nn.BatchNorm2d(8), nn.SiLU()),
            *(nn.MaxPool2d(3, 2, 1), nn.AvgPool2d(3, 2, 1, ceil_mode=True), nn.GroupNorm(2, 8)),
        )
        self.up = nn.Sequential(nn.ConvTranspose2d(8, 4, 4, 2, 1), nn.Upsample(scale_factor=2))

    def forward(self, x):
        y = self.up(self.down(x))
        return nn.functional.interpolate(y, x.shape[2:], mode="bilinear")[:, 1:] + x.flip(3)


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.spread = nn.Embedding(9, 16), nn.Linear(16, 48)
        self.norm = nn.LayerNorm(16)

    def forward(self, ids):
        x = self.words(ids)
        heads = self.spread(x).view(*ids.shape, 3, 2, 8).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(*heads, (ids > 0)[:, None, None])
        return self.norm(x + mixed.transpose(1, 2).flatten(2)).mean(1).log_softmax(-1)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.LSTM(3, 5, 2, batch_first=True, bidirectional=True)
        self.second = nn.GRU(10, 4, batch_first=True)

    def forward(self, x):
        return self.second(self.first(x)[0])[0]


def exported(module, x, axes, folder, is_new=False):
    shapes = {"dynamic_shapes": (axes,)} if is_new else {"dynamic_axes": {"x": axes}}
    path = folder / "model.onnx"
    torch.onnx.export(module, (x,), path, input_names=["x"], dynamo=is_new, verbose=False, **shapes)
    return path


@torch.no_grad()
@pytest.mark.parametrize(
    "kind, is_new",
    [(Vision, False), (Vision, True), (Text, False), (Text, True), (Recurrent, False)],
)
def test_one_plan_serves_an_exports_dynamic_axes(kind, is_new, tmp_path):
    make, axes = {
        Vision: (lambda n, m: sample(n, 3, m, 20), {0: "batch", 2: "height"}),
        Text: (lambda n, m: torch.randint(9, (n, m)), {0: "batch", 1: "length"}),
        Recurrent: (lambda n, m: sample(n, m, 3), {0: "batch", 1: "steps"}),
    }[kind]
    module = kind().eval()
    program = fuseline.compile(exported(module, make(2, 24), axes, tmp_path, is_new))
    for x in make(3, 16), make(5, 32), make(2, 40):
        torch.testing.assert_close(program(x=x), module(x), rtol=1e-4, atol=1e-5)
    assert program.stats.compilations == 1


def test_attention_is_found_behind_the_arithmetic_on_sizes(tmp_path):
    path = exported(Text().eval(), torch.ones(2, 7).long(), {0: "batch", 1: "length"}, tmp_path)
    assert "attention" in plan_of(fuseline.load(path))
    assert "wrote" in command("build", path, "--max", "64", "-o", tmp_path / "built")


def test_sizes_that_are_computed_in_floats_keep_a_plan_whole(tmp_path):
    halve = """
        s{0} = Shape<start = 1>(x{0})  f{0} = Cast<to = 1>(s{0})  d{0} = Div(f{0}, two)
        c{0} = Ceil(d{0})  n{0} = Cast<to = 7>(c{0})  t{0} = Tanh(x{0})
        x{1} = Slice(t{0}, zero, n{0}, one)
    """
    body = "".join(halve.format(index, index + 1) for index in range(4))
    constants = {"two": np.float32(2), "zero": np.array([0]), "one": np.array([1])}
    path = written(tmp_path, f"g (float[n, 50] x0) => (x4) {{ {body} }}", **constants)
    assert agree(path, floats(3, 50)).stats.compilations == 1


NAMED = """
    g (float["batch size", 3] "in:0", int64["batch size"] ids) => ("out/a", b) {
        "out/a" = Neg("in:0")
        b = Abs(ids)
    }
"""


def test_inputs_outputs_and_axes_keep_their_names(tmp_path):
    path, x, ids = written(tmp_path, NAMED), floats(2, 3), np.array([-1, 2])
    program = fuseline.compile(path)
    result = pickle.loads(pickle.dumps(program(**{"ids": ids, "in:0": x})))
    torch.testing.assert_close([result["out/a"], result.b, result[1]], [-x, abs(ids), abs(ids)])
    with pytest.raises(fuseline.InvalidProgram, match="batch_size is 2 .* but 1"):
        program(x, ids[:1])

    command(
        "run", path, "--size", "batch_size=5", "--check", "--output", tmp_path / "y.safetensors"
    )
    outputs = safetensors.numpy.load_file(tmp_path / "y.safetensors")
    assert {name: x.shape for name, x in outputs.items()} == {"out/a": (5, 3), "b": (5,)}


def test_it_needs_no_pytorch(tmp_path):
    run_python(f"""
import sys
sys.modules["torch"] = None
import fuseline, numpy
program = fuseline.compile({str(written(tmp_path, NAMED))!r})
assert program(numpy.ones((1, 3), numpy.float32), numpy.array([-4])).b[0] == 4
""")


def test_a_loop_with_a_branch_and_growing_values(tmp_path):
    text = """
        g (int64 most, bool go, float[n] x) => (all, sums) {
            all, sums = Loop(most, go, x) <
              body = b (int64 i, bool c, float[m] y) => (more, z, sum) {
                sum = ReduceSum<keepdims = 0>(y)
                more = Less(sum, limit)
                is_small = Less(sum, one)
                z = If(is_small) <
                    then_branch = t () => (a) { a = Add(y, one) },
                    else_branch = e () => (d) { d = Concat<axis = 0>(y, x) }>
            }>
        }
    """
    program = fuseline.compile(written(tmp_path, text, one=np.float32(1), limit=np.float32(3)))
    x = np.array([-1, 1.5], np.float32)
    for most, go, last, sums in [
        (9, True, [0, 2.5, -1, 1.5, -1, 1.5], [0.5, 2.5, 3]),
        (1, True, [0, 2.5], [0.5]),
        (9, False, x, []),
    ]:
        got = program(np.array(most), np.array(go), x)
        torch.testing.assert_close(tuple(got), (np.float32(last), np.float32(sums)))


def test_a_recurrent_layer_stops_at_each_length(tmp_path):
    text = """
        g (float[t, n, 3] x, int32[n] lengths) => (y, last) {
            y, last = GRU<hidden_size = 4, direction = "bidirectional">(x, w, r, b, lengths)
        }
    """
    weights = {"w": floats(2, 12, 3), "r": floats(2, 12, 4), "b": floats(2, 24)}
    program, x = fuseline.compile(written(tmp_path, text, **weights)), floats(11, 2, 3)
    whole = program(x, np.int32([11, 6]))
    alone = program(x[:6, 1:], np.int32([6]))
    torch.testing.assert_close([whole.y[:6, :, 1:], whole.last[:, 1:]], list(alone))
    assert not whole.y[6:, :, 1].any()


def test_a_models_own_functions(tmp_path):
    text = """
        g (float[n] x) => (y) {
            a = own.leak<slope = 0.5>(x)
            y = own.leak(a)
        }
        <domain: "own", opset_import: ["": 21]>
        leak <slope: float = 0.1> (x) => (y) { y = LeakyRelu<alpha: float = @slope>(x) }
    """
    got = fuseline.compile(written(tmp_path, text))(np.float32([-20, 3]))
    torch.testing.assert_close(got, np.float32([-1, 3]))


def bytes_of(dtype, *sizes):
    return np.random.default_rng(0).integers(np.iinfo(dtype).min, np.iinfo(dtype).max, sizes, dtype)


LAYERS = {
    "MatMul": ((5, 7, 64), (64, 32)),
    "Conv<pads = [1, 0, 1, 2]>": ((2, 64, 6, 6), (32, 64, 3, 3)),
}


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("dtype, zero", [(np.int8, 0), (np.uint8, 128), (np.uint8, 117)])
def test_dynamic_quantisation_multiplies_bytes(layer, dtype, zero, tmp_path, monkeypatch):
    sizes, weights = LAYERS[layer]
    integer_layer = layer.replace("Conv", "ConvInteger").replace("MatMul", "MatMulInteger")
    text = f"""
        g (float{list(sizes)} x) => (y) {{
            q, scale, own_zero = DynamicQuantizeLinear(x)
            y = {integer_layer}(q, w, own_zero, zero)
        }}
    """
    path = written(tmp_path, text, w=bytes_of(dtype, *weights), zero=dtype(zero))
    agree(path, floats(*sizes))
    monkeypatch.setenv("FUSELINE_ISA", "avx512+vnni")
    assert "# int8" in plan_of(fuseline.load(path)).replace("+ int8", "# int8")


@pytest.mark.parametrize("layer", LAYERS)
def test_pairs_of_quantisers_multiply_bytes(layer, tmp_path, monkeypatch):
    sizes, weights = LAYERS[layer]
    text = f"""
        g (float{list(sizes)} x) => (y) {{
            q = QuantizeLinear(x, scale, zero)
            a = DequantizeLinear(q, scale, zero)
            b = DequantizeLinear<axis = {int(layer == "MatMul")}>(w, scales, zeros)
            y = {layer.replace("0, 1, 2", "1, 1, 1")}(a, b)
        }}
    """
    grids = {"scale": np.float32(0.03), "zero": np.uint8(120), "zeros": np.zeros(32, np.int8)}
    path = written(tmp_path, text, w=bytes_of(np.int8, *weights), scales=floats(32) / 999, **grids)
    agree(path, floats(*sizes))
    monkeypatch.setenv("FUSELINE_ISA", "avx512+vnni")
    assert "# int8" in plan_of(fuseline.load(path)).replace("+ int8", "# int8")


def test_a_precision_narrows_a_file(tmp_path):
    module, x = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64)).eval(), sample(9, 64)
    path = exported(module, x, {0: "batch"}, tmp_path)
    errors = [
        (fuseline.compile(path, precision="int8", keep_float32=kept)(x) - module(x)).abs().max()
        for kept in ([], ["0", "2"])
    ]
    assert errors[1] < 1e-5 < errors[0] < 0.05


def with_external_data(folder, location, **entries):
    path = written(folder, "g (float[2] x) => (y) { y = Add(x, w) }", w=np.float32([0, 0]))
    model = onnx.load(path)
    (weight,) = model.graph.initializer
    weight.ClearField("raw_data")
    weight.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        weight.external_data.add(key=key, value=str(value))
    path.write_bytes(model.SerializeToString())
    return path


def test_external_data_comes_only_from_the_models_folder(tmp_path):
    (folder := tmp_path / "model").mkdir()
    for place in tmp_path / "secret", folder / "data":
        np.float32([1, 2, 3]).tofile(place)
    path = with_external_data(folder, "data", offset=4, length=8)
    torch.testing.assert_close(fuseline.compile(path)(np.float32([0, 0])), np.float32([2, 3]))
    assert "would be lost" in command("run", path, "--output", folder / "data", status=2)

    # A cache of downloads has links to both files.
    (links := tmp_path / "links").mkdir()
    for name in "model.onnx", "data":
        os.symlink(folder / name, links / name)
    fuseline.load(links / "model.onnx")

    os.symlink(tmp_path / "secret", folder / "link")
    for location in "../secret", tmp_path / "secret", "link":
        with pytest.raises(fuseline.InvalidProgram, match="must lie in the model's folder"):
            fuseline.load(with_external_data(folder, location))
    for entries, reason in ({"offset": 8}, "lies outside"), ({"length": 4}, "length"):
        with pytest.raises(fuseline.InvalidProgram, match=reason):
            fuseline.load(with_external_data(folder, "data", **entries))


def function(number, body):
    return f'<domain: "own", opset_import: ["": 21, "own": 1]> f{number} (x) => (y) {{ {body} }}'


DOUBLING = " ".join(function(n, f"a = own.f{n + 1}(x) y = own.f{n + 1}(a)") for n in range(50))


@pytest.mark.parametrize(
    "body, more, version, reason",
    [
        ("a = Det(x) y = own.Thing(a)", "", 21, "unsupported ONNX operators: Det, own.Thing"),
        ("y = Relu<unheard = 1>(x)", "", 21, "Relu: its attribute 'unheard' is not supported"),
        ("y = Relu(x, x)", "", 21, "its input 1 is not supported"),
        ("y = Cast<to = 8>(x)", "", 21, "the dtype string is not supported"),
        ("y = Relu(absent)", "", 21, "'absent' is used before it is made"),
        ("y = Relu(x)", "", 6, "reads those from 7 on"),
        ("y = Relu(x)", "", 99, "its operator set is 99"),
        ("y = own.f0(x)", function(0, "y = own.f0(x)"), 21, "nest more than"),
        ("y = own.f0(x)", DOUBLING + function(50, "y = Identity(x)"), 21, "expand to over"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_refusal_names_its_cause(body, more, version, reason, tmp_path):
    path = written(tmp_path, f"g (float[2, 2] x) => (y) {{ {body} }} {more}", version)
    with pytest.raises(fuseline.Error, match=f"model.onnx: .*{reason}"):
        fuseline.load(path)


def test_a_file_that_is_cut_short_is_refused(tmp_path):
    path = written(tmp_path, "g (float[2] x) => (y) { y = Add(x, w) }", w=floats(2))
    data = path.read_bytes()
    for length in range(data.rindex(b"own") - 4):
        path.write_bytes(data[:length])
        with pytest.raises(fuseline.InvalidProgram, match="model.onnx: .*(cut short|damaged)"):
            fuseline.load(path)
