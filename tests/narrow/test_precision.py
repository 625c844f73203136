"""`precision`, with every row of the table of dot products."""

import copy
import functools
import math
import pickle
import re
import subprocess

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import fuseline
from built import ARM, CPU, OWN, Failed, Library
from support import cases, command, function_of, kernels_of, sample

X86 = "x86_64-linux-gnu"
SETS = ["avx2", "avx2+vnni", "avx512", "avx512+vnni+bf16", "neon", "neon+dotprod+bf16"]
SETS += ["avx512+amx+vnni+bf16", "neon+i8mm+dotprod"]

# What rounding both operands of one layer costs, on numbers from a normal distribution.
ERRORS = {"int8": 0.02, "bfloat16": 0.004}


@pytest.fixture(params=SETS)
def each_set(request, monkeypatch):
    monkeypatch.setenv("FUSELINE_ISA", request.param)
    return request.param


def as_arm(processor):
    return ["qemu-aarch64", "-L", f"/usr/{ARM}", "-cpu", processor]


def frozen(*layers):
    return nn.Sequential(*layers).eval().requires_grad_(False)


def error(got, want):
    return float((got.double() - want.double()).norm() / want.double().norm())


def check_narrow(model, x, precision="int8", layers=1):
    program = fuseline.compile(model, precision=precision, strict=True)
    got, want = program(x), model(x)
    assert (got.dtype, got.stride()) == (want.dtype, want.stride())
    assert 1e-4 < error(got, want) < ERRORS[precision] * layers**0.5
    return program


@pytest.mark.parametrize("precision", ERRORS)
@pytest.mark.parametrize(
    "sizes", [(1, 64, 160), (13, 72, 37), (7, 3000, 100), (9, 19, 20), (83, 2688, 40)]
)
def test_linear_layers(each_set, precision, sizes):
    rows, inputs, outputs = sizes
    check_narrow(frozen(nn.Linear(inputs, outputs)), sample(rows, inputs), precision)


@pytest.mark.parametrize("precision", ERRORS)
@pytest.mark.parametrize("first", [nn.Identity(), nn.ReLU()], ids=["signed", "rectified"])
@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.Conv2d(32, 21, 1, stride=2),
        lambda: nn.Conv2d(64, 40, 2, padding=1),
        lambda: nn.Conv2d(24, 40, (3, 2), stride=(2, 1), padding=(1, 2), dilation=(1, 2)),
    ],
)
def test_convolutions(each_set, precision, first, layer):
    convolution = layer()
    norm = nn.BatchNorm2d(convolution.out_channels)
    norm.running_var.uniform_(0.5, 2)
    x = sample(2, convolution.in_channels, 9, 11)
    check_narrow(frozen(first, convolution, norm), x, precision)


