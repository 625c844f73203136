"""Norms with statistics, sampling, patches, embedding bags and dropouts against eager."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fuseline
from support import INF, NAN, assert_same, cases, check, function_of, sample


@pytest.mark.parametrize(
    "dtype, memory_format",
    [(torch.float64, torch.contiguous_format), (torch.float32, torch.channels_last)],
)
@cases("""
    F.batch_norm(x, None, None, w, w, True), F.instance_norm(x, weight=w)
    F.local_response_norm(x, 3), torch._weight_norm(x, w.view(1, 8, 1, 1), 1)
    torch.native_group_norm(x, w, None, 2, 8, 54, 4, 1e-5), torch._fused_rms_norm(x, [9], None, 0.1)
    torch._native_batch_norm_legit_no_training(x, w, None, w, w.abs(), 0.1, 1e-5)
    torch.ops.aten._native_batch_norm_legit_functional(x, None, w, w, w.abs(), True, 0.3, 1e-5)
    F.interpolate(x, (11, 4), mode="bicubic"), F.interpolate(x, 5, None, "bicubic", True)
    F.interpolate(x, (4, 13), mode="bilinear", antialias=True)
    F.interpolate(x.flatten(2)[None], (1, 3), mode="bicubic", antialias=True)
    F.interpolate(x, None, 0.6, "bicubic", antialias=True)
    F.interpolate(x, None, 0.6, "lanczos", antialias=True)
    F.unfold(x, (2, 3), 2, 1, (1, 2))
    F.fold(x.flatten(2)[..., :12], (4, 5), 2, 2, 1, (1, 2)), F.channel_shuffle(x, 2)
    F.pixel_shuffle(x, 2), F.pixel_unshuffle(x, 3)
    torch.conv_tbc(x[0].mT.contiguous(), x[1, :3].contiguous(), x[0, 0, 0].contiguous(), 1)
    F.max_unpool2d(*F.max_pool2d(x, 3, return_indices=True), 3), F.adaptive_avg_pool3d(x[None], 2)
    F.fractional_max_pool2d(x, 2, (3, 5), None, True, x[..., 0, :2].sigmoid())
    F.fractional_max_pool3d(x, 2, (4, 3, 1), None, True, x[None, :, 0, 0, :3].sigmoid())
    torch.ops.aten.reflection_pad2d(x, [1, 2, 3, 0]), torch.ops.aten.replication_pad1d(x[0], [2, 1])
    torch.nn.utils.rnn.pad_sequence([x[0, :3], x[1]], padding_value=2, padding_side="left")
    F.rrelu(x), F.dropout2d(x, 0.5, False), F.affine_grid(x[:, 0, :2, :3], [2, 1, 4, 5], False)
""")
def test_of_images(line, dtype, memory_format):
    if "lanczos" in line and not hasattr(torch.ops.aten, "_upsample_lanczos2d_aa"):
        pytest.skip("this release of PyTorch lacks it")
    x = sample(2, 8, 6, 9, dtype=dtype).to(memory_format=memory_format)
    check(function_of(line, "xw"), x, sample(8, dtype=dtype))


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_bytes_are_resampled_in_fixed_point(mode):
    def body(x):
        return [F.interpolate(x, (7, 31), mode=mode, antialias=blurs) for blurs in (False, True)]

    check(body, torch.randint(256, (1, 3, 20, 17), dtype=torch.uint8))


@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
def test_grid_sample(mode):
    def body(x, grid):
        ways = [("zeros", False), ("border", True), ("reflection", False), ("reflection", True)]
        planes = [F.grid_sample(x[:, :, 0], grid[:, 0, ..., :2], mode, *way) for way in ways]
        return planes if mode == "bicubic" else [*planes, F.grid_sample(x, grid, mode, *ways[0])]

    check(body, sample(2, 3, 4, 5, 6).double(), sample(2, 2, 3, 7, 3).double() * 1.5)


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_grid_sample_at_places_that_are_not_finite(padding):
    def body(x, grid):
        pairs = (x, grid), (x[:, :, 0], grid[:, 0, ..., :2])
        return [F.grid_sample(*pair, "bilinear", padding, True) for pair in pairs]

    grid = torch.zeros(1, 1, 1, 3, 3)
    grid[..., 0] = torch.tensor([NAN, INF, -INF])
    check(body, sample(1, 2, 3, 3, 3), grid)


@pytest.mark.parametrize("layer", [nn.BatchNorm1d, nn.InstanceNorm1d])
def test_a_norm_that_trains_keeps_its_statistics(layer):
    module = nn.Sequential(layer(3, track_running_stats=True)).requires_grad_(False)
    module.forward = lambda x: (module[0](x), module[0].running_mean * 1, module[0].running_var * 1)
    program = fuseline.compile(module, strict=True)
    for batch in (4, 4, 2):
        x = sample(batch, 3, 5) + 2
        assert_same(program(x), module(x))


def test_statistics_are_written_though_the_result_is_unused():
    def body(x, mean, variance):
        F.batch_norm(x, mean, variance, training=True)
        F.batch_norm(x, mean, variance, training=True)
        return x + 1

    theirs = sample(4, 3), sample(3), sample(3).abs()
    ours = copy.deepcopy(theirs)
    assert_same((fuseline.compile(body, strict=True)(*ours), ours), (body(*theirs), theirs))


@cases("""
    F.embedding_bag(i, w, o, mode="sum", per_sample_weights=w[i, 0]), F.embedding_bag(i, w, o)
    F.embedding_bag(i, w, o, mode="max", padding_idx=1), F.embedding_bag(i.view(3, 3).int(), w)
    torch.ops.aten._embedding_bag(w, i, o, False, 2, False, None, True, 4)
    F.embedding(i, w.clone(), max_norm=1.5), torch.embedding_renorm_(w.clone(), i[:3], 1, 1)
