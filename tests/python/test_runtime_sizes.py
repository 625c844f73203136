"""One plan for every value of a size that the graph's text leaves open."""

import pytest
import torch
import torch.nn.functional as F

import fuseline
from support import assert_same, cases, function_of, sample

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
    assert program.stats.compilations == 1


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
