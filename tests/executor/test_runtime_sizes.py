"""One plan for every value of a dynamic size in a graph's text."""

import functools
import subprocess

import pytest
import torch
import torch.nn.functional as F

import fuseline
from support import COMMAND, assert_same, cases, function_of, sample

ROWS = [5, 1, 2, 7, 8, 9, 16, 33, 64, 150, 1031]

LAYER = """
graph(%x : Float(*, 40), %w : Float(50, 40), %b : Float(50), %r : Float(*, 50)):
  %one : int = prim::Constant[value=1]()
  %y : Tensor = aten::linear(%x, %w, %b)
  %z : Tensor = aten::relu(%y)
  %sum : Tensor = aten::add(%z, %r, %one)
  %out : Tensor = aten::softmax(%sum, %one)
  return (%out, %z)
"""


def test_one_compilation_serves_every_batch(each_isa):
    program = fuseline.compile(fuseline.parse(LAYER))
    w, b = sample(50, 40) / 6, sample(50)
    for rows in ROWS:
        x, r = sample(rows, 40), sample(rows, 50)
        z = F.linear(x, w, b).relu()
        assert_same(program(x, w, b, r), ((z + r).softmax(1), z))
    assert program.stats.compilations == 1


@cases("""
    (x * 2 + y).tanh(), x[:, 3] + 1, x.view(-1).exp()
    F.gelu(F.linear(x, W, W[0])) + y
    F.linear(x.view(-1, 2, 12), W[:, :12]).sum(1)
    F.layer_norm(x + y, (24,), W[0], W[1]), x.argmax(1)
    x.mean(0), x.amax(), x.softmax(0), x.var(0, correction=0)
    torch.cat([x, y.exp(), W]).sin(), torch.cat([x, y], 1) * 2
    x.t().contiguous(), x.t() @ y / 100, x @ y.t()
    x.view(-1, 4, 6) @ y.view(-1, 6, 4)
    W[x.argmin(1)] + y, x.flip(0), torch.zeros_like(x), x.tril()
""")
def test_each_kind_of_kernel(line, each_isa):
    weight = sample(24, 24) / 5
    body = function_of(line, "xyW")
    graph = fuseline.capture(lambda x, y: body(x, y, weight), (sample(3, 24), sample(3, 24)))
    for value in graph.inputs:
        value.type = "Float(n, 24)"
    program = fuseline.compile(graph)
    for rows in ROWS:
        x, y = sample(rows, 24), sample(rows, 24)
        torch.testing.assert_close(program(x, y), body(x, y, weight), rtol=1e-5, atol=1e-5)
    # With one row, `contiguous` makes no copy.
    assert program.stats.compilations == 1 + ("contiguous" in line)


def test_a_derived_size_may_reach_zero():
    graph = fuseline.capture(lambda x: x.diff(3, 0), sample(5, 2))
    graph.inputs[0].type = "Float(n, 2)"
    program = fuseline.compile(graph)
    for rows in 5, 3, 2, 1:
        x = sample(rows, 2)
        assert_same(program(x), x.diff(3, 0))


def test_open_sizes_beside_gaps_give_the_strides_of_eager():
    x = sample(12, 4, 6)[::2]
    graph = fuseline.capture(lambda x: -x.unflatten(2, (2, -1)), x)
    graph.inputs[0].type = "Float(a, b, c)"
    assert_same(fuseline.compile(graph)(x), -x.unflatten(2, (2, -1)))


def test_a_view_that_is_the_whole_at_this_size_does_not_overlap_partly():
    graph = fuseline.capture(lambda x: x.view(5).mul_(x), sample(5))
    graph.inputs[0].type = "Float(*)"
    x = sample(5)
    assert_same(fuseline.compile(graph)(x.clone()), x * x)


