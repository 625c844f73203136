"""Convolutions and the layouts around them, against eager and the interpreter."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fuseline
from fuzz.memory import fenced
from support import (
    INF,
    NAN,
    assert_same,
    assert_same_values,
    cases,
    check,
    function_of,
    kernels_of,
    plan_of,
    sample,
)


def weight(*sizes, dtype=torch.float32):
    values = sample(*sizes, dtype=dtype)
    return values / values[0].numel() ** 0.5 if dtype.is_floating_point else values


def norm(channels):
    layer = nn.BatchNorm2d(channels)
    for tensor in (layer.weight, layer.bias, layer.running_mean):
        nn.init.normal_(tensor)
    nn.init.uniform_(layer.running_var, 0.5, 2)
    return layer


def frozen(*layers):
    return nn.Sequential(*layers).eval().requires_grad_(False)


@cases("""
    (2, 3, 17, 19), (20, 3, 7, 7), dict(stride=2, padding=3)
    (1, 24, 9, 11), (70, 24, 1, 1), dict()
    (2, 24, 9, 11), (33, 24, 1, 1), dict(stride=2)
    (2, 9, 10, 7), (17, 9, 3, 2), dict(stride=(2, 1), padding=(1, 2), dilation=(1, 2))
    (1, 610, 3, 4), (8, 610, 2, 2), dict(padding=1)
    (1, 130, 6, 5), (8, 130, 3, 3), dict(stride=2)
    (2, 24, 8, 8), (30, 4, 3, 3), dict(padding=1, groups=6)
    (2, 44, 7, 9), (44, 4, 3, 3), dict(padding=1, groups=11)
    (1, 24, 9, 9), (24, 8, 3, 5), dict(padding=1, stride=2, groups=3)
    (1, 10, 8, 8), (20, 1, 3, 3), dict(padding=1, groups=10)
    (1, 1, 12, 9), (1, 1, 3, 3), dict(padding=2)
    (2, 37, 13, 14), (37, 1, 3, 3), dict(padding=1, groups=37)
    (1, 300, 9, 19), (300, 1, 5, 5), dict(padding=2, stride=2, groups=300)
    (1, 3, 9, 10), (3, 1, 3, 4), dict(padding="same", dilation=2, groups=3)
    (2, 16, 50), (16, 1, 35), dict(padding=17, groups=16)
    (2, 16, 50), (16, 16, 3), dict(dilation=8)
    (1, 1, 300), (40, 1, 10), dict(stride=5)
    (12, 30), (5, 12, 4), dict(padding="same")
    (1, 9, 5, 6, 7), (10, 9, 3, 2, 3), dict(padding=1, stride=(1, 2, 1))
    (2, 8, 5, 4, 9), (8, 1, 3, 3, 3), dict(padding=1, groups=8)
    (1, 64, 14, 14), (70, 64, 3, 3), dict(padding=1)
    (2, 37, 9, 6), (48, 37, 3, 3), dict(padding=(0, 2))
    (1, 130, 5, 5), (130, 130, 3, 3), dict(padding=1)
    (1, 16, 61, 130), (20, 16, 3, 3), dict(padding=1)
