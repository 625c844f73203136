"""Operators that are not element-wise against eager PyTorch, a line each."""

import pytest
import torch
import torch.ao.quantization.fx._decomposed  # noqa: F401

import fuseline
from fuseline import _core
from lines import check_line
from support import IS_REFERENCE_TORCH, assert_same, cases, sample


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8, torch.bool])
@cases("""
    x.sum(), x.sum(1), x.sum((0, 2), keepdim=True), t.sum(-1), s.sum(0), e.sum(0), e.sum(1)
    m.sum(0, dtype=torch.float64), v.prod(dtype=torch.float64), e.prod(0)
    x.amax(), x.amin(1), t.amax((0, 1)), x.max(), t.min(), x.max(1), t.min(2, keepdim=True)
    x.any(), x.all(1), t.any((0, 2)), x.all(()), e.all(), e.any(0), x.count_nonzero(1)
    x, x.view(-1, 3), x.reshape(2, -1), t.reshape(-1), t.reshape(20, 6), e.view(3, 0, 2)
    s.view(1, 1)
    x.flatten(1), t.flatten(1), t.ravel(), x.unflatten(2, (2, -1)), s.flatten(), x.view_as(t)
    v.expand(3, 6), m.expand_as(x), s.expand(2, 2), torch.broadcast_tensors(v, x)
    x.unsqueeze(1), x[:1].squeeze(), x[:, :1].squeeze((0, 1)), x.squeeze(0), s.unsqueeze(-1)
    x.permute(2, 0, 1), x.transpose(0, -1), m.t(), x.mT, m.T, x.movedim(0, 2), x.swapaxes(0, 1)
    x[1], x[:, -2], x[..., 1:4], x[::2, 1::3], x[3:1], x[-99:99], x.narrow(2, -4, 3), x[None, 0]
    x.split(4, 2), x.split([1, 0, 4], 1), x.chunk(3, 1), m.unbind(1), e.chunk(2)
    m.diagonal(), x.diagonal(2, 2, 0), m.diagonal(-9), x.unfold(2, 3, 2)
    x.contiguous(), t.contiguous(), t.clone(), t[::2].clone(), c.contiguous(), x.detach()
    c.to(memory_format=torch.contiguous_format), c.contiguous(memory_format=torch.channels_last)
    x.to("cpu"), x.to(x.dtype), x.to(torch.float64), t.type_as(i), x.to(i), x.to(x, copy=True)
    torch.cat([x, t]), torch.cat([x, t[:, :2], x[:, :0]], 1), torch.cat([c, c], 1)
    torch.cat([e, m])
    torch.cat([m, v[:0]]), torch.stack([x, t], -1), torch.stack([s, s]), torch.vstack([v, m])
    torch.hstack([m, m]), torch.cat([torch.cat([m, m], 1), torch.cat([m, m], 1)])[2:8, 3:9].clone()
    m.repeat(2, 1, 3), m.tile(2), v.repeat(0), m.repeat_interleave(2), x.repeat_interleave(3, 1)
    x.roll(2, 1), t.roll((1, -7), (0, 2)), m.roll(4), x.flip(0), t.flip((1, 2)), e.flip(0)
    F.pad(x, (1, 2)), F.pad(x, (-1, 2, 3, 0), value=1), F.pad(c, (1, 1, 1, 1)), F.pad(t, (-1, -1))
    x[i], x[:, i], x[i, :, i], x[:, i, i], t[:, :, i], x[i[:, None], i], x[-i], m[i.int()]
    x.index_select(1, i), t.gather(2, j), x.gather(0, j), x.take(j), x.take_along_dim(j[:1], 2)
    F.embedding(j, m), F.embedding(i[:0], m), x[i[:0]]
    torch.zeros_like(t), torch.ones_like(c), torch.full_like(x, 1), x.new_zeros(2), x.new_ones(())
    x.new_full((2, 3), 1), x.tril(), t.triu(1), m.tril(-2), torch.fill(m, 1)
""")
def test_on_any_dtype(line, dtype):
    check_line(line, dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16])