def test_sizes_can_be_computed_with():
    program = fuseline.compile(
        fuseline.parse("""
        graph(%x : Float(*, 6)):
          %zero : int = prim::Constant[value=0]()
          %two : int = prim::Constant[value=2]()
          %three : int = prim::Constant[value=3]()
          %n : int = aten::size(%x, %zero)
          %twice : int = aten::mul(%n, %two)
          %sizes : int[] = prim::ListConstruct(%twice, %three)
          %y : Tensor = aten::view(%x, %sizes)
          %z : Tensor = aten::div(%y, %n)
          return (%z, %twice)""")
    )
    for rows in ROWS:
        x = sample(rows, 6)
        z, twice = program(x)
        assert_same(z, x.view(-1, 3) / rows)
        assert twice == 2 * rows
    assert program.stats.compilations == 1


def test_what_a_plan_assumed_is_checked():
    def body(x, y):
        return x[1:4] * 2, x + y, x.squeeze(0) + 1

    graph = fuseline.capture(body, (sample(6, 4), sample(6, 4)))
    for value in graph.inputs:
        value.type = "Float(*, 4)"
    program = fuseline.compile(graph)
    for rows, other in [(6, 6), (9, 9), (3, 3), (1, 1), (0, 0), (5, 1), (1, 5), (2, 2), (0, 1)]:
        x, y = sample(rows, 4), sample(other, 4)
        assert_same(program(x, y), body(x, y))
    with pytest.raises(fuseline.InvalidProgram, match="do not broadcast"):
        program(sample(6, 4), sample(7, 4))


def test_named_sizes_must_agree():
    program = fuseline.compile(
        fuseline.parse("graph(%a : Float(n), %b : Float(n), %c : Float(2*n)): return (%a)")
    )
    program(sample(3), sample(3), sample(6))
    with pytest.raises(
        fuseline.InvalidProgram, match="n is 3 in the input %a, but 4 in the input %b"
    ):
        program(sample(3), sample(4), sample(6))
    with pytest.raises(fuseline.InvalidProgram, match=r"2\*n is 8, but 6"):
        program(sample(4), sample(4), sample(6))


def untyped(body, *inputs):
    graph = fuseline.capture(body, inputs)
    for value in graph.inputs:
        value.type = "Tensor"
    return fuseline.compile(graph)


def test_inner_sizes_open_once_they_have_varied():
    def body(x, y):
        return (x @ y.mT / 4).softmax(-1) @ y, x.roll(1, 1)

    program = untyped(body, sample(2, 3, 8), sample(2, 3, 8))
    sizes = [(2, 3, 3), (3, 5, 5), (1, 9, 9), (2, 4, 30), (5, 33, 2), (2, 1, 7), (2, 3, 3)]
    for batch, rows, keys in sizes:
        x, y = sample(batch, rows, 8), sample(batch, keys, 8)
        assert_same(program(x, y), body(x, y))
    assert program.stats.compilations == 4  # Fixed, two sizes as one, apart, and nothing to keep.
    with pytest.raises(fuseline.InvalidProgram, match=r"Float\(2, 4, 8\), Float\(3, 8, 4\)"):
        program(sample(2, 4, 8), sample(3, 4, 8))


@cases("""
    x[:, :n]
    x[:, :n].transpose(0, 2)
    x[:n, 1 : n + 1, :n]
    x[:, : 2 * n : 2]
    x[:, :4, : 4 * n : n]
    x[:, :n].contiguous().permute(1, 2, 0)
    x[:, :1].expand(-1, n, -1)
    x.view(-1).unfold(0, n + 1, 2)[:n]
""")
def test_strides_follow_the_sizes(line):
    def body(x):
        return x * 2, x.sum(1), x.mT @ x, x[1:], x.reshape(-1)

    window, program = function_of(line, "xn"), untyped(body, sample(3, 3))
    counts = []
    for n in (3, 4, 5, 6, 7, 8, 2):
        x = window(sample(10, 20, 50) / 4, n)
        assert_same(program(x), body(x), [x])
        counts.append(program.stats.compilations)
    assert counts[1] == counts[5] == 2


