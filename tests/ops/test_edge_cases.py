"""Single calls at the edge of what an operator takes: Fuseline takes and refuses what eager does.

Each goes to the core as a graph of one node, since a capture has checks of its own.
"""

import functools

import pytest
import torch

import fuseline
from fuseline._capture.operators import operator_for
from support import INF, IS_REFERENCE_TORCH, NAN, assert_same, cases, sample

T = torch.tensor


def interpreted(graph):
    return functools.partial(fuseline.interpret, graph)


class Aten:
    """Like `torch.ops.aten`, but each call runs in `engine`, with all its arguments as inputs."""

    def __init__(self, engine):
        self.engine = engine

    def __getattr__(self, name):
        def call(*args, **kwargs):
            overload = torch._C._jit_resolve_packet(f"aten::{name}", *args, **kwargs)
            op = getattr(getattr(torch.ops.aten, name), overload)
            arguments = operator_for(op).in_order(args, kwargs)
            graph = fuseline.Graph()
            inputs = [graph.add_input("x", "Any") for _ in arguments]
            node = graph.insert(f"aten::{name}", inputs, ["Any"] * len(op._schema.returns))
            for value in node.outputs:
                graph.add_output(value)
            return self.engine(graph)(*arguments)

        return call


ENGINES = Aten(interpreted), Aten(fuseline.compile)


def evaluate(line, aten):
    torch.manual_seed(0)
    scope = {"aten": aten, "torch": torch, "T": T, "R": sample, "INF": INF, "NAN": NAN}
    scope |= {"v": sample(4), "m": sample(3, 4), "c": sample(1, 2, 4, 4), "i": T([1, 3])}
    scope |= {"h": sample(4).half(), "places": torch.arange(4)}
    return eval(line, scope)


def is_refused_by_eager(line):
    try:
        evaluate(line, torch.ops.aten)
    except (RuntimeError, IndexError, ValueError):
        return True
    return False


@cases("""
    aten.bernoulli(T([0.5, 1.5]))
    aten.bernoulli(T([NAN]))
    aten.bernoulli(T([1, 0]))
    aten.bernoulli(v, -0.1)
    aten.bernoulli(v, T(1 + 1e-12, dtype=torch.float64))
    aten.bernoulli_(v, h.abs() + 1)
    aten.bernoulli_(v, 1.5)
    aten.scaled_dot_product_attention(c, c, c, None, -0.5)
    aten.full_like(v, 1e40)
    aten.fill_(h, 65505.0)
    aten.masked_fill(h, h > 0, -1e9)
    aten.masked_fill(h, h > 0, T(-1e9))
    aten.index_fill(v.byte(), 0, i, T(300))
    aten.clamp(v, None, 1e60)
    aten.where(v > 0, v, 1e60)
    aten.add(h, h, alpha=1e6)
    aten.addmm(m[:, :3], m, m.t(), beta=1e60)
    aten.index_add(h, 0, i, h[:2], alpha=1e6)
    aten.hardtanh(h, -1e6, 1.0)
    aten.hardtanh(v.byte(), -1, 1)
    aten.threshold(h, 0.0, 1e6)
    aten.hardshrink(v, 1e60)
    aten.softshrink(v, -0.5)
    aten.celu(v, 0.0)
    aten.histc(h, 2, 0, 1e6)
    aten.logit(v, 1e60)
    aten.IntImplicit(T(1.0))
    aten.FloatImplicit(T([1.0]))
    aten.linspace(0.0, 1e60, 3)
    aten.uniform_(h, -6e4, 6e4)
    aten.take(v, i.int())
    aten.put(v, i.int(), v[:2])
    aten.take_along_dim(v, i.int(), 0)
    aten.index_copy(v, 0, i.int(), v[:2])
    aten.index_fill(v, 0, i.int(), 1)
    aten.searchsorted(v, v, sorter=places.int())
    aten.index_put_(v, [i], v[2:])
    aten.index_add_(v, 0, i, v[:2])
    aten.index_fill_(places, 0, places[:2], 1)
    aten.scatter_(v, 0, i, v)
    aten.put_(v, i, v[:2])
    aten.add_(v[1:], v[:3])
    aten.fill_(v[:1].expand(3), T(1.0))
    aten.index_add(v, 0, T(0), T(1.0))
    aten.index_select(R(0, 0), 0, i)
    aten.scatter(v, 0, i[:0], h)
    aten.scaled_dot_product_attention(m, m, m, R(3, 3), 0.0, True)
    aten.logsumexp(m, [])
    aten.contiguous(m.t(), memory_format=torch.preserve_format)
    aten.empty([2], memory_format=torch.preserve_format)
    aten.resize_(v, [2], memory_format=torch.preserve_format)
    aten.upsample_nearest1d(R(1, 0, 3), [4])
    aten.adaptive_avg_pool2d(c, [2])
    aten.adaptive_max_pool3d(c, [2])
    aten._adaptive_avg_pool3d(R(1, 0, 3, 3, 3), [2, 2, 2])
    aten.avg_pool3d(c, [3, 1, 1], [], [1, 0, 0])
    aten.im2col(c, [2], [1, 1], [0, 0], [1, 1])
    aten.max_unpool3d(c, c.long() * 0, [2, 4, 4], [1, 0, 1], [0, 0, 0])
    aten.convolution(c, c, None, [1], [0], [1], False, [-1], 1)
    aten.pad(v, [1, 1], "reflect")
    aten.pad(R(2, 0, 3), [1, 1], "replicate")
    aten.addcdiv(v, places, places + 1)
    aten._softmax(h, 0, True)
    aten.unique_consecutive(R(2, 0), False, False, 0)
    aten.avg_pool2d(c.int(), [2])
    aten.adaptive_max_pool2d(c.long(), [2, 2])
    aten.conv_transpose2d(c.int(), c.int().view(2, 1, 4, 4))
    aten._upsample_bilinear2d_aa(c.half(), [2, 2], False)
    aten.cdist(m.bfloat16(), m.bfloat16())
    aten.special_erfcx(h)
    aten.trace(m > 0)
    aten.tril_indices(2, 2, dtype=torch.float32)
""")
def test_what_eager_refuses(line):
    is_refused = is_refused_by_eager(line)
    if not (is_refused or IS_REFERENCE_TORCH):
        pytest.skip("this release of PyTorch takes it")
    assert is_refused
    for aten in ENGINES:
        with pytest.raises((fuseline.InvalidProgram, fuseline.ExecutionError)) as caught:
            evaluate(line, aten)
        assert "no form of this operator" not in str(caught.value)