@cases("""
    x.mean(), x.mean(1), t.mean((0, 2), keepdim=True), e.mean(0), s.mean(), m.prod(1)
    x.argmax(), t.argmin(), x.argmax(1), t.argmin(0, keepdim=True), s.argmax()
    x.var(), x.std(1), t.var((0, 1), correction=0), torch.var_mean(x, 2), torch.std_mean(m)
    x.logsumexp(1), x.norm(dim=2), x.norm(1, 0), x.norm(INF), x.norm(3, (0, 1)), x.norm(0)
    x.softmax(-1), x.softmax(0), t.softmax(1), x.log_softmax(2), s.softmax(0), e.softmax(0)
    F.layer_norm(x, (6,), v, v), F.layer_norm(t, (5, 6), m)
    torch.native_layer_norm(x, (6,), v, v, 0.1)
    F.rms_norm(x, (6,), v), F.rms_norm(t, (5, 6), eps=0.1), F.normalize(x, dim=1)
    F.group_norm(q, 2, v[:4], v[2:]), F.group_norm(c, 4), F.glu(x), F.prelu(x, v[:5])
    F.batch_norm(c, v[:4], v[2:].abs() + 1, v[1:5], v[:4]), F.dropout(x, 0.5, training=False)
    F.pad(x, (2, 3), "reflect"), F.pad(c, (1, 0, 2, 1), "replicate"), F.pad(x, (1, 2), "circular")
    m @ m.t(), x @ m.t(), m @ x.mT, x @ t.mT, v @ v, m @ v, v @ m.t(), x @ v, v @ x.mT
    e @ m.t(), e.t() @ e
    m.mm(m.t()), x.bmm(t.mT), m.mv(v), v.dot(v), v.outer(v), q[:, :1] @ q.mT
    torch.addmm(v, m.t(), m), torch.addmm(s, m, m.t(), beta=0.5, alpha=2), torch.addmv(v[:5], m, v)
    torch.baddbmm(s, x, x.mT, beta=0), F.linear(x, m, v[:5]), F.linear(v, m), F.linear(x, v)
    F.scaled_dot_product_attention(q, q.flip(2), q)
    F.scaled_dot_product_attention(x, t, x, scale=0.3)
    F.scaled_dot_product_attention(q, q, q, is_causal=True)
    F.scaled_dot_product_attention(q, q, q, q[0, 0, :, :7])
    F.scaled_dot_product_attention(q, q, q, q[..., :7] > 1)
    F.scaled_dot_product_attention(q, q[:, :2], q[:, 2:], enable_gqa=True)
    F.scaled_dot_product_attention(*[q.transpose(1, 2)] * 3)
""")
def test_on_floats(line, dtype):
    check_line(line, dtype)


@cases("""
    n.amax(1), n.amin(1), n.argmax(1), n.argmin(1), n.max(0), n.sum(1), n.logsumexp(1)
    torch.addmm(s, n, n.t(), alpha=0), torch.addmm(n[0, 1], m, m.t(), beta=0)
    n.softmax(1), n.log_softmax(1), n.softmax(0)
    torch.zeros(2, 3), torch.ones(2, dtype=torch.int16), torch.full((3,), 7)
    torch.full((), 0.5) + s
    torch.arange(5), torch.arange(2, 9, 3), torch.arange(5, 0, -2), torch.arange(0, 1, 0.1) + s
    torch.linspace(-1, 2, 7), torch.linspace(3, 3, 1), torch.eye(3), torch.eye(2, 4) + s
    torch.tensor([1.0, 2.0]) * s, torch.tensor(3), torch.scalar_tensor(2)
    j.flatten(1) @ j.flatten(1).t(), j.char() @ j.char().mT, j.float().mean(), j.logsumexp(0)
""")
def test_special_values_factories_and_integers(line):
    check_line(line)


@cases("""
    torch.rsub(t, x), torch.rsub(x, t), 2**t, F.logsigmoid(t), torch.ops.aten.lift_fresh_copy(t)
    t.scatter(1, j, x), t.scatter(1, j, 2), t.scatter_add(1, j, x)
    m.t().contiguous().t().expand(4, 5, 6).int() * t, v.expand(4, 5, 6).half() < t
    F.rms_norm(x[None].repeat(2, 1, 1, 1).contiguous(memory_format=torch.channels_last), (6,))
    F.celu(x * 0, -INF), (x.double() * 0 + 0.1).std(1) == 0, (x.double() * 0 - 9e78).var() == 0
    torch.linspace(INF, 2, 1) + s, e.var(correction=-1), torch.native_dropout(j, 0.5, False)
    F.conv1d(x, x.mT.contiguous().mT[..., :3]), F.conv_transpose1d(x, x.permute(1, 2, 0))
    m.clone().expand(3, 5, 6).fill_(2), v.clone().expand(2, 6).zero_()
    e.t().unsqueeze(0).expand(3, 6, 0).clone().expand(2, 3, 6, 0).neg_()
""")
def test_odd_strides_and_values(line):
    check_line(line)


@pytest.mark.parametrize("kind", ["positive", "resolve_conj", "lift_fresh", "detach", "alias"])
def test_a_result_is_self_where_eager_returns_self(kind):
    graph = fuseline.parse(
        f"graph(%x): %y = aten::neg(%x) %z = aten::{kind}(%y) %t = aten::t_(%z) return (%y)"
    )
    x = sample(2, 3)
    getattr(torch.ops.aten, kind)(want := -x).t_()
    assert_same(fuseline.compile(graph)(x), want)


@pytest.mark.parametrize(
    "call, want",
    [("prim::max", 6.0), ("prim::min", 1.5)],
)
def test_an_int_beside_a_float_becomes_one(call, want):
    graph = fuseline.parse(f"graph(%a : int, %b : float): %c = {call}(%a, %b) return (%c)")
    assert repr(fuseline.compile(graph)(6, 1.5)) == repr(want)


@pytest.mark.skipif(not IS_REFERENCE_TORCH, reason="releases add operators and rename arguments")
def test_schemas_are_those_of_aten():
    """In-place forms are derived, also where ATen has none, and numbers have TorchScript's."""
    wrong = []
    for text in _core.schemas():
        if text.startswith(("fl::", "torchvision::")):
            continue
        ours = torch._C.parse_schema(text)
        theirs = {s.overload_name: s for s in torch._C._jit_get_schemas_for_operator(ours.name)}
        if ours.is_mutable or "Tensor" not in text:
            continue
        if str(theirs.get(ours.overload_name)) != str(ours):
            wrong.append((text, str(theirs.get(ours.overload_name))))
    assert not wrong
