"""Programs that write in place: results, the inputs afterwards, and what aliases what."""

import random

import numpy as np
import pytest
import torch

import fuseline
from support import assert_same, cases, function_of, sample


def check_writes(function, make):
    """`make` gives the arguments, which may overlap. Returns the program."""
    graph = fuseline.capture(function, make())
    program = fuseline.compile(graph)
    for run in program, lambda *args: fuseline.interpret(graph, *args):
        torch.manual_seed(1)
        theirs = make()
        torch.manual_seed(1)
        ours = make()
        assert_same((run(*ours), ours), (function(*theirs), theirs))
    return program


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32])
@cases("""
    x.mul_(2).add_(y).relu_()
    x[1:].mul_(3).add_(1), x.sum(), x.t()[0].fill_(7), x + y
    x * 2, x.add_(1), x * 2
    x.copy_(x.flip(0)), y.copy_(y.roll(1, 1))
    x[:, :20].copy_(x[:, :20].t().clone()), x.sub_(x.amax(1, keepdim=True))
    (z := x + y).view(-1)[::3].zero_(), z, (x + y).amax(0)
    (z := x.t() * 2).add_(y.t()).t().reshape(-1), z[2].mul_(z[3])
    x.masked_fill_(y > 0, 1).clamp_(-1, 2), y.tril_(), x.cumsum_(1)
    x.index_put_((i,), x[i] * 2), y.index_put_((i, i), x[0, :4], accumulate=True)
    x.__setitem__(y > 0, 3) or x, y.__setitem__((slice(None), i), 5) or y
    x.index_add_(0, i, y[:4], alpha=2), y.index_copy_(1, i[:2], x[:, :2]), x.index_fill_(1, -i, 4)
    x.scatter_add_(0, i.expand(3, 4), y), y.scatter_(1, i[:, None], 2), x.scatter(0, i[None], y)
    x.index_put((i,), y[0]), x.index_add(1, i, y[:, :4]), x.scatter_add(1, i.expand(9, 4), y)
    x.cumsum(0), x.t().cumsum(0) * 2, y[:3].sign().cumprod(1), x.diff(), x.diff(2, 0, y[:1])
    (z := x + 1).t_().unsqueeze_(0) * 2, z.squeeze_(0).sum(0), (y * 2).resize_(3, 5)
""")
def test_matches_eager(line, dtype):
    def make():
        return sample(20, 37, dtype=dtype), sample(20, 37, dtype=dtype), torch.tensor([3, 0, 3, 7])

    check_writes(function_of(line, "xyi"), make)


def test_a_chain_of_writes_is_one_kernel():
    program = check_writes(
        lambda x, y: x.mul_(2).add_(y).tanh_() + y, lambda: (sample(99), sample(99))
    )
    assert (program.stats.kernels, program.stats.arena_bytes) == (1, 0)


def test_a_cache_update_touches_only_its_slice():
    def update(cache, row, place):
        cache[:, 5] = row.tanh()
        return cache.index_copy_(1, place, row[:, None])

    program = check_writes(update, lambda: (sample(4, 500, 16), sample(4, 16), torch.tensor([9])))
    assert (program.stats.kernels, program.stats.arena_bytes) == (2, 0)


def test_a_product_accumulates_in_place():
    def body(x, w):
        return x.add_(x @ w), x.add_(w @ w)

    check_writes(body, lambda: (sample(70, 70) / 9, sample(70, 70) / 9))


def test_overlap_is_part_of_the_signature():
    def body(a, b):
        return b * 1, a.mul_(2) + b, b.add_(1)

    program = fuseline.compile(body)
    for first, second in [(0, 40), (0, 0), (0, 3), (3, 0), (0, 39), (40, 0), (0, 3)]:
        ours = sample(80)
        theirs = ours.clone()
        got = program(ours[first : first + 40], ours[second : second + 40])
        assert_same(
            (got, ours), (body(theirs[first : first + 40], theirs[second : second + 40]), theirs)
        )
    assert program.stats.compilations == 5


@pytest.mark.parametrize("seed", range(120))
def test_random_writes_through_views(seed):
    def body(x, y):
        choose = random.Random(seed).choice
        tensors = [x, y]
        for _ in range(choose(range(2, 10))):
            a, b = choose(tensors), choose(tensors)
            rows = slice(choose([0, 1, 5]), None, choose([1, 2]))
            step = [
                lambda a, b, rows: a.t(),
                lambda a, b, rows: a + b.flip(0),
                lambda a, b, rows: a.softmax(1) @ b.tanh(),
                lambda a, b, rows: a.mul_(0.5),
                lambda a, b, rows: a.add_(b.sin()),
                lambda a, b, rows: a.sub_(b.mean(0)),
                lambda a, b, rows: a.copy_(b.cumsum(0) / 9),
                lambda a, b, rows: (a[rows].add_(b[rows] * 2), a)[1],
                lambda a, b, rows: (a[:, 3].copy_(b[4].cos()), b)[1],
                lambda a, b, rows: a.index_add_(1, torch.tensor([2, 2, 0]), b[:, :3] * 1),
            ]
            tensors.append(choose(step)(a, b, rows))
        return tensors[-1], choose(tensors) * 1

    def make():
        whole = sample(40, 18, dtype=torch.float64)
        return whole[:18], [whole[20:38], whole[:18], whole[7:25].t()][seed % 3]

    ours = make()
    torch.manual_seed(0)
    theirs = make()
    torch.testing.assert_close(
        (fuseline.compile(body, strict=True)(*ours), ours), (body(*theirs), theirs)
    )


