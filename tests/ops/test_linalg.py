"""Factorisations of many small matrices, and what stays in PyTorch."""

import pytest
import torch

import fuseline
from built import Library
from support import assert_same_values, cases, check, function_of, sample


def operands(line, batch, order, dtype):
    """`a` is well conditioned, `p` positive definite, `b` a matrix of sides and `v` one side."""
    noise = sample(*batch, order, order, dtype=dtype) / order
    identity = torch.eye(order, dtype=dtype)
    tensors = {
        "a": noise / 2 + identity.flip(0),
        "p": noise @ noise.mT + identity,
        "b": sample(*batch, order, 2, dtype=dtype),
        "v": sample(*batch, order, dtype=dtype),
    }
    return function_of(line.replace("L.", "torch.linalg."), tensors), tensors.values()


@pytest.mark.parametrize(
    ("batch", "order", "dtype"),
    [((), 1, torch.float32), ((37,), 3, torch.float32), ((2, 9), 8, torch.float64)],
)
@cases("""
    L.solve(a, b), L.solve(a, v), L.solve(a, b.mT, left=False), L.inv(a), L.det(a), L.slogdet(a)
    L.cholesky(p), L.cholesky(p, upper=True), b.cholesky_solve(L.cholesky(p)), p.logdet()
    L.lu_factor(a), L.lu_solve(*L.lu_factor(a), b), L.solve_triangular(p, b, upper=False)
    L.qr(a), L.qr(b), L.qr(b, "complete"), L.qr(b.mT, "r"), L.eigvalsh(p), L.svdvals(b)
""")
def test_factorisations(line, batch, order, dtype):
    function, inputs = operands(line, batch, order, dtype)
    check(function, *inputs)


@pytest.mark.usefixtures("each_isa")
@pytest.mark.parametrize("rank", [0, 2, 5])
def test_spectra_of_any_rank_give_the_matrix_back(rank):
    a = sample(21, 7, rank) @ sample(21, rank, 5) / 3
    left, values, right = fuseline.compile(torch.linalg.svd, strict=True)(a)
    assert_same_values(left[..., :5] * values[:, None] @ right, a)
    assert_same_values(values, torch.linalg.svdvals(a))

    values, vectors = fuseline.compile(torch.linalg.eigh, strict=True)(a.mT @ a / 8)
    assert_same_values(vectors * values[:, None] @ vectors.mT, a.mT @ a / 8)
    for basis in (left, right, vectors):
        assert_same_values(basis @ basis.mT, torch.eye(basis.size(-1)).expand_as(basis))


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_spectra_do_not_depend_on_the_scale(scale):
    a = sample(20, 4, 4)
    for function, x in ((torch.linalg.svdvals, a), (torch.linalg.eigvalsh, a + a.mT)):
        got = fuseline.compile(function, strict=True)(x * scale)
        assert_same_values(got / scale, function(x))


@pytest.mark.parametrize(
    ("function", "message"),
    [(torch.linalg.inv, "singular"), (torch.linalg.cholesky, "positive.definite")],
)
def test_a_matrix_without_a_factorisation_is_an_error(function, message):
    a = torch.eye(3).repeat(20, 1, 1)
    a[7, 1, 1] = 0
    for run in (function, fuseline.compile(fuseline.capture(function, a))):
        with pytest.raises(RuntimeError, match=message):
            run(a)
    check(lambda a: (torch.linalg.inv_ex(a).info, torch.linalg.cholesky_ex(a).info, a.det()), a)


def test_large_matrices_stay_in_pytorch():
    a = torch.eye(100) + sample(100, 100) / 100
    program = fuseline.compile(lambda a: torch.linalg.inv(a) + 1)
    with pytest.warns(match="linalg_inv"):
        assert_same_values(program(a), torch.linalg.inv(a) + 1)


def test_a_library_solves_any_number_of_systems(tmp_path):
    function, inputs = operands("L.solve(a, v), L.cholesky(p)", (50,), 4, torch.float32)
    shapes = ({0: torch.export.Dim("count", min=5, max=50)},) * 4
    fuseline.compile(function, tuple(inputs), dynamic_shapes=shapes).build(tmp_path)
    library = Library(tmp_path, threads=2)
    for count in (5, 17, 50):
        some = [x[:count] for x in inputs]
        assert_same_values(library(*some, count=count), function(*some))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_sparse_operands_work(layout):
    def spread(adjacency, x):
        return (adjacency @ x.tanh()).relu() + adjacency.to_dense()[:, :3]

    program = fuseline.compile(spread)
    for count in (5, 5, 8):
        inputs = sample(count, count).relu().to_sparse(layout=layout), sample(count, 3)
        assert_same_values(program(*inputs), spread(*inputs))