@cases("""
    aten.where(h > 0, h, -1e9), aten.scalar_tensor(1e6, dtype=torch.float16), aten.fill(h, -INF)
    aten.bernoulli(T([0.0, 1.0])), aten.bernoulli(m.t(), T([1.0] * 3))
    aten.dropout(i, 1.0, True), aten.lerp(i, i * 3, T(0.25))
    aten.take_along_dim(v, T([5, -6, -1]), 0), aten.logsumexp(m, [], True)
    aten.index_put_(v, [v > 0], v[0]), aten.index_put_(m[0], [i], m[1, :2])
    aten.scaled_dot_product_attention(c, c, c, R(4, 4), 0.0, True)
    aten.replication_pad1d(m, [-6, 5]), aten.replication_pad2d(c, [5, -6, -4, 1])
    aten.reflection_pad1d(m, [-5, 3]), aten.reflection_pad1d(m, [3, -6])
    aten.multi_margin_loss(R(2, 1), T([0, 0]), 1, 1, T(2.0))
    aten.conv_tbc(R(9, 2, 3), R(2, 3, 4), v, -2), aten.adaptive_max_pool1d(R(0, 3), [2])
    aten.max_pool2d_with_indices(R(1, 2, 2, 1), [2], [1], [1], [2])
    aten.batch_norm(m * 0, None, None, None, None, True, 0.1, 0.0, False)
    aten.logit(T([1.0, 0.0, 0.5]).bfloat16(), 1e-3), aten.i0(T([88.0, 90.0, INF]))
    aten.special_zeta(T([2, INF, INF, 1e20]), T([INF, 1, 2, 2])), aten.polygamma(2, T([INF]))
    aten.ldexp(T([0, 1]), T([200, 200])), aten.ldexp(T([0.0, 2.0**-100]), T([200, 200]))
    aten.logspace(0, 15, 16, dtype=torch.int64), aten.linalg_vector_norm(T([3.0]), 300)
    aten.smooth_l1_loss(v, v > 0), aten.mse_loss(v > 0, v), aten.ldexp(v, T([2**32 + 1]))
    aten.kaiser_window(4, False, 100.0), aten.adaptive_avg_pool3d(c[0], [1, 1, 1])
    aten.logspace(1.5, 2.0, 2, dtype=torch.int64), aten.unique_consecutive(places, False, True, 0)
    aten.sort(v[:1].expand(40)), aten.adaptive_max_pool3d(R(1, 3, 3, 3, 2).movedim(4, 1), [2] * 3)
    aten.div(i.expand(2, 2).t(), i.repeat(2, 1).t(), rounding_mode=None)
    aten._upsample_bilinear2d_aa(c.masked_fill(c > 1, INF), [3, 3], False)
""")
def test_what_eager_takes(line):
    if not IS_REFERENCE_TORCH and is_refused_by_eager(line):
        pytest.skip("this release of PyTorch refuses it")
    want = evaluate(line, torch.ops.aten)
    for aten in ENGINES:
        assert_same(evaluate(line, aten), want)


def test_a_float_input_is_checked_in_each_call_of_one_plan():
    graph = fuseline.parse("graph(%x : Half(4), %a : float): %y = aten::fill(%x, %a) return (%y)")
    program, x = fuseline.compile(graph), sample(4).half()
    for value in 1.5, 65504.0, -INF:
        assert program(x, value).tolist() == [value] * 4
    with pytest.raises(fuseline.ExecutionError, match="float16 without overflow"):
        program(x, 1e5)
    assert program.stats.compilations == 1


def test_a_script_rounds_a_lone_float_to_the_default_dtype_first():
    source = "def f(x):\n  return x + torch.tensor(0.1, dtype=torch.float64)\n"
    script, x = torch.jit.CompilationUnit(source).f, torch.zeros(2, dtype=torch.float64)
    assert torch.equal(fuseline.compile(script)(x), script(x))


@pytest.mark.parametrize("aten", ENGINES, ids=["interpreted", "compiled"])
def test_new_sizes_reach_the_callers_tensor(aten):
    x, y = sample(2, 3), sample(2, 3)
    aten.resize_(x, [0])
    aten.t_(y)
    assert (x.shape, y.shape, y.stride()) == ((0,), (3, 2), (1, 3))
