"""Complex and wide unsigned dtypes, which the compiler stores as pairs and as signed integers."""

import pickle

import pytest
import torch

import fuseline
from built import Library
from lines import check_line
from support import (
    INF,
    NAN,
    assert_same,
    assert_same_values,
    cases,
    check,
    function_of,
    kernels_of,
    sample,
)


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
@cases("""
    x + t, x - 2j, x * t, x / (t + 4), 2 / (x + 4), -x, x * (1 + 2j), x.square(), x**3, x + t.real
    x.abs(), x.angle(), x.sgn(), x.sqrt(), x.exp(), x.log(), x.sin(), x.cos(), x.tanh(), x.sinh()
    x.real, x.imag, torch.view_as_real(t), x.conj(), x.conj() * t, x.conj().resolve_conj(), m.mH
    torch.complex(x.real, t.imag), torch.polar(x.abs(), t.real), x == t, x != 0, x.isnan()
    x.sum(), x.sum(1), t.mean((0, 2)), x.cumsum(1), torch.linalg.vector_norm(x, dim=1), e.sum(0)
    x @ m.mH, m @ v, v.dot(v), v.vdot(v), m.real.to(m.dtype) @ m.T, torch.einsum("abc,c", x, v)
    torch.cat([x, t], 1), x.flip(0), x[i], x.gather(2, j), F.pad(x, (1, 2)), x.roll(2, 1), m.tril()
    torch.where(x.real > 0, x, 1j), x.index_add(0, i, t), x.clone().mul_(t), x.conj().clone()
    x.to(torch.complex128), x.to(torch.complex64), x.bool(), torch.full_like(x, 1 - 2j), s * 2
""")
def test_complex_operators(line, dtype):
    check_line(line, dtype)


def test_magnitudes_and_quotients_do_not_overflow_on_the_way():
    z = torch.tensor([3e30 + 4e30j, 3e-30 - 4e-30j, complex(INF, NAN), 0, -4 + 0j])
    check(lambda z: (z.abs(), z[:2] / z[:2].conj(), z[[0, 1, 3, 4]].sqrt()), z)


def test_a_rotary_embedding_is_one_kernel():
    def rotate(x, turns):
        return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2))) * turns)

    inputs = sample(2, 3, 9, 32), sample(9, 16, dtype=torch.complex64)
    check(rotate, *inputs)
    assert len(kernels_of(rotate, *inputs)) == 1


def test_a_conjugate_argument_is_not_taken_for_a_plain_one():
    program = fuseline.compile(lambda z: (z * 1j, z[1:]), strict=True)
    z = sample(5, dtype=torch.complex64)
    for given in (z, z.conj(), z):
        assert_same(program(given), (given * 1j, given[1:]), [given])


def test_a_write_reaches_a_conjugate_argument():
    z = sample(5, dtype=torch.complex64)
    want = z.clone()
    want.conj().add_(1j)
    fuseline.compile(lambda z: z.add_(1j), strict=True)(z.conj())
    assert_same_values(z, want)


class Filter(torch.nn.Module):
    def __init__(self, is_conjugate):
        super().__init__()
        weight = sample(6, 6, dtype=torch.complex64)
        self.weight = torch.nn.Buffer(weight.conj() if is_conjugate else weight)

    def forward(self, z):
        return z @ self.weight * (0.5 - 1j)


@pytest.mark.parametrize("is_conjugate", [False, True])
def test_complex_weights_are_saved_pickled_and_built(is_conjugate, tmp_path):
    model, z = Filter(is_conjugate), sample(3, 6, dtype=torch.complex64)
    graph = fuseline.capture(model, z)
    graph.save(tmp_path / "filter.ir")
    fuseline.compile(model, z).build(tmp_path)
    for source in (model, tmp_path / "filter.ir", pickle.loads(pickle.dumps(graph))):
        assert_same_values(fuseline.compile(source, strict=True)(z), model(z))
    assert_same_values(Library(tmp_path)(z), model(z))


def test_complex_weights_are_read_from_an_export(tmp_path):
    model, z = Filter(is_conjugate=False), sample(3, 6, dtype=torch.complex64)
    torch.export.save(torch.export.export(model, (z,)), tmp_path / "filter.pt2")
    assert_same_values(fuseline.compile(tmp_path / "filter.pt2")(z), model(z))


@pytest.mark.parametrize("is_conjugate", [False, True])
def test_complex_weights_are_read_from_a_script(is_conjugate, tmp_path):
    model, z = Filter(is_conjugate), sample(3, 6, dtype=torch.complex64)
    script = torch.jit.script(model)
    script.save(tmp_path / "filter.pt")
    assert_same_values(fuseline.compile(script, strict=True)(z), model(z))
    if is_conjugate:
        with pytest.raises(fuseline.Unsupported, match="conjugated"):
            fuseline.compile(tmp_path / "filter.pt")(z)
    else:
        assert_same_values(fuseline.compile(tmp_path / "filter.pt")(z), model(z))


@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint32])
def test_wide_unsigned_integers_keep_their_top_bit(dtype):
    most = torch.iinfo(dtype).max
    x = torch.tensor([[0, 1, most // 2], [most // 2 + 1, most - 1, most]]).to(dtype)
    check(lambda x: (x.float() / most, x.double(), x.long() + 1, x.T.contiguous(), x == x[0]), x)
    check(lambda x: (torch.cat([x, x]), x.sum(1), x.to(torch.uint8), x.bool()), x)
    check(lambda x: (x.to(dtype), x.double().to(dtype)), x.long())


def test_numpy_arrays_of_these_dtypes_cross():
    for x in (sample(4, dtype=torch.complex64), torch.tensor([1, 65535]).to(torch.uint16)):
        result = fuseline.compile(lambda x: torch.stack([x, x]))(x.numpy())
        assert_same_values(torch.from_numpy(result), torch.stack([x, x]))


@cases("""
    torch.svd(z)[2] * 2, torch.nonzero(z, as_tuple=True)
    torch.linalg.inv(z.conj()), torch.linalg.matrix_exp(z.mH * 0.1), torch.linalg.pinv(z.mH)
    z.conj().imag, z.conj().imag * 2, torch.linalg.pinv(z.conj().imag)
    (w := z.clone()).conj().addr_(z[0], z[1]), w
""")
@pytest.mark.filterwarnings("ignore:Fuseline runs")
def test_conjugates_reach_pytorch_and_come_back(line):
    function, z = function_of(line, ["z"]), sample(4, 4, dtype=torch.complex128)
    program = fuseline.compile(function)
    for given in z, z, z.conj():
        assert_same_values(program(given), function(given))
