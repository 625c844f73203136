"""Operators that are made of others against eager PyTorch, a line each."""

import pytest
import torch

import fuseline
from lines import check_line, prepare
from support import cases, check, kernels_of, sample


@pytest.mark.parametrize("dtype", [torch.float32, torch.int16])
@cases("""
    x.as_strided((3, 4), (2, 5)), t.as_strided((7,), (3,), 9), (x + 1)[0].as_strided((2,), (9,), 1)
    t.slice_scatter(x[:, :2], 1, 1, 5, 2), x[:, ::2].select_scatter(m[:3], 0, -1), aten.copy(t, v)
    m.diagonal_scatter(v[:4], 2), t.as_strided_scatter(m, (5, 6), (12, 2), 3), aten.t_copy(m)
    aten.permute_copy(x, (2, 0, 1)), aten.split_copy(t, 3), aten.view_copy(t, (-1,))
    x.new_empty_strided((2, 3), (1, 4)).fill_(1), torch.empty_permuted((2, 3, 4), (1, 2, 0)).zero_()
    torch.atleast_2d(s, v, x), torch.atleast_3d(m), torch.dstack([m, m]), torch.column_stack([v, v])
    x.tensor_split(4, 2), x.tensor_split((1, 9, 2)), v.hsplit(2), x.vsplit([1]), x.dsplit(3)
    torch.meshgrid(v, s, m[:, 0], indexing="xy"), torch.cartesian_prod(v, v[:2]), x.unsafe_chunk(3)
    x.rot90(), t.rot90(-1, (2, 0)), m.fliplr(), v.flipud(), torch.fft.fftshift(m), x.mH, m.H
    x.sum_to_size(5, 1), x.aminmax(dim=1), torch.aminmax(t), x.real, x.conj(), torch.trapezoid(x)
    v.diag(1), m.diag(-1), x.diag_embed(-2, 0, 2), m.diagflat(), m.trace(), torch.vander(v, 3)
    torch.block_diag(m, v, s), (m + 1).t().fill_diagonal_(7), (m + 1)[:, :2].fill_diagonal_(3, True)
    torch.tril_indices(4, 3, -1), torch.triu_indices(3, 5, 2), torch.triu_indices(2, 2, -9), s
    torch.tensordot(x, t, ([0, 2], [0, 2])), torch.tensordot(v, m, 0), m.inner(x), m.kron(x)
    x[:3].cross(t[:3], 0), m.addr(v[:5], v, beta=2), torch.addbmm(s, x, t.mT), v.vdot(v)
    torch.linalg.multi_dot([v, m.t(), m, v]), m[:, :5].matrix_power(5), m[:, :5].matrix_power(0)
    x.isclose(t, 0.5), x.heaviside(t), x.abs().float_power(2), x.angle(), x.isreal()
    x.ldexp(j[0, 0, 0]), torch.atan2(x, t, out=torch.empty(4, 5, 6))
""")
def test_on_any_number(line, dtype):
    check_line(line, dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@cases("""
    aten.norm(x, 3), aten.norm(t, None, [1], True), x.dist(m), torch.linalg.norm(x, dim=(0, 2))
    [torch.linalg.matrix_norm(t, order) for order in ("fro", 1, -1, INF)], t.renorm(2, 1, 4)
    n.nansum(1), n.nanmean(0), t.nansum(), torch.linalg.vecdot(x, v), torch.frexp(x * 1e-39)
    torch.cumulative_trapezoid(x, v), torch.trapezoid(x, t, dim=0), n.isclose(n, equal_nan=True)
    torch.hann_window(6, dtype=v.dtype) * v, torch.hamming_window(5, False)
    torch.blackman_window(1), s
    torch.kaiser_window(7, True, 3), s, torch.bartlett_window(8), torch.fft.fftfreq(5, 0.1)
    torch.logspace(-1, 2, 6) * v, torch.linspace(s, 3, 4), torch.fft.rfftfreq(6)
""")
def test_on_floats(line, dtype):
    check_line(line, dtype)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_neighbours_and_exponents_are_exact(dtype):
    info = torch.finfo(dtype)
    sizes = torch.tensor([0, info.tiny / 4, info.tiny, 1, 3, info.max, torch.inf], dtype=dtype)
    x = torch.cat([sizes, -sizes, sizes[:1] / 0])

    def parts(x):
        return x[:, None].nextafter(x), *torch.frexp(x)

    got = fuseline.compile(parts, strict=True)(x)
    torch.testing.assert_close(got, parts(x), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    "equation, shapes",
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("bqhd, bkhd -> bhkq", [(2, 4, 3, 5), (2, 6, 3, 5)]),
        ("...ij,...jk", [(3, 1, 2, 4), (5, 4, 2)]),
        ("i,j->ji", [(3,), (4,)]),
        ("ii->i", [(4, 4)]),
        ("iji", [(3, 2, 3)]),
        ("bA", [(3, 2)]),
        ("ij...->", [(2, 3, 4)]),
        ("ij,ij->i", [(3, 1), (3, 4)]),
        ("bn,anm,bm->ba", [(2, 5), (3, 5, 4), (2, 4)]),
        ("ij,j,kj,->k", [(2, 3), (3,), (4, 3), ()]),
        ("ij,jk", [(2, 0), (0, 3)]),
    ],
)
def test_einsum(equation, shapes):
    check(lambda *tensors: torch.einsum(equation, *tensors), *(sample(*shape) for shape in shapes))


@pytest.mark.parametrize(
    "equation", ["ij,jk", "i", "ii", "ij->k", "ij->ii", "i1", "i..", "...i..."]
)
def test_a_bad_equation_is_refused(equation):
    graph = fuseline.parse(f"""graph(%x):
        %equation : str = prim::Constant[value="{equation}"]()
        %tensors : Tensor[] = prim::ListConstruct(%x)
        %y = aten::einsum(%equation, %tensors)
        return (%y)""")
    with pytest.raises(fuseline.InvalidProgram, match="term|label"):
        fuseline.compile(graph)(sample(2, 3))


def test_attention_written_with_einsum_is_one_kernel():
    def attend(q, k, v):
        scores = torch.einsum("bhqd,bhkd->bhqk", q, k).softmax(-1)
        return torch.einsum("bhqk,bhkd->bhqd", scores, v)

    assert kernels_of(attend, *(sample(2, 4, 64, 32) for _ in range(3))) == ["attention"]


@cases("""
    [F.grid_sample(q, q[..., :2], how, "reflection") for how in ("bilinear", "nearest", "bicubic")]
    F.grid_sample(q[:, None], q[:, None, ..., :3], align_corners=True)
    F.conv_transpose1d(x.round(), t.round().transpose(0, 1) * 9, None, 2, 1, 2, dilation=3)
""")
def test_steps_that_eager_rounds_are_rounded(line):
    function, tensors = prepare(line, torch.bfloat16)
    got = fuseline.compile(function, strict=True)(*tensors)
    torch.testing.assert_close(got, function(*tensors), rtol=0, atol=0)


def test_kron_has_eagers_strides_beside_dimensions_of_size_one():
    a = sample(18).as_strided((2, 3, 3), (1, 6, 2))
    check(torch.kron, a, sample(6).as_strided((3, 1, 2), (1, 1, 3)))

    inputs = sample(2, 2, 2).permute(1, 2, 0), sample(2).as_strided((2, 1, 1), (1, 2, 2))
    graph = fuseline.capture(torch.kron, inputs)
    assert fuseline.interpret(graph, *inputs).stride() == torch.kron(*inputs).stride()