""")
def test_each_schedule(line, each_isa):
    sizes, taps, options = eval(line)
    convolve = {3: F.conv1d, 4: F.conv2d, 5: F.conv3d}[len(taps)]
    x, w, b = sample(*sizes), weight(*taps), sample(taps[0])
    program = check(lambda x: convolve(x, w, b, **options).relu(), x)
    assert_same(program(fenced(x, True)), program(x))

    # With the channels innermost the input is read in place, and these weights are not packed.
    x = x.movedim(-len(taps) + 1, -1).contiguous()
    program = fuseline.compile(lambda x, w: convolve(x.movedim(-1, -len(taps) + 1), w, **options))
    want = convolve(x.movedim(-1, -len(taps) + 1), w, **options)
    for at_end in (False, True):
        got = program(fenced(x, at_end), fenced(w, at_end))
        torch.testing.assert_close(got, want, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16, torch.int64])
@pytest.mark.parametrize("groups", [1, 12])
def test_other_dtypes(dtype, groups):
    w = weight(12, 12 // groups, 3, 3, dtype=dtype)
    check(lambda x: F.conv2d(x, w, padding=1, groups=groups), sample(2, 12, 7, 6, dtype=dtype))


@cases("""
    F.conv_transpose2d(x, w, w[0, :, 0, 0], stride=2, padding=1, output_padding=1)
    F.conv_transpose2d(x, w, stride=(3, 1), padding=(0, 2), dilation=2, groups=2)
    F.conv_transpose2d(x, w[..., :2, :2], stride=2), F.conv_transpose2d(x[0], w, stride=4)
    F.conv_transpose1d(x[:, :, 0], w[..., 0], stride=2, padding=2)
    F.conv_transpose3d(x[:, :, None], w[:, :, :, None], stride=2)
    F.conv2d(x[:0], w.transpose(0, 1))
    F.conv2d(x.to(memory_format=torch.channels_last), w.transpose(0, 1).contiguous())
    F.conv2d(x[:, :6], w.to(memory_format=torch.channels_last))
""")
def test_forms(line):
    w = weight(10, 6, 3, 3)
    body = function_of(line, "xw")
    check(lambda x: body(x, w), sample(2, 10, 5, 7))
    check(body, sample(2, 10, 5, 7), w)


@pytest.mark.parametrize("stride, dilation", [(2, 1), (3, 2), (4, 6), (5, 1)])
def test_a_nan_reaches_only_the_transposed_outputs_that_it_meets(stride, dilation):
    x, w = sample(1, 9, 6, 5), weight(9, 4, 3, 4)
    x[0, 2, 3, 1] = NAN
    check(lambda x: F.conv_transpose2d(x, w, stride=stride, dilation=dilation, padding=1), x)


@cases("""
    y.flatten(1) * 2, y.flatten(2).mT.sum(1), y[:, 3:9, 1:] + 1
    y.view(2, 2, 8, 6, 6).transpose(1, 2).reshape(2, 16, 6, 6).tanh()
    F.conv2d(torch.cat([y, y.relu(), x], 1)[:, 20:32], w, padding=1) + y
    F.layer_norm(y.permute(0, 2, 3, 1), (16,)).permute(0, 3, 1, 2) + y
    y * y.mean((2, 3), keepdim=True).sigmoid(), F.group_norm(y, 4), y.softmax(1), y.cumsum(3)
    F.max_pool2d(y, 3, 2, 1), F.avg_pool2d(y, 2), F.interpolate(y, scale_factor=1.5)
    (y[:, :3].mul_(2), y.relu_(), y.view(-1)[::7].zero_(), F.conv2d(y[:, :12], w))
    x.add_(y[:, :12]), y, y.flip(1)
