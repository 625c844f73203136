"""What a release has stored opens whole. Each folder of `tests/released` is one release's."""

import pickle

import numpy as np
import pytest
import torch

import fuseline
from support import ROOT, assert_same_values


@pytest.mark.parametrize(
    "release", sorted((ROOT / "tests/released").iterdir()), ids=lambda x: x.name
)
@pytest.mark.parametrize(
    "name", ["smoother.ir", "graph.pickle", "graph_program.pickle", "module_program.pickle"]
)
def test_a_file_keeps_its_weights_and_state(release, name):
    path = release / name
    stored = pickle.loads(path.read_bytes()) if path.suffix == ".pickle" else path
    program = stored if isinstance(stored, fuseline.Program) else fuseline.compile(stored)
    calls = {key: torch.tensor(array) for key, array in np.load(release / "calls.npz").items()}
    assert_same_values(program(calls["x"]), calls["first"])
    assert_same_values(program(calls["x"]), calls["second"])
    assert program(torch.ones(7, 2, 9)).shape == (7, 3)