@pytest.mark.parametrize("sizes", [(1, 64, 160), (13, 96, 37), (70, 5600, 40)])
def test_weights_of_4_bits(each_set, sizes):
    """Weights whose groups already have 16 levels lose only what their activations do."""
    rows, inputs, outputs = sizes
    model, x = frozen(nn.Linear(inputs, outputs)), sample(rows, inputs)
    got = fuseline.compile(model, precision="int4", strict=True)(x)
    assert (each_set == "neon" or error(got, model(x)) > 0.04) and error(got, model(x)) < 0.11

    size = math.gcd(inputs, 64)
    levels = torch.randint(-8, 8, (outputs, inputs // 32, 32)).index_fill(2, torch.tensor(5), -8)
    groups = levels * torch.empty(outputs, inputs // 32, 1).uniform_(-1, 1)
    hadamard = functools.reduce(
        torch.kron, [torch.tensor([[1.0, 1], [1, -1]])] * (size.bit_length() - 1)
    )
    model[0].weight.copy_((groups.view(-1, size) @ hadamard).view(outputs, inputs))
    assert error(fuseline.compile(model, precision="int4")(x), model(x)) < ERRORS["int8"]


def test_sensitive_layers_and_convolutions_keep_8_bits(monkeypatch):
    monkeypatch.setenv("FUSELINE_ISA", "avx2")
    layers = frozen(*(nn.Linear(64, n) for n in (64, 32, 1000)), nn.Conv1d(64, 64, 1))

    def body(x):
        y = layers[0](x) + layers[1](x).repeat(1, 2)
        return layers[2](layers[3](y.T).T)

    gemms = [name for name in kernels_of(body, sample(5, 64), precision="int4") if "int" in name]
    assert sorted(gemms) == ["int4 matmul", "int8 convolution", "int8 matmul", "int8 matmul"]


def test_a_norm_quantises_its_own_result(each_set):
    model = frozen(nn.LayerNorm(128), nn.Linear(128, 64), nn.GELU(), nn.Linear(64, 64))
    assert len(kernels_of(model, sample(2, 9, 128), precision="int8")) <= 4
    check_narrow(model, sample(2, 9, 128), layers=2)


@pytest.mark.parametrize("precision", ["int8", "int4"])
@cases("""
    linear(torch.cat([x[:, :37], x[:, 37:].exp()], 1))
    linear(x.view(-1, 8, 24).transpose(1, 2).flatten(1))
    linear(x.T.contiguous().T.softmax(0))
    linear(x.view(-1, 8, 24).softmax(2).flatten(1))
    linear(x[0].expand(3, -1)), linear(x.sum(0)), linear(x[[2, 0]])
    linear(x.cumsum(1).sin()), x.amax(1)
""")
def test_any_producer_may_be_quantised(line, precision):
    linear, function = frozen(nn.Linear(192, 48)), function_of(line, ["x", "linear"])
    x = sample(6, 192)
    got = fuseline.compile(lambda x: function(x, linear), precision=precision)(x)
    for pair in zip(*map(tree_leaves, (got, function(x, linear))), strict=True):
        assert error(*pair) < (0.11 if precision == "int4" else ERRORS["int8"])


def test_lines_and_transposed_convolutions():
    check_narrow(frozen(nn.Conv1d(32, 32, 5, padding=2)), sample(2, 32, 50))
    model = frozen(nn.ConvTranspose2d(32, 16, 4, 2, 1))
    check_narrow(model, sample(1, 32, 6, 7))


@pytest.mark.parametrize(
    ("name", "int8", "bfloat16"),
    [
        ("avx2", "vpmaddubsw", "fma"),
        ("avx2+vnni", "vpdpbusd", "fma"),
        ("avx512", "vpmaddubsw", "fma"),
        ("avx512+vnni+bf16", "vpdpbusd", "vdpbf16ps"),
        ("avx512+amx", "tdpbusd", "tdpbf16ps"),
        ("neon+dotprod+bf16", "sdot", "bfdot"),
        ("neon+i8mm", "smmla", "fma"),
    ],
)
def test_each_row_becomes_its_instruction(tmp_path, name, int8, bfloat16):
    model, target = frozen(nn.Linear(64, 64)), ARM if "neon" in name else X86
    if target == X86 != OWN:
        pytest.skip("there is no compiler for x86 here")
    for precision, instruction in ("int8", int8), ("bfloat16", bfloat16):
        program = fuseline.compile(model, (sample(40, 64),), precision=precision)
        program.build(tmp_path, target=target, cpu=name)
        code = subprocess.check_output(
            ["llvm-objdump-19", "-d", tmp_path / "libmodel.so"], text=True
        )
        assert re.search("fmadd|fmla" if instruction == "fma" else rf"\s{instruction}\s", code)


@pytest.mark.parametrize("sign", [1, -1])
def test_sums_never_saturate(each_set, sign):
    """All activations and all weights are at the ends of their ranges."""
    model = frozen(nn.ReLU(), nn.Conv2d(512, 16, 3, bias=False))
    model[1].weight.fill_(sign)
    model[1].weight[1::2, ::2] *= -1
    model[1].weight[1::2, 1] = 0
    x = torch.ones(1, 512, 4, 4)
    got, want = fuseline.compile(model, precision="int8")(x), model(x)
    assert (got - want).abs().max() < 0.15 * want.abs().max()


def test_outlier_channels_cost_little():
    model, x = frozen(nn.Linear(768, 64)), sample(16, 768)
    x[:, 5] *= 60
    model[0].weight[:, 5] /= 60
    assert error(fuseline.compile(model, precision="int8")(x), model(x)) < 0.06


def network():
    return frozen(
        *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 32, 1), nn.GELU()),
        *(nn.Flatten(), nn.Linear(32 * 25, 48), nn.LayerNorm(48), nn.Linear(48, 16)),
    )


def test_a_sample_depends_on_neither_the_batch_nor_the_threads():
    model, x = network(), sample(5, 16, 5, 5)
    x[3] *= 1e4
    whole = fuseline.compile(model, precision="int8", threads=16)(x)
    program = fuseline.compile(model, precision="int8", threads=1)
    for rows in slice(0, 1), slice(1, 3), slice(2, 5):
        assert torch.equal(program(x[rows]), whole[rows])


def test_one_plan_serves_dynamic_sizes():
    model = frozen(nn.Conv2d(16, 32, 3, padding=1), nn.Linear(16, 16))
    batch, height = torch.export.dims("batch", "height")
    shapes = ({0: batch, 2: height},)
    example = (sample(2, 16, 5, 16),)
    program = fuseline.compile(model, example, dynamic_shapes=shapes, precision="int8")
    for x in sample(3, 16, 9, 16), sample(7, 16, 2, 16):
        assert error(program(x), model(x)) < 0.03
    assert program.stats.compilations == 1
    assert program(sample(0, 16, 3, 16)).shape == (0, 32, 3, 16)


@pytest.mark.parametrize("value", [float("nan"), float("inf"), -float("inf")])
@pytest.mark.parametrize("taps", [1, 3])
def test_what_is_not_finite_reaches_its_own_outputs(each_set, value, taps):
    for model, x in [
        (frozen(nn.Conv2d(16, 16, taps, stride=2, padding=1)), sample(2, 16, 9, 9)),
        (frozen(nn.Linear(32, 16)), sample(2, 16, 9, 32)),
    ]:
        x[0, 3, 5, 5] = value
        got, want = fuseline.compile(model, precision="int8")(x), model(x)
        assert torch.equal(got.isfinite(), want.isfinite())
        assert error(got[want.isfinite()], want[want.isfinite()]) < ERRORS["int8"]


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_a_weight_that_is_not_finite_spoils_only_its_output(precision):
    model, x = frozen(nn.Linear(32, 16)), sample(4, 32)
    model[0].weight[3, 4] = float("inf")
    model[0].weight[5] = x[1] = 0
    model[0].weight[7, 9] = float("nan")
    got = fuseline.compile(model, precision=precision)(x)
    assert torch.equal(got.isfinite(), model(x).isfinite())


@pytest.mark.parametrize("precision", ERRORS)
def test_layers_that_gain_nothing_stay_in_floats(precision):
    frequencies = torch.rand(1, 64)
    model = frozen(nn.Conv2d(3, 32, 3), nn.Conv2d(32, 32, 3, groups=32), nn.Linear(16, 4))

    def body(x, positions):
        return model(x), positions @ frequencies

    inputs = sample(1, 3, 20, 20), torch.arange(5000.0)[:, None]
    got = fuseline.compile(body, precision=precision)(*inputs)
    torch.testing.assert_close(got, fuseline.compile(body)(*inputs), rtol=0, atol=0)


def test_named_modules_stay_in_float32():
    model, x = (
        frozen(frozen(nn.Linear(32, 32), nn.Linear(32, 32)), nn.Linear(32, 32)),
        sample(4, 32),
    )
    for kept in ["0", "1"], "*", ["0.?", "1"]:
        assert (
            error(fuseline.compile(model, precision="int8", keep_float32=kept)(x), model(x)) < 1e-5
        )
    assert error(fuseline.compile(model, precision="int8", keep_float32="0")(x), model(x)) > 1e-4
    with pytest.raises(fuseline.InvalidProgram, match="'head', but there is no such module"):
        fuseline.compile(model, precision="int8", keep_float32=["head"])


def test_an_unknown_precision_is_refused():
    with pytest.raises(fuseline.InvalidProgram, match="'int8' or 'int4', not 'fp8'"):
        fuseline.compile(network(), precision="fp8")


def test_copies_keep_their_precision():
    model, x = network(), sample(2, 16, 5, 5)
    for source in model, fuseline.capture(model, (x,)):
        program = fuseline.compile(source, precision="int8", keep_float32=["0"])
        for other in copy.deepcopy(program), pickle.loads(pickle.dumps(program)):
            assert torch.equal(other(x), program(x))


def test_torch_compile_takes_it(dynamo):
    model, x = frozen(nn.Linear(64, 64)), sample(4, 64)
    assert 1e-4 < error(dynamo(model, options={"precision": "int8"})(x), model(x)) < ERRORS["int8"]


def test_the_cost_is_shown(tmp_path):
    model, x = network(), sample(2, 16, 5, 5)
    program = fuseline.compile(model, precision="int8")
    shown = re.search(r"an error of <b>([\d.]+)", program.explain(x))
    assert float(shown[1]) == pytest.approx(error(program(x), model(x)), abs=1e-4)

    fuseline.capture(model, (x,)).save(tmp_path / "net.ir")
    text = command("run", tmp_path / "net.ir", "--precision", "int8", "--check")
    errors = [float(number) for number in re.findall(r"^  (0\.\d+)  aten::", text, re.M)]
    assert len(errors) == 4 and all(1e-3 < each < 0.1 for each in errors)
    assert f"error of the results: {errors[-1]:.4f}" in text


@pytest.mark.parametrize(("precision", "share"), [("int8", 0.3), ("bfloat16", 0.55)])
@pytest.mark.parametrize("processor", [None, "cortex-a53", "neoverse-n1", "max"])
def test_a_library_holds_narrow_weights_once_for_all_processors(
    tmp_path, precision, share, processor
):
    model, x, target = frozen(nn.Linear(256, 250)), sample(15, 256), ARM if processor else OWN
    built = fuseline.compile(model, (x,), precision=precision).build(tmp_path, target=target)
    assert built.plans > 1 and built.weight_bytes < share * 4 * model[0].weight.numel()
    under = processor and as_arm(processor)
    (got,) = Library(tmp_path, target=target, under=under)(x)
    assert 1e-4 < error(got, model(x)) < ERRORS[precision]


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_arms_instructions_give_what_they_mean(tmp_path, precision):
    model, x = network(), sample(3, 16, 5, 5)
    fuseline.compile(model, (x,), precision=precision).build(tmp_path, target=ARM)
    results = [
        Library(tmp_path, target=ARM, under=as_arm(name))(x)
        for name in ("cortex-a53", "neoverse-n1", "max")
    ]
    assert all(torch.equal(got, results[0][0]) for (got,) in results)


def test_a_library_for_named_extensions_needs_them(tmp_path):
    program = fuseline.compile(frozen(nn.Linear(32, 32)), (sample(5, 32),), precision="int8")
    assert program.build(tmp_path, target=ARM, cpu="neon+dotprod").plans == 1
    with pytest.raises(Failed) as refusal:
        Library(tmp_path, target=ARM, under=as_arm("cortex-a53"))
    assert refusal.value.args[0] == CPU


@pytest.mark.parametrize("isa", ["avx512+vnni", "neon+dotprod"])
def test_a_wide_first_layer_takes_a_pixel_in_each_step(isa, monkeypatch):
    monkeypatch.setenv("FUSELINE_ISA", isa)
    model, x = frozen(nn.Conv2d(3, 24, 7, 2, 3), nn.BatchNorm2d(24)), sample(2, 3, 30, 37)
    program = check_narrow(model, x)
    assert any("int8" in kernel.schedule for kernel in program.profile(x).kernels)
    x[1, 2, 4, 5] = math.nan
    assert torch.equal(program(x).isnan(), model(x).isnan())
