"""Work is cut differently for many cores, and the results stay the same to the bit."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fuseline
from support import assert_same_values, kernels_of, sample

pytestmark = pytest.mark.usefixtures("each_isa")


def frozen(*layers):
    return nn.Sequential(*layers).eval().requires_grad_(False)


def check_any_threads(function, *inputs):
    """Returns the schedules of the kernels for 64 threads."""
    graph = fuseline.capture(function, inputs)
    one, *others = (fuseline.compile(graph, threads=count)(*inputs) for count in (1, 6, 64))
    assert_same_values(one, function(*inputs))
    for other in others:
        torch.testing.assert_close(other, one, rtol=0, atol=0, equal_nan=True)
    return kernels_of(function, *inputs, threads=64)


@pytest.mark.parametrize("rows", [1, 3, 7])
def test_a_gemm_with_few_rows_is_split_along_k(rows):
    layer = frozen(nn.Linear(4001, 75), nn.GELU())
    x = sample(rows, 4001) / 8
    assert check_any_threads(layer, x) == ["matmul", "matmul output"]
    assert kernels_of(layer, x, threads=1) == ["matmul"]


@pytest.mark.parametrize("dtype", [torch.float64, torch.int32])
def test_a_batch_of_gemms_without_weights_is_split_along_k(dtype):
    a, b = sample(2, 5, 9000, dtype=dtype), sample(2, 21, 9000, dtype=dtype)
    assert "matmul output" in check_any_threads(lambda a, b: a @ b.mT + 1, a, b)


def test_a_convolution_with_few_outputs_is_split_along_its_taps():
    layer = frozen(nn.Conv2d(700, 40, 3, stride=2, padding=1), nn.ReLU())
    assert "convolution output" in check_any_threads(layer, sample(1, 700, 5, 5) / 8)


def test_each_thread_may_keep_to_a_few_panels():
    check_any_threads(frozen(nn.Linear(200, 1000)), sample(31, 200))


@pytest.mark.parametrize("outlier", [0.0, float("nan"), float("inf")])
def test_winograds_stages_are_cut_apart(outlier):
    layer = frozen(nn.Conv2d(136, 72, 3, padding=1), nn.ReLU())
    x = sample(1, 136, 13, 14) / 8
    x[0, 5, 6, 7] = outlier
    assert "winograd output" in check_any_threads(layer, x)
    assert "winograd output" not in kernels_of(layer, x, threads=1)


def test_winograd_in_one_kernel_equals_that_in_several():
    layer, x = frozen(nn.Conv2d(24, 24, 3, padding=1)), sample(1, 24, 70, 70) / 8
    assert "winograd input" in check_any_threads(layer, x)
    assert "winograd input" not in kernels_of(layer, x, threads=1)


def test_depthwise_channels_are_shared_out():
    check_any_threads(frozen(nn.Conv2d(200, 200, 3, groups=200), nn.SiLU()), sample(1, 200, 9, 9))


@pytest.mark.parametrize(("queries", "is_causal"), [(50, False), (301, False), (301, True)])
def test_blocks_of_queries_follow_the_threads(queries, is_causal):
    def attend(query, key, value):
        return F.scaled_dot_product_attention(query, key, value, is_causal=is_causal)

    check_any_threads(attend, sample(2, queries, 20), sample(2, 301, 20), sample(2, 301, 24))


@pytest.mark.parametrize("queries", [1, 3])
def test_decoding_is_split_along_the_keys(queries):
    # One head sees nothing of the first blocks, and one nothing of the last.
    mask = torch.ones(3, queries, 1100, dtype=torch.bool)
    mask[0, :, :700] = mask[1, :, 5:] = False
    inputs = sample(3, queries, 20) * 3, sample(3, 1100, 20), sample(3, 1100, 21), mask
    assert "attention output" in check_any_threads(F.scaled_dot_product_attention, *inputs)


def test_decoding_keeps_rows_that_see_nothing_or_nan_apart():
    query, key, value = sample(3, 1, 16), sample(3, 900, 16), sample(3, 900, 16)
    mask = torch.ones(3, 1, 900, dtype=torch.bool)
    mask[0] = False
    key[1, 800, 3] = float("nan")
    check_any_threads(F.scaled_dot_product_attention, query, key, value, mask)


def test_one_plan_decodes_any_number_of_keys():
    def attend(query, key, value):
        return (query @ key.mT).softmax(-1) @ value

    keys = torch.export.Dim("keys")
    query, key, value = sample(4, 1, 16), sample(4, 700, 16), sample(4, 700, 8)
    example = query, key[:, :9].clone(), value[:, :9].clone()
    program = fuseline.compile(attend, example, dynamic_shapes=(None, {1: keys}, {1: keys}))
    for count in 2, 255, 256, 257, 700:
        inputs = query, key[:, :count].clone(), value[:, :count].clone()
        assert_same_values(program(*inputs), attend(*inputs))
    assert program.stats.compilations == 1


def test_a_dozen_long_rows_are_cut():
    def body(x):
        return x.mean(1), x.amax(1)

    assert len(check_any_threads(body, sample(12, 70_001))) > 2


@pytest.mark.parametrize("rows", [3, 500])
def test_each_thread_scatters_into_its_own_rows(rows):
    def body(target, index, values):
        return target.index_add(0, index, values), target.clone().index_put_((index,), values)

    index, values = torch.randint(rows, (9001,)), torch.randint(9, (9001, 75)).float()
    values = values[index]  # Eager leaves it open which of several writes to one row lasts.
    assert "scatter" in check_any_threads(body, sample(rows, 75).round(), index, values)


def test_a_recurrent_layer_shares_each_step():
    layer = nn.LSTM(8, 192).requires_grad_(False)
    check_any_threads(lambda x: layer(x)[0], sample(20, 5, 8))
