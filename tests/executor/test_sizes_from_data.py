"""Results whose sizes depend on the data, within one plan and so in built libraries too."""

import pytest
import torch

import fuseline
from built import Library
from support import assert_same_values, cases, function_of, sample


def mixes():
    """Tensors of which some, none and all of the elements are positive."""
    x = (sample(9, 6) * 3).round()
    return x, -x.abs() - 1, x.abs() + 1


@cases("""
    x.nonzero(), x[x > 0], x[x[:, 0] > 0].softmax(1), torch.where(x > 0), x[x > 0].sum()
    x.unique(), x.unique(return_inverse=True, return_counts=True), x[0].unique_consecutive()
    x[x[:, 0] > 0] @ x.T, x[x[:, 0] > 0].T @ x[x[:, 0] > 0], x.T @ x[:, x[0] > 0]
    x[x > 0].sort()[0][:4], torch.cat([x[x > 0], x[x < -1]]).cumsum(0), x[x > 0][x[x > 0] > 2]
    F.conv1d(x[x[:, 0] > 0][:, None], x[:2, None, :3]), F.layer_norm(x[x[:, 0] > 0], (6,))
""")
def test_a_library_tells_the_sizes_of_its_results(line, tmp_path):
    function = function_of(line, ["x"])
    program = fuseline.compile(function, mixes()[0], strict=True)
    program.build(tmp_path)
    library = Library(tmp_path, threads=2)
    compilations = program.stats.compilations
    for x in mixes():
        assert_same_values(program(x), function(x))
        assert_same_values(library(x), function(x))
    assert program.stats.compilations == compilations


def test_the_bound_of_a_result_follows_a_dynamic_size(tmp_path):
    def neighbours(x):
        return (torch.cdist(x, x) < 1.5).triu(1).nonzero()

    atoms = torch.export.Dim("atoms", min=2, max=20)
    fuseline.compile(neighbours, sample(5, 3), dynamic_shapes=({0: atoms},)).build(tmp_path)
    assert "up to" in (tmp_path / "model.h").read_text()
    library = Library(tmp_path)
    for count in (2, 7, 20):
        x = sample(count, 3)
        assert_same_values(library(x, atoms=count), neighbours(x))


def test_a_reduction_of_nothing_fails_as_in_eager():
    program = fuseline.compile(lambda x: x[x > 0].max(), strict=True)
    some, none, _ = mixes()
    assert program(some) == some.max()
    with pytest.raises(RuntimeError):
        program(none)


def test_a_mask_without_elements_selects_nothing():
    x, mask = sample(4, 3, 0), torch.ones(0, dtype=torch.bool)
    assert fuseline.compile(torch.masked_select, strict=True)(x, mask).shape == (0,)
