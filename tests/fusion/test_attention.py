"""Attention as one kernel, however it is written."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fuseline
from fuzz.memory import fenced
from support import INF, NAN, assert_same, cases, check, function_of, kernels_of, sample


def heads(queries, keys, depth=24, dtype=torch.float32):
    """With the heads inside the positions, as projections leave them."""
    sizes = [(queries, depth), (keys, depth), (keys, depth)]
    return [sample(2, length, 3, width, dtype=dtype).transpose(1, 2) for length, width in sizes]


@cases("""
    F.scaled_dot_product_attention(q, k, v)
    F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
    F.scaled_dot_product_attention(q, k, v, m)
    F.scaled_dot_product_attention(q, k, v, m.float(), scale=0.3)
    F.scaled_dot_product_attention(q, k[:, :1], v[:, :1], enable_gqa=True)
    (q @ k.mT / 5).masked_fill(~m, -INF).softmax(-1) @ v
    ((q.contiguous() @ k.contiguous().mT).tanh() * 3 + m).softmax(-1) @ v.contiguous() + q
""")
def test_one_kernel(line, each_isa):
    for queries, keys in [(19, 37), (150, 300)]:
        mask = torch.ones(queries, keys, dtype=torch.bool).tril(2)
        assert check(function_of(line, "qkvm"), *heads(queries, keys), mask).stats.kernels == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize(
    "queries, keys, depth", [(1, 70, 64), (2, 1, 8), (7, 2, 3), (33, 257, 80), (5, 9, 600)]
)
def test_sizes(queries, keys, depth, dtype, each_isa):
    inputs = [fenced(x.contiguous(), True) for x in heads(queries, keys, depth, dtype)]
    check(F.scaled_dot_product_attention, *inputs)


def test_rows_that_see_nothing():
    q, k, v = heads(120, 300)
    mask = torch.rand(120, 300) < 0.3
    mask[3], mask[7, :280], mask[60:] = False, False, False
    check(lambda *inputs: F.scaled_dot_product_attention(*inputs), q, k, v, mask)
    check(lambda q, k, v, m: (q @ k.mT).where(m, -INF).softmax(-1) @ v, q / 5, k, v, mask)


@pytest.mark.parametrize("poisoned", [1, 2])
def test_a_nan_under_the_mask_is_not_skipped(poisoned):
    inputs = heads(200, 200)
    inputs[poisoned][0, 1, 190, 5] = NAN
    bias = torch.full((200, 200), -INF).triu(1)
    check(lambda q, k, v: (q @ k.mT / 5 + bias).softmax(-1) @ v, *inputs)


@cases("""
    (p := (q @ k.mT / 5).softmax(-1)) @ v, p
    (s := q @ k.mT / 5).softmax(-1) @ v, s
    (q @ k.mT / 5).softmax(-2) @ v
    (q @ k.mT / 5).softmax(-1).mT @ v
    (q.flatten(0, 1).bmm(k.flatten(0, 1).mT).view(2, 3, 20, 20) / 5).softmax(-1) @ v
    (q[..., :20].softmax(-1) @ v, q.mul_(2))[0]
""")
def test_near_misses(line):
    body = function_of(line, "qkv")
    inputs = heads(20, 20)
    assert_same(fuseline.compile(body)(*(x.clone() for x in inputs)), body(*inputs))


def test_one_plan_serves_all_lengths(each_isa):
    def body(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    graph = fuseline.capture(body, [x.contiguous() for x in heads(5, 7)])
    for value, length in zip(graph.inputs, ["queries", "keys", "keys"], strict=True):
        value.type = f"Float(2, 3, {length}, 24)"
    program = fuseline.compile(graph)
    for queries, keys in [(5, 7), (1, 1), (1, 90), (64, 64), (131, 17), (300, 520)]:
        inputs = [x.contiguous() for x in heads(queries, keys)]
        assert_same(program(*inputs), body(*inputs))
    assert (program.stats.compilations, program.stats.kernels) == (1, 1)


def test_sibling_projections_are_one_product():
    layers = [
        nn.Linear(40, width, bias=width != 24).requires_grad_(False) for width in (72, 24, 24)
    ]

    def body(x):
        q, k, v = (layer(x).view(2, 11, -1, 24).transpose(1, 2) for layer in layers)
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=True).transpose(1, 2).flatten(2)

    check(body, x := sample(2, 11, 40))
    assert kernels_of(body, x) == ["matmul", "attention"]


def test_weights_that_would_be_denormal_are_dropped_unless_exact():
    def body(scores, v):
        return scores.softmax(-1) @ v

    scores, v = torch.zeros(8, 32), torch.zeros(32, 16)
    scores[:, 1], scores[:, 2], v[1, 0], v[2, 1] = -79, -95, 1e30, 1e30
    want = body(scores.double(), v.double()).float()
    assert_same(fuseline.compile(body)(scores, v), want)
    assert fuseline.compile(body)(scores, v)[0, 1] == 0
    torch.testing.assert_close(
        fuseline.compile(body, exact=True)(scores, v), want, atol=0, rtol=0.01
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("queries", "groups"), [(1, 2), (3, 3), (1, 1)])
def test_grouped_heads_of_few_queries_read_their_keys_in_place(queries, groups, dtype, each_isa):
    def repeated(x):
        return x[:, :, None].expand(-1, -1, 6 // groups, -1, -1).flatten(1, 2)

    def attend(q, k, v, mask):
        return F.scaled_dot_product_attention(q, repeated(k), repeated(v), mask)

    q, (k, v) = sample(2, 6, queries, 32, dtype=dtype), sample(2, 2, groups, 700, 32, dtype=dtype)
    inputs = q, k.clone(), v.clone(), sample(2, 1, queries, 700, dtype=torch.bool)
    assert check(attend, *inputs).stats.arena_bytes < k.nbytes // 4
    assert kernels_of(attend, *inputs)[-2:] == ["attention", "attention output"]


@pytest.mark.parametrize("queries, keys", [(9, 7), (40, 700), (1, 2000)])
@pytest.mark.parametrize("has_bad_value", [False, True])
def test_zeros_in_place_of_an_undefined_softmax(queries, keys, has_bad_value):
    def attend(q, k, v, mask):
        weights = (q @ k.mT + mask).softmax(-1)
        return torch.where(weights.isnan(), 0, weights) @ v

    mask, v = sample(5, queries, keys), sample(5, keys, 16)
    mask[1, 0], mask[2, 0, 3], mask[3, 0, -1], mask[4, 0, :-1] = -INF, NAN, INF, -INF
    v[:, 2, 5] = INF if has_bad_value else 0
    inputs = sample(5, queries, 8), sample(5, keys, 8), v, mask
    assert "attention" in kernels_of(attend, *inputs)
    assert_same(fuseline.compile(attend, exact=True)(*inputs), attend(*inputs))
    if not has_bad_value:
        check(attend, *inputs)
