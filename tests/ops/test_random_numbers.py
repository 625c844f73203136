"""Random operators: their distributions, their independence, and the seed."""

import pytest
import torch
import torch.nn.functional as F

import fuseline
from lines import check_failure
from support import function_of

COUNT = 200_000


@pytest.mark.parametrize(
    "line",
    [
        "torch.rand_like(x)",
        "torch.rand(x.shape, dtype=torch.float64)",
        "torch.rand_like(x, dtype=torch.bfloat16)",
        "torch.randn_like(x)",
        "torch.randint(-3, 8, x.shape)",
        "torch.bernoulli(x * 0.3)",
        "x.clone().uniform_(2, 5)",
        "x.clone().normal_(1, 3)",
        "F.dropout(x, 0.25)",
        "x.clone().exponential_(2)",
        "x.clone().log_normal_()",
        "x.clone().cauchy_(1, 2)",
        "x.long().geometric_(0.2)",
        "torch.normal(x, x * 2)",
        "torch.randperm(len(x))[: len(x) // 2].repeat(2)",
        "torch.multinomial(torch.arange(5.0), len(x), True)",
        "torch.multinomial(x[:, None] * torch.arange(5), 2)[:, 1]",
    ],
)
def test_the_distribution_is_eagers(line):
    body, x = function_of(line, "x"), torch.ones(COUNT)
    got, want = fuseline.compile(body, strict=True)(x), body(x)
    assert got.dtype == want.dtype
    # Kolmogorov and Smirnov's distance; equal distributions pass 0.01 about once in 10^8 tries.
    got, want = got.double().sort().values, want.double().sort().values
    ranks = [torch.searchsorted(values, want, right=True) for values in (got, want)]
    assert (ranks[0] - ranks[1]).abs().max() / COUNT < 0.01


def test_draws_are_independent_and_follow_the_seed():
    def body(x):
        return torch.rand_like(x), torch.rand_like(x)

    x = torch.ones(COUNT)
    graph = fuseline.capture(body, x)
    one, two = (fuseline.compile(graph, threads=count) for count in (1, 2))
    draws = []
    for run in one, two, lambda x: fuseline.interpret(graph, x):
        torch.manual_seed(5)
        draws.append(torch.stack([*run(x), *run(x)]))
    assert torch.equal(draws[0], draws[1]) and torch.equal(draws[0], draws[2])
    correlations = torch.corrcoef(torch.cat([draws[0], draws[0].roll(1, 1)]))
    assert (correlations - torch.eye(8)).abs().max() < 0.015


def test_one_draw_is_the_same_wherever_it_is_used():
    def body(x):
        noise = torch.rand(50)
        return x * noise, noise + 0, F.dropout(noise, 0.5, training=False).sum()

    spread, noise, total = fuseline.compile(body, strict=True)(torch.ones(6, 50))
    assert torch.equal(spread, noise.expand(6, 50))
    torch.testing.assert_close(total, noise.sum())


def test_draws_without_replacement_do_not_repeat():
    def body(weights):
        return torch.randperm(500), torch.multinomial(weights, 500)

    for places in fuseline.compile(body, strict=True)(torch.rand(500) + 0.01):
        assert places.sort().values.tolist() == list(range(500)) != places.tolist()


def test_bad_weights_fail():
    check_failure("torch.multinomial(-m.abs(), 1)", "not negative")
    check_failure("torch.multinomial(v * 0, 9, True)", "not all zero")