""")
def test_embeddings(line):
    weight = sample(6, 19)
    weight[3, :2] = NAN if "max_norm" not in line else 0
    indices, offsets = torch.tensor([3, 0, 1, 1, 5, 3, 2, 4, 4]), torch.tensor([0, 2, 2, 4, 9])
    check(function_of(line, "wio"), weight, indices, offsets)


@pytest.mark.parametrize("width", [1, 3, 16, 75])
@cases("""
    F.embedding_bag(i, w, o, padding_idx=2), F.embedding_bag(i, w, o, include_last_offset=True)
    F.embedding_bag(torch.cat([i, i[:7]]), w, o).relu(), F.embedding_bag(i[:0], w, o * 0)
    F.embedding_bag(i.view(20, 10).T.flatten(), w, o).softmax(1), F.embedding(i, w).mean(0)
    F.embedding_bag(i, w.bfloat16(), o[:1]), F.embedding_bag(i, w.T.contiguous().T.double(), o)
""")
def test_bags_of_any_length(line, width):
    offsets = torch.tensor([0, 0, 1, 18, 18, 150, 200])
    check(function_of(line, "wio"), sample(9, width), torch.randint(9, (200,)), offsets)


def test_one_plan_serves_any_number_of_bags_and_stores_no_rows():
    weight = sample(50, 64)
    program = fuseline.compile(lambda i, o: F.embedding_bag(i, weight, o))
    for count, bags in (30, 4), (50, 7), (5000, 9), (7, 20), (900, 2):
        indices, offsets = torch.randint(50, (count,)), torch.randint(count, (bags,)).sort().values
        offsets[0] = 0
        assert_same(program(indices, offsets), F.embedding_bag(indices, weight, offsets))
    assert program.stats.compilations == 2 and program.stats.arena_bytes < 900 * 64


@pytest.mark.parametrize("channels", [1, 3, 20])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_bytes_are_resized_in_any_layout(channels, memory_format):
    line = """[
        F.interpolate(x, size, mode=mode, antialias=antialias)
        for size, mode, antialias in (
            ((13, 17), "bicubic", True), ((37, 70), "bilinear", False), ((20, 45), "bilinear", True)
        )
    ]"""
    image = torch.randint(256, (2, channels, 37, 45), dtype=torch.uint8)
    check(function_of(line, "x"), image.contiguous(memory_format=memory_format))


@pytest.mark.parametrize("offsets", [[1, 2], [0, 3, 2], [0, 5]])
def test_bad_offsets_are_an_error(offsets):
    program = fuseline.compile(lambda i, w, o: F.embedding_bag(i, w, o))
    with pytest.raises(fuseline.ExecutionError, match="offsets must rise"):
        program(torch.arange(4), sample(4, 2), torch.tensor(offsets))


def drawn(line, x):
    program = fuseline.compile(function_of(line, "x"), strict=True)
    first = program(x)
    assert not torch.equal(first, program(x))
    return first


def test_channels_are_dropped_whole():
    result = drawn("F.dropout2d(x * 1, 0.25, inplace=True)", torch.ones(50, 80, 2, 3)).flatten(2)
    assert torch.equal(result.amin(2), result.amax(2))
    assert result.unique().tolist() == pytest.approx([0, 4 / 3])
    assert result.mean() == pytest.approx(1, abs=0.05)


def test_alpha_dropout_keeps_the_mean_and_the_variance():
    result = drawn("F.alpha_dropout(x, 0.3, True)", sample(100_000))
    assert (result.mean(), result.std()) == pytest.approx((0, 1), abs=0.02)


def test_random_slopes_fill_their_range():
    slopes = -drawn("F.rrelu(x, 0.2, 0.6, True)", -torch.ones(10_000))
    assert (slopes.min(), slopes.mean(), slopes.max()) == pytest.approx((0.2, 0.4, 0.6), abs=0.01)


def test_two_attentions_drop_different_weights():
    attend = "F.scaled_dot_product_attention(x, x, x, dropout_p=0.5)"
    first, second = drawn(f"torch.stack([{attend}, {attend}])", torch.ones(4, 2, 64, 8))
    assert not torch.equal(first, second)
    assert first.mean() == pytest.approx(1, abs=0.03)