STEP = """
graph(%x : Tensor, %k : int):
  %zero : int = prim::Constant[value=0]()
  %one : int = prim::Constant[value=1]()
  %three : int = prim::Constant[value=3]()
  %none : NoneType = prim::Constant()
  %rest : int = aten::remainder(%k, %three)
  %y : Tensor = aten::mul(%x, %k)
  %z : Tensor = aten::add(%y, %rest, %one)
  %head : Tensor = aten::slice(%z, %zero, %none, %k, %one)
  return (%z, %head, %rest)
"""


def test_an_int_that_varies_stops_causing_compilations():
    program, x = fuseline.compile(fuseline.parse(STEP)), sample(20)
    for values in (4, 5, 0, -3, 30, -30, -20), (*range(-25, 25), 2**40):
        before = program.stats.compilations
        for k in values:
            z, head, rest = program(x, k)
            want = x * k + k % 3
            assert_same((z, head), (want, want[:k]))
            assert rest == k % 3
    assert program.stats.compilations == before == 7


def test_an_open_int_is_checked_like_a_fixed_one():
    def program_of(call):
        return fuseline.compile(
            fuseline.parse(f"""
            graph(%x : Tensor, %k : int):
              %sizes : int[] = prim::ListConstruct(%k, %k)
              %y : Tensor = aten::{call}
              return (%y)""")
        )

    x = torch.arange(4, dtype=torch.int8)
    for call, reference, wrong in [
        ("new_ones(%x, %sizes)", lambda k: x.new_ones(k, k), [-1, 2**32]),
        ("full_like(%x, %k)", lambda k: torch.full_like(x, k), [300, -300]),
        ("pow(%x, %k)", lambda k: x**k, [-1]),
    ]:
        program = program_of(call)
        for k in (2, 3, 0, 1, 4):
            assert_same(program(x, k), reference(k))
        for k in wrong:
            with pytest.raises(fuseline.Error):
                program(x, k)


def test_a_captured_graph_keeps_its_names_and_ranges(tmp_path):
    def body(x, y, count):
        return x[:, None] * y[1::2].sum() + count if x.shape[0] % 4 != 3 else x

    n = torch.export.Dim("n", min=10, max=40)
    shapes = ({0: n}, {0: 2 * n + 1}, torch.export.Dim.AUTO(max=7))
    graph = fuseline.capture(body, (sample(12), sample(25), 2), dynamic_shapes=shapes)
    assert "Float(2*n + 1" in str(graph) and "[size=size(n), min=10, max=40]" in str(graph)
    assert str(fuseline.parse(str(graph))) == str(graph)
    graph.save(path := tmp_path / "model.ir")

    program = fuseline.compile(path)
    for run in program, functools.partial(fuseline.interpret, fuseline.load(path)):
        for rows in (10, 21, 40):
            args = sample(rows), sample(2 * rows + 1), rows // 6
            assert_same(run(*args), body(*args))
        for rows, count, message in [
            (41, 1, "n is 41 .* at most 40"),
            (12, 8, "8 in the input %count, but must be at most 7"),
            (11, 1, r"captured for mod\(n, 4\) != 3"),
        ]:
            with pytest.raises(fuseline.InvalidProgram, match=message):
                run(sample(rows), sample(2 * rows + 1), count)
    assert program.stats.compilations == 1

    def command(*options):
        return subprocess.run([COMMAND, "run", path, *options], capture_output=True, text=True)

    assert "Float(10, 1)" in command("--check").stdout
    assert "Float(20, 1)" in command("--size", "n=20").stdout
    assert "must be at least 10" in command("--size", "n=9").stderr


def test_open_sizes_order_the_dimensions_of_equal_strides():
    def body(x):
        return x.unfold(0, 3, 1) + 1

    graph = fuseline.capture(body, sample(9))
    graph.inputs[0].type = "Float(n)"
    program = fuseline.compile(graph)
    for x in map(sample, (9, 4, 5, 6)):
        assert_same(program(x), body(x))
