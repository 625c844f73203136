"""How many kernels a program becomes, and how much memory lies between them."""

import pytest
import torch

import fuseline
from support import check, function_of, plan_of, sample


@pytest.mark.parametrize(
    "kernels, line",
    [
        (0, "x.t()[1:], y.view(-1)"),
        (1, "((x + 3) * (y / 3)).tanh() + y"),
        (1, "(x + b).t().contiguous().view(-1)[5:] * 2"),
        (1, "x.exp() + 1, x.exp() * y, y - 2"),
        (1, "torch.cat([x, y.exp(), x[:3]]).log1p() * 2"),
        (1, "x * y + torch.cat([-x[:, 20:], x[:, :20]], 1) * b"),
        (1, "torch.stack([x.sin(), y.cos()], -1)"),
        (1, "F.pad(x, (1, 2, 3, 4)) + 1"),
        (1, "(x.view(24, 4, 10).transpose(0, 1).reshape(24, 40) + y).relu()"),
        (1, "(x * 0.125).masked_fill(y > 1, -INF).softmax(-1) * y"),
        (1, "(x + y).softmax(0) * 2"),
        (1, "x[:, :3].softmax(1)"),
        (1, "torch.cat([x, y], 1).softmax(1)"),
        (1, "F.gelu(F.layer_norm(x + y, (40,), b, b)) + x"),
        (1, "(z := x + y), F.layer_norm(z, (40,))"),
        (1, "F.layer_norm(F.embedding(x.argmax(1) % 24, y), (40,))"),
        (1, "(x * y).sum(0).sqrt(), "),
        (1, "x.max(1)"),
        (1, "(1 / ((x[:, None, :3] - x[None, :, :3]).square().sum(-1) + 1)).sum(-1)"),
        (1, "F.gelu(F.linear(x, W, b)) + y"),
        (1, "F.linear(x[:1], W, b).tanh()"),
        (1, "(x.view(24, 4, 10).transpose(0, 1) @ W[:10, :16]).transpose(0, 1).reshape(24, 64)"),
        (2, "x * b.exp().log1p()"),
        (2, "(x.exp() @ W).relu()"),
        (2, "x.softmax(0).softmax(1)"),
        (1, "F.scaled_dot_product_attention(x[None], y[None], y[None], is_causal=True)"),
    ],
)
def test_kernels(kernels, line):
    weight = sample(40, 40) / 6
    body = function_of(line, "xybW")
    program = check(
        lambda x, y, b: body(x, y, b, weight), sample(24, 40), sample(24, 40), sample(40)
    )
    assert program.stats.kernels == kernels


def test_the_arena_is_reused_along_a_chain():
    def chain(x, w):
        for _ in range(12):
            x = x.T @ w  # The transposition keeps the layers from forming a group.
        return x

    assert check(chain, sample(64, 64), sample(64, 64) / 8).stats.arena_bytes == 2 * 64 * 64 * 4


def test_a_stencil_does_not_multiply_its_work():
    def smooth(x):
        for _ in range(40):
            x = (x[1:] + x[:-1]) * 0.5
        return x

    x = sample(3000)
    operations = sum(kernel.operations for kernel in check(smooth, x).profile(x).kernels)
    needed = 40 * 2 * len(x)
    assert 0.9 * needed < operations < 1.5 * needed


def test_addresses_do_not_grow_without_bound():
    def shuffle(x):
        for _ in range(40):
            x = x.t().reshape(6, 10)
        return x

    assert 1 < check(shuffle, sample(6, 10)).stats.kernels < 40


def test_a_long_chain_becomes_few_kernels():
    steps = 20_000
    lines = [f"%{index + 1} = aten::neg(%{index})" for index in range(steps)]
    graph = fuseline.parse("\n".join(["graph(%0):", *lines, f"return (%{steps})"]))
    program, x = fuseline.compile(graph), sample(9)
    assert torch.equal(program(x), x)
    assert program.stats.kernels <= steps // 100


def test_a_cat_of_many_parts():
    check(
        lambda x: torch.cat([x[index : index + 2] * index for index in range(50)]).exp() + 1,
        sample(60, 3) / 50,
    )


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("is_open", [False, True])
def test_a_wide_cat_is_stored_by_kernels_of_bounded_size(dim, is_open):
    def graph_of(count):
        sizes = (f"n{i}" if is_open else 1 + i % 4 for i in range(count))
        types = [f"Float({size}, 5)" if dim == 0 else f"Float(5, {size})" for size in sizes]
        return fuseline.parse(f"""graph({", ".join(f"%x{i} : {t}" for i, t in enumerate(types))}):
          %dim : int = prim::Constant[value={dim}]()
          %parts : Tensor[] = prim::ListConstruct({", ".join(f"%x{i}" for i in range(count))})
          %y : Tensor = aten::cat(%parts, %dim)
          return (%y)""")

    def longest_kernel(count):
        return max(map(len, plan_of(graph_of(count)).split("\nkernel")[1:]))

    assert longest_kernel(200) < 1.5 * longest_kernel(70)
    program = fuseline.compile(graph_of(70))
    for shift in range(1 + is_open):
        parts = [sample(1 + (i + shift) % 4, 5).transpose(0, dim).contiguous() for i in range(70)]
        assert program(*parts).equal(torch.cat(parts, dim))
    assert program.stats.compilations == 1