""")
def test_a_chosen_layout_is_not_seen(line):
    w = weight(16, 12, 3, 3)
    body = function_of(line, "xyw")

    def function(x):
        return body(x, F.conv2d(x, w, padding=1), w)

    x = sample(2, 12, 6, 6)
    ours, theirs = x.clone(), x.clone()
    assert_same(fuseline.compile(function, strict=True)(ours), function(theirs))
    assert_same(ours, theirs)


def test_a_residual_block_is_a_kernel_for_each_convolution():
    first = frozen(nn.Conv2d(16, 8, 1), norm(8), nn.ReLU(inplace=True))
    second = frozen(nn.Conv2d(8, 8, 3, padding=1, groups=8), norm(8), nn.SiLU())
    third = frozen(nn.Conv2d(8, 16, 1, bias=False), norm(16))
    x = sample(1, 16, 9, 9).to(memory_format=torch.channels_last)
    assert check(lambda x: (third(second(first(x))) + x).relu(), x).stats.kernels == 3


def test_exact_keeps_the_plain_arithmetic():
    model = frozen(nn.Conv2d(64, 64, 3, padding=1), norm(64))
    x = sample(1, 64, 16, 16)
    x[0, 0, 5, 5] = INF
    exact = fuseline.compile(model, exact=True)(x)
    assert torch.equal(exact.isfinite(), model(x).isfinite())
    assert "winograd" in kernels_of(model, x)
    assert "winograd" not in kernels_of(model, x, exact=True)


def test_a_norm_that_is_not_finite_is_not_folded():
    model = frozen(nn.Conv2d(8, 8, 1), norm(8))
    model[1].weight[2] = INF
    x = sample(1, 8, 4, 4)
    graph = fuseline.capture(model, (x,))
    assert_same(fuseline.compile(graph)(x), fuseline.interpret(graph, x))


def test_results_do_not_depend_on_the_threads():
    model = frozen(nn.Conv2d(32, 32, 3, padding=1), nn.Conv2d(32, 70, 3, 2))
    graph = fuseline.capture(model, (x := sample(1, 32, 70, 70),))
    first, *others = (fuseline.compile(graph, threads=threads)(x) for threads in (1, 2, 7))
    assert all(torch.equal(first, other) for other in others)


class Bottleneck(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = frozen(nn.Conv2d(3, 16, 3, padding=1), norm(16), nn.ReLU())
        self.wide = frozen(nn.Conv2d(16, 48, 1), nn.SiLU(), nn.Conv2d(48, 48, 3, 1, 1, groups=48))
        self.gate = frozen(nn.AdaptiveAvgPool2d(1), nn.Conv2d(48, 48, 1), nn.Sigmoid())
        self.narrow = frozen(nn.Linear(48, 16))
        self.head = frozen(nn.MaxPool2d(3, 8, 1), nn.Conv2d(16, 8, 3))

    def forward(self, x, shift):
        x = self.stem(x) + shift
        y = self.wide(x)
        y = x + self.narrow((y * self.gate(y)).movedim(1, -1)).movedim(-1, 1)
        return self.head(y), x[:, 1:3], self.wide(y - y.mean(0)).flip(0)


@pytest.mark.parametrize("batch", ["14", "batch"])
def test_a_large_batch_runs_in_tiles(batch, monkeypatch):
    monkeypatch.setenv("FUSELINE_ISA", "avx2")  # This fixes the sizes of the caches.
    side = 56 if batch == "14" else 96
    model, inputs = Bottleneck(), (sample(14, 3, side, side), sample(14, 16, 1, 1))
    sizes = [{0: torch.export.Dim("batch")}] * 2 if batch == "batch" else None
    program = fuseline.compile(model, inputs, dynamic_shapes=sizes, threads=2)
    for count in [14, 5, 2] if sizes else [14]:
        x, shift = (each[:count] for each in inputs)
        assert_same(program(x, shift), model(x, shift))
    assert program.stats.compilations == 1

    graph = fuseline.capture(frozen(model.stem, model.wide, nn.AvgPool2d(8)), inputs[:1])
    program = fuseline.compile(graph, inputs[:1], threads=2)
    assert program.stats.arena_bytes < 14 * 48 * side * side * 4
    operations = sum(kernel.operations for kernel in program.profile(inputs[0]).kernels)
    assert operations > 2 * 14 * side * side * (27 * 16 + 16 * 48 + 9 * 48)


def test_one_plan_serves_all_batches_and_image_sizes(each_isa):
    model = frozen(
        *(nn.Conv2d(3, 32, 3, 2, 1), norm(32), nn.ReLU(), nn.MaxPool2d(3, 2, 1)),
        *(nn.Conv2d(32, 32, 3, padding=1), nn.Conv2d(32, 32, 3, 1, 1, groups=32)),
        *(nn.Conv2d(32, 20, 3), nn.Conv2d(20, 9, 1, 2), nn.AdaptiveAvgPool2d(1)),
    )
    graph = fuseline.capture(model, (sample(2, 3, 40, 44),))
    graph.inputs[0].type = "Float(batch, 3, height, width)"
    program = fuseline.compile(graph)
    for sizes in [(2, 40, 44), (1, 33, 70), (3, 61, 23), (1, 130, 129)]:
        x = sample(sizes[0], 3, *sizes[1:])
        assert_same(program(x), model(x))
    assert program.stats.compilations == 1


@pytest.mark.parametrize(
    "sizes, dtype, message",
    [
        ((4, 2, 3, 3), torch.float32, "does not suit 3 channels"),
        ((4, 3, 3, 6), torch.float32, "larger than the padded input"),
        ((4, 3, 3, 3), torch.float64, "one dtype"),
    ],
)
def test_wrong_weights(sizes, dtype, message):
    graph = fuseline.parse("graph(%x, %w): %y : Tensor = aten::conv2d(%x, %w) return (%y)")
    with pytest.raises(fuseline.InvalidProgram, match=message):
        fuseline.compile(graph)(sample(1, 3, 5, 5), sample(*sizes, dtype=dtype))


def test_a_small_model_stays_on_its_caller(each_isa):
    layers = [layer for n in range(6) for layer in (nn.Conv1d(16, 16, 3, dilation=2**n), nn.Tanh())]
    plan = plan_of(fuseline.capture(frozen(*layers), (sample(1, 16, 190),)), "--threads", "8")
    shares = re.findall(r"(\d+) items, at least (\d+) to a task", plan)
    assert shares and all(int(items) <= int(grain) for items, grain in shares)


def test_a_pretrained_resnet_gives_the_classes_of_eager():
    from transformers import AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    images = F.interpolate(sample(4, 3, 14, 14), size=224, mode="bilinear")
    with torch.no_grad():
        got, want = fuseline.compile(model, strict=True)(images).logits, model(images).logits
    assert got.argmax(1).tolist() == want.argmax(1).tolist()
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


@pytest.mark.usefixtures("each_isa")
@pytest.mark.parametrize(
    ("sizes", "filters", "padding"),
    [((2, 24, 45, 50), 40, 1), ((1, 136, 13, 14), 72, 1), ((1, 96, 7, 7), 96, 0)],
)
def test_missing_data_reaches_only_its_own_outputs(sizes, filters, padding):
    """Rasters mark it by a NaN or by a huge number. One channel has larger units than the rest."""
    layer = torch.nn.Conv2d(sizes[1], filters, 3, padding=padding)
    model = torch.nn.Sequential(layer, torch.nn.BatchNorm2d(filters)).eval().requires_grad_(False)
    model[1].weight.uniform_(0.5, 1)
    layer.weight[:, 0] /= 1e5
    clean = sample(*sizes)
    clean[:, 0] *= 1e5
    assert "winograd" in kernels_of(model, clean)
    program = fuseline.compile(model)
    for value in float("nan"), float("inf"), -3.4e38, 1e9, -9999:
        x = clean.clone()
        x[0, 5, 0, 0] = x[-1, -1, -1, -2] = x[0, 1, sizes[2] // 2, 3] = value
        got, want = program(x), copy.deepcopy(model).double()(x.double()).float()
        is_reached = F.max_pool2d((x != clean).any(1, keepdim=True).float(), 3, 1, padding) > 0
        assert_same_values(got.masked_fill(is_reached, 0), want.masked_fill(is_reached, 0))
        torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-3, equal_nan=True)


def test_an_infinite_weight_reaches_only_its_own_filter():
    layer, x = torch.nn.Conv2d(32, 32, 3).requires_grad_(False), sample(1, 32, 30, 30)
    layer.weight[3, 4, 1, 2] = float("inf")
    assert "winograd" in kernels_of(layer, x)
    assert_same_values(fuseline.compile(layer)(x), layer(x))