def test_written_buffers_are_state():
    class Running(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(20, 20))

        def forward(self, x):
            self.total[1:] += x.sum()
            return x @ self.total

    module = Running()
    program = fuseline.compile(module, strict=True)
    for rows in (2, 2, 9, 2):
        x = sample(rows, 20) / 9
        assert_same(program(x), module(x))


def test_each_program_of_a_graph_has_its_own_state():
    count = torch.zeros(2)
    graph, x = fuseline.capture(lambda x: count.add_(x), torch.ones(2)), torch.ones(2)
    first, second = fuseline.compile(graph), fuseline.compile(graph)
    runs = first(x), first(x), second(x), fuseline.interpret(graph, x), fuseline.interpret(graph, x)
    assert [result[0].item() for result in runs] == [1, 2, 1, 1, 1]


def test_pytorch_hears_of_writes_and_reshapes():
    x = sample(2, 3)
    want, version = x.t() + 1, x._version
    fuseline.compile(lambda x: x.add_(1).t_(), strict=True)(x)
    assert_same(x, want)
    assert x._version > version


def test_a_reshape_in_place_reaches_every_name_of_the_tensor():
    graph = fuseline.parse("""
        graph(%x : Float(2, 3)):
          %zero : int = prim::Constant[value=0]()
          %y : Tensor = aten::neg(%x)
          %before : int = aten::size(%y, %zero)
          %written : Tensor = aten::abs_(%y)
          %same : Tensor = aten::contiguous(%written, %zero)
          %turned : Tensor = aten::t_(%same)
          %after : int = aten::size(%y, %zero)
          %z : Tensor = aten::mul(%y, %after)
          return (%z, %before, %after)""")
    x = sample(2, 3)
    for z, *sizes in fuseline.compile(graph)(x), fuseline.interpret(graph, x):
        assert_same(z, x.abs().t() * 3)
        assert sizes == [2, 3]


def test_a_write_sees_the_views_of_an_open_size_of_one():
    program = fuseline.compile(
        fuseline.parse("""
        graph(%x : Float(*, 8)):
          %turned = aten::t(%x)
          %dense = aten::contiguous(%turned)
          %written = aten::zero_(%dense)
          return (%x)""")
    )
    assert [program(torch.ones(rows, 8)).sum().item() for rows in (3, 1, 5)] == [24, 0, 40]
    assert program.stats.compilations == 2


class Stateful(torch.nn.Module):
    def __init__(self, statement):
        super().__init__()
        self.a, self.b = torch.nn.Buffer(torch.zeros(2)), torch.nn.Buffer(torch.zeros(2))
        self.part = torch.nn.Buffer(self.b[:1])
        self.first, self.items, self.table, self.cache = True, [], {}, None
        self.statement = statement

    def forward(self, x):
        names = {"self": self, "x": x}
        exec(self.statement, names)
        kept = sum(self.items) + sum(self.table.values()) + self.first
        return names["x"] + self.a + kept + (0 if self.cache is None else self.cache)


@pytest.mark.parametrize("statement", ["self.a.data = self.a + x", "x.data = x * 2"])
def test_assigning_data_is_refused(statement):
    with pytest.raises(fuseline.Unsupported, match=r"x.data.copy_\(y\)` instead\n  at <string>:1"):
        fuseline.compile(Stateful(statement), torch.ones(2))


@pytest.mark.parametrize(
    "statement",
    [
        "self.a.unsqueeze_(0)",
        "self.first = False",
        "self.items.append(x)",
        "self.table['key'] = x * 2",
        "self.cache = x * 2",
        "self.a = self.b",
        "self.b.add_(x); x = x + self.part",
        "self.b = self.b + x; x = x + self.part",
    ],
)
def test_no_state_is_lost(statement):
    module, eager = Stateful(statement), Stateful(statement)
    program = fuseline.compile(module, torch.ones(2))
    for _ in range(4):
        x = sample(2)
        assert_same(program(x), eager(x))
    assert (module.first, module.items, module.table, module.cache) == (True, [], {}, None)


@pytest.mark.filterwarnings("ignore")
def test_attributes_that_each_call_derives_are_no_state():
    x = sample(3, 4)
    for module in torch.nn.utils.weight_norm(torch.nn.Linear(4, 2)), torch.nn.GRU(4, 2):
        with torch.no_grad():
            torch.testing.assert_close(fuseline.compile(module)(x), module(x))


def test_writes_that_eager_refuses():
    graph = fuseline.parse("graph(%a, %b): %c = aten::mul_(%a, %b) return (%c)")
    program, x = fuseline.compile(graph), sample(9)
    frozen = np.broadcast_to(np.ones(3), 3)
    for args, message in [
        ((x[1:], x[:-1]), "shares part of its memory"),
        ((x[:1].expand(9), x * 1), "share their memory"),
        ((x.long(), x), "cannot be written"),
        ((frozen, np.ones(3)), "read-only"),
        ((np.ones(3)[::-1], np.ones(3)), "had to be copied"),
    ]:
        with pytest.raises(fuseline.InvalidProgram, match=message):
            program(*args)
    with pytest.raises(fuseline.ExecutionError, match="index_put_.*index 9 is out of range"):
        fuseline.compile(lambda x, i: x.index_put_((i,), x[0] * 1))(x, torch.tensor([9]))
