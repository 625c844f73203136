"""Neighbouring nests are computed tile by tile, and give the results that they would one by one."""

import random

import pytest
import torch
from torch import nn
from torch.export import Dim

import fuseline
from fuzz.memory import fenced
from support import assert_same_values, sample

pytestmark = pytest.mark.usefixtures("each_isa")


def frozen(*layers):
    return nn.Sequential(*layers).eval().requires_grad_(False)


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Gated(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.gate, self.up = nn.Linear(width, hidden), nn.Linear(width, hidden)
        self.down = nn.Linear(hidden, width)

    def forward(self, x):
        return self.down(self.gate(x).sigmoid() * self.up(x))


def schedules(program, x):
    return [kernel.schedule for kernel in program.profile(x).kernels]


def check_tiled(model, x, **options):
    """Plans for other numbers of cores have other groups. Returns the program for two."""
    two, *others = (fuseline.compile(model, threads=count, **options) for count in (2, 1, 64))
    got = two(fenced(x, at_end=True))
    for other in others:
        torch.testing.assert_close(other(x), got, rtol=0, atol=0, equal_nan=True)
    if "precision" not in options:
        assert_same_values(got, model(x))
    return two


def feed_forward():
    return frozen(Residual(nn.LayerNorm(32), nn.Linear(32, 160), nn.GELU(), nn.Linear(160, 32)))


def inverted_bottleneck(stride):
    depthwise = nn.Conv2d(48, 48, 3, stride, 1, groups=48)
    return frozen(
        *(nn.Conv2d(8, 48, 1), nn.ReLU6(), depthwise, nn.ReLU6(), nn.Conv2d(48, 8, 1))
    ).to(memory_format=torch.channels_last)


@pytest.mark.parametrize("precision", [None, "bfloat16", "int8", "int4"])
def test_a_feed_forward_block_keeps_its_hidden_values_out_of_the_arena(precision):
    x, options = sample(5003, 32), {"precision": precision} if precision else {}
    assert check_tiled(feed_forward(), x, **options).stats.arena_bytes < 5003 * 160


def test_a_gated_block_is_one_kernel():
    assert check_tiled(frozen(Gated(32, 160)), sample(5003, 32)).stats.kernels == 1


@pytest.mark.parametrize("stride", [1, 2])
def test_a_depthwise_layer_shares_its_tiles_with_its_neighbours(stride):
    x = sample(3, 8, 76, 60).contiguous(memory_format=torch.channels_last)
    assert check_tiled(inverted_bottleneck(stride), x).stats.kernels == 1


def test_a_pool_takes_its_rows_from_the_convolution():
    model = frozen(nn.Conv2d(16, 64, 1), nn.ReLU(), nn.MaxPool2d(2))
    x = sample(1, 16, 200, 100).contiguous(memory_format=torch.channels_last)
    assert check_tiled(model, x).stats.kernels == 1


def has_group_with(name, program, x):
    return any(name in each and " + " in each for each in schedules(program, x))


@pytest.mark.parametrize("sizes", [(1, 1203, 50), (2, 600, 50), (60, 33, 30)])
@pytest.mark.parametrize("padding", [0, 1])
def test_winograd_takes_lines_of_patches_or_whole_images(sizes, padding):
    layers = nn.Conv2d(8, 40, 1), nn.ReLU(), nn.Conv2d(40, 40, 3, 1, padding), nn.Conv2d(40, 8, 1)
    model = frozen(*layers).to(memory_format=torch.channels_last)
    x = sample(*sizes, 8).movedim(-1, 1)
    x[0, :, 7, 8] = x[-1, :, -1, -1] = torch.nan  # These patches are computed directly.
    assert has_group_with("winograd", check_tiled(model, x), x)


def test_a_convolution_in_groups_of_channels_is_cut_along_its_rows():
    model = frozen(nn.Conv2d(8, 64, 1), nn.Conv2d(64, 64, 2, groups=2), nn.Conv2d(64, 8, 1))
    x = sample(1, 800, 60, 8).movedim(-1, 1)
    assert check_tiled(model, x).stats.kernels == 1


@pytest.mark.parametrize("is_causal", [False, True])
def test_attention_shares_the_tiles_of_its_projections(is_causal):
    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.spread, self.gather = nn.Linear(16, 3 * 64), nn.Linear(64, 16)

        def forward(self, x):
            heads = self.spread(x).unflatten(-1, (3, 2, 32)).permute(2, 0, 3, 1, 4)
            mixed = nn.functional.scaled_dot_product_attention(*heads, is_causal=is_causal)
            return self.gather(mixed.transpose(1, 2).flatten(2))

    x = sample(96, 141, 16)
    assert has_group_with("attention", check_tiled(frozen(Attention()), x), x)


def test_a_product_of_batches_is_cut_between_its_matrices():
    class Gram(nn.Linear):
        def forward(self, x):
            features = super().forward(x)
            return features.mT @ features

    assert check_tiled(frozen(Gram(8, 24)), sample(900, 130, 8) / 8).stats.kernels == 1


def test_one_plan_has_tiles_for_many_rows_and_none_for_few():
    model = feed_forward()
    program = fuseline.compile(model, dynamic_shapes=({0: Dim.AUTO},), threads=2)
    for rows in 40, 20011, 3, 777:
        x = sample(rows, 32)
        assert_same_values(program(fenced(x, at_end=True)), model(x))
    assert program.stats.compilations == 1
    assert len(schedules(program, sample(20011, 32))) < len(schedules(program, sample(40, 32)))


def test_rows_that_need_all_earlier_rows_wait_for_them():
    class Mixer(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(16, 96), nn.Linear(96, 8)

        def forward(self, x):
            hidden = self.first(x)
            return self.second(hidden - hidden[-1] + hidden.roll(700, 0))

    check_tiled(frozen(Mixer()), sample(6000, 16))


def random_layer(choices, channels, dims):
    convolution = getattr(nn, f"Conv{dims}d")
    taps, stride = choices.choice([2, 3, 5]), choices.choice([1, 1, 2])
    window = taps, stride, choices.randint(0, taps // 2 + 1), choices.choice([1, 1, 2])
    wider = choices.choice([8, 24, 40])
    return choices.choice(
        [
            (convolution(channels, wider, 1), wider),
            (convolution(channels, wider, 3, 1, choices.randint(0, 2)), wider),
            (convolution(channels, wider, *window), wider),
            (convolution(channels, channels, *window, groups=channels), channels),
            (Residual(convolution(channels, channels, 3, 1, 1, groups=channels)), channels),
            (getattr(nn, f"AvgPool{dims}d")(taps, stride), channels),
            (nn.Softmax(1), channels),
        ]
    )


@pytest.mark.parametrize("seed", range(8))
def test_random_chains_of_windows(seed):
    choices = random.Random(seed)
    dims, channels, layers = choices.choice([1, 2, 2, 3]), 16, []
    for _ in range(4):
        layer, channels = random_layer(choices, channels, dims)
        layers += layer, nn.Tanh()
    sizes = {1: [12001], 2: [choices.choice([160, 161]), 96], 3: [64, 40, 40]}[dims]
    check_tiled(frozen(*layers), sample(choices.choice([1, 1, 2, 4]), 16, *sizes))
