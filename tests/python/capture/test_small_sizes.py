"""Sizes of 0 and 1 in graphs and libraries, which cannot capture their code again."""

import itertools

import pytest
import torch
from torch import nn
from torch.export import Dim

import fuseline
from built import Library
from exporting import Function
from support import assert_same, cases, function_of, sample

ROWS, COLUMNS = Dim("rows", max=8), Dim("columns", max=8)


@cases("""
    x if x.shape[0] == 1 else x - x.mean(0)
    x.sum(0) if x.shape[0] else x.new_ones(x.shape[1])
    x * 2 if x.shape[0] == 1 and x.shape[1] == 1 else x * 3
    x * 2 if x.numel() > 1 else x * torch.tensor(3.0)
    x * torch.tensor(2.0) if x.shape[1] / 2 < 1 else x * torch.tensor(3.0)
    x / max(x.shape[0], 2)
    x[:2] / x[:2].shape[0]
    x * x.squeeze(1).dim()
""")
def test_a_saved_graph_takes_the_branch_of_each_size(line, tmp_path):
    body = function_of(line, "x")
    fuseline.capture(body, sample(4, 5), dynamic_shapes=[[ROWS, COLUMNS]]).save(tmp_path / "a.ir")
    program = fuseline.compile(tmp_path / "a.ir")
    for sizes in itertools.product((3, 1, 0), repeat=2):
        x = sample(*sizes)
        torch.testing.assert_close(program(x), body(x), equal_nan=True)


def test_a_library_takes_the_branch_of_one_row_with_the_same_state(tmp_path):
    def body(module, x):
        module.total.add_(x[0] if x.shape[0] == 1 else x.var(0))
        return x * module.total, x.shape[0]

    module = Function(body, total=sample(5))
    program = fuseline.compile(module, sample(4, 5), dynamic_shapes=(({0: ROWS},),))
    program.build(tmp_path, min=1)
    library = Library(tmp_path)
    for rows in 3, 1, 2, 1:
        x = sample(rows, 5)
        torch.testing.assert_close(library(x, rows=rows)[0], module(x)[0])


@pytest.mark.parametrize(
    "line", ["x + 1 if x.shape[0] > 1 else 1 / 0", "(x,) * min(x.shape[0], 2)"]
)
def test_a_size_that_fails_or_has_other_results_is_refused(line):
    graph = fuseline.capture(function_of(line, "x"), sample(4, 5), dynamic_shapes=[{0: ROWS}])
    with pytest.raises(fuseline.InvalidProgram, match="captured for .*rows"):
        fuseline.compile(graph)(sample(1, 5))


def test_code_that_does_the_same_gets_no_branch():
    class Model(nn.TransformerEncoderLayer):
        def forward(self, x):
            assert x.shape[0] != 1 or x.shape[2] == 8
            return super().forward(x)[:, -1:]

    model = Model(8, 2, 8, batch_first=True).eval().requires_grad_(False)
    graph = fuseline.capture(model, sample(4, 5, 8), dynamic_shapes=[[ROWS, COLUMNS, Dim.STATIC]])
    assert fuseline.complexity(graph).ifs_loops == 0
    x = sample(1, 1, 8)
    assert_same(fuseline.compile(graph)(x), model(x))
