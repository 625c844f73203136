"""Models that arrive quantised, or in 16-bit floats."""

import pytest
import torch
import torch.ao.quantization.fx._decomposed  # noqa: F401
import torch.nn.functional as F
from torch import nn

import fuseline
from support import assert_same_values, cases, function_of, kernels_of, plan_of, sample

PT2E = torch.ops.quantized_decomposed


@cases("""
    F.linear(x, w.float()) * s
    F.linear(x, w.float() * s[:, None])
    x @ (s * w.float())
    aten._weight_int8pack_mm(x, w, s)
    F.linear(x, pt2e.dequantize_per_channel(w, s, zeros, 0, -128, 127, torch.int8))
    F.linear(x, pt2e.dequantize_per_tensor(w, 0.1, 0, -128, 127, torch.int8))
    F.conv1d(x.T, w.view(64, 256, 4).float() * s[:64, None, None])
""")
def test_stored_weights_are_never_widened(line, tmp_path):
    function = function_of(line, ["x", "w", "s", "zeros", "pt2e"])
    stored = sample(256, 256, dtype=torch.int8), torch.rand(256) / 50, torch.zeros(256).long()

    def body(x):
        return function(x, *stored, PT2E)

    x = sample(4, 256)
    program = fuseline.compile(body, (x,), strict=True)
    assert_same_values(program(x), body(x))
    assert len(kernels_of(body, x)) <= 2
    built = program.build(tmp_path)
    assert built.weight_bytes < 1.1 * stored[0].numel() and built.context_bytes < 100_000


def test_arithmetic_on_16_bit_weights_is_still_folded():
    class Merged(nn.Linear):
        def forward(self, x):
            return x @ (self.weight * 2 - self.bias)

    program = fuseline.compile(Merged(400, 400).bfloat16().requires_grad_(False))
    program(sample(3, 400, dtype=torch.bfloat16))
    assert not {"aten::mul", "aten::sub"} & {node.kind for node in program.graph.nodes}


@pytest.mark.parametrize("isa", ["avx2", "avx2+vnni", "avx512+vnni", "neon", "neon+dotprod"])
@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8])
def test_products_of_bytes_are_exact(monkeypatch, isa, dtype):
    monkeypatch.setenv("FUSELINE_ISA", isa)
    weight = torch.randint(-128, 128, (37, 2000), dtype=torch.int8)
    x = torch.randint(0, 256, (9, 2000)).to(dtype)
    weight[0], weight[1], x[0], x[1] = -128, 127, torch.iinfo(dtype).min, torch.iinfo(dtype).max

    def body(x):
        return torch.ops.aten._int_mm(x, weight.T)

    assert torch.equal(fuseline.compile(body)(x), x.int() @ weight.T.int())
    assert ("int8 matmul" in kernels_of(body, x)) == (isa != "neon")


@pytest.mark.parametrize("isa", ["avx2", "avx512+vnni", "avx512+amx", "neon+dotprod"])
@pytest.mark.parametrize(
    ("dtype", "zero"), [(torch.int8, -7), (torch.uint8, 131), (torch.uint8, 0)]
)
@pytest.mark.parametrize("sizes", [(40, 64), (40, 64, 3, 3)])
def test_pt2e_layers_multiply_their_bytes(monkeypatch, isa, dtype, zero, sizes):
    monkeypatch.setenv("FUSELINE_ISA", isa)
    grid = 0.02, zero, torch.iinfo(dtype).min, torch.iinfo(dtype).max, dtype
    stored = torch.randint(-128, 128, sizes, dtype=torch.int8), torch.rand(40) / 2000

    def body(x):
        x = PT2E.dequantize_per_tensor(PT2E.quantize_per_tensor(x, *grid), *grid)
        weight = PT2E.dequantize_per_channel(
            *stored, torch.zeros(40).long(), 0, -128, 127, torch.int8
        )
        return F.linear(x, weight) if len(sizes) == 2 else F.conv2d(x, weight, padding=1)

    x = sample(2, 64, 5, 64)
    assert_same_values(fuseline.compile(body, strict=True)(x), body(x))
    assert any("int8" in name for name in kernels_of(body, x))
    assert not any("int8" in name for name in kernels_of(body, x, exact=True))


def test_a_bfloat16_module_uses_its_dot_product_unless_exact(monkeypatch):
    monkeypatch.setenv("FUSELINE_ISA", "avx512+bf16")
    model = nn.Linear(64, 48).bfloat16().requires_grad_(False)
    x = sample(2, 5, 64, dtype=torch.bfloat16)
    assert_same_values(fuseline.compile(model)(x), model(x))
    graph = fuseline.capture(model, (x,))
    assert "vdpbf16ps" in plan_of(graph) and "vdpbf16ps" not in plan_of(graph, "--exact")


@pytest.mark.parametrize("scale_dtype", [torch.float32, torch.float64])
def test_pt2e_pairs_give_eagers_results(scale_dtype):
    whole = 0.1, 3, -128, 127, torch.int8

    def round_trips(x, scales, zeros):
        by_channel = scales, zeros, 1, 0, 200, torch.uint8
        a, b = PT2E.quantize_per_tensor(x, *whole), PT2E.quantize_per_channel(x, *by_channel)
        half = PT2E.dequantize_per_tensor(a, *whole, out_dtype=torch.float16)
        return a, b, half, PT2E.dequantize_per_channel(b, *by_channel)

    inputs = sample(4, 5, 6) * 8, torch.rand(5, dtype=scale_dtype) + 0.05, torch.arange(5) * 30
    got = fuseline.compile(round_trips, strict=True)(*inputs)
    torch.testing.assert_close(got, round_trips(*inputs), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore")
def test_a_module_with_packed_parameters_is_copied_and_runs():
    layers = nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 1)).eval()
    model, x = torch.ao.quantization.quantize_dynamic(layers, {nn.Linear}), sample(4, 3)
    torch.testing.assert_close(fuseline.compile(model)(x), model(x))
