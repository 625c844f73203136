"""What a program keeps in memory, and that weights which it has let go come back whole."""

import copy
import gc
import pickle
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import fuseline
from support import assert_same_values, sample

pytestmark = pytest.mark.usefixtures("without_gradients")


@pytest.fixture
def without_gradients():
    with torch.no_grad():
        yield


def resident_mb():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) // 256


@pytest.mark.parametrize("way", ["module", "file"])
def test_weights_are_held_once(way, tmp_path):
    x = sample(4, 4096)
    fuseline.compile(nn.Linear(4096, 8), (x,))(x)
    start = resident_mb()
    source = nn.Sequential(*[nn.Linear(4096, 4096) for _ in range(3)])  # 192 MB.
    if way == "file":
        fuseline.capture(source, (x,)).save(tmp_path / "m.ir")
        source = tmp_path / "m.ir"
    program = fuseline.compile(source, (x,))
    del source
    assert resident_mb() - start < 1.3 * 192
    program(x.t().contiguous().t())
    assert program.stats.compilations == 2
    assert resident_mb() - start < 1.3 * 192


def test_a_program_does_not_keep_its_module_alive():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.LSTM(4, 4)).eval()
    x = sample(3, 4)
    program, want = fuseline.compile(model, (x,)), model(x[:1])
    references = [weakref.ref(each) for each in (*model.modules(), *model.parameters())]
    del model
    gc.collect()
    assert not any(reference() is not None for reference in references)
    assert_same_values(program(x[:1]), want)


class Uses(nn.Module):
    """Packs its weights in several ways, or reads them as they are."""

    def __init__(self, dtype):
        super().__init__()
        self.fused = nn.Parameter(sample(3 * 201, 300, dtype=dtype) / 16)
        self.experts = nn.Parameter(sample(3, 300, 130, dtype=dtype) / 16)
        self.convolution = nn.Conv2d(300, 260, (1, 2), groups=2, dtype=dtype)

    def forward(self, x, way):
        if way == "parts":
            return [x @ part.t() for part in self.fused.chunk(3)[:2]], x @ self.experts
        if way == "whole":
            return x @ self.fused.t(), self.convolution(x.t()[None, :, None])
        return self.fused.flip(0) + 0, self.experts + x[0, 0], self.convolution.weight + x[0, 0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_evicted_weights_come_back(dtype):
    model, x = Uses(dtype), sample(5, 300, dtype=dtype)
    program = fuseline.compile(model)
    for way in "parts", "whole", "parts":
        assert_same_values(program(x, way), model(x, way))
    for each in pickle.loads(pickle.dumps(program)), copy.deepcopy(program), program:
        for got, want in zip(each(x, "plain"), model(x, "plain"), strict=True):
            assert got.equal(want)


def test_a_graph_keeps_its_weights_after_its_program(tmp_path):
    layer, x = nn.Linear(512, 512), sample(2, 512)
    graph = fuseline.capture(layer, (x,))
    fuseline.compile(graph, (x,))
    graph.save(tmp_path / "m.ir")
    assert_same_values(fuseline.compile(tmp_path / "m.ir")(x), layer(x))
    assert_same_values(fuseline.interpret(graph, x), layer(x))


@pytest.mark.parametrize("large_calls", [1, 3])
def test_the_arena_of_large_calls_is_given_back(large_calls):
    program = fuseline.compile(nn.Sequential(nn.Linear(16, 4096), nn.ReLU(), nn.Linear(4096, 4)))
    small, large = torch.ones(3, 16), torch.ones(12000, 16)
    program(small[:2]), program(small)
    start = resident_mb()
    for _ in range(large_calls):
        program(large)
    assert program.stats.arena_bytes > 180 << 20
    for _ in range(200 if large_calls > 1 else 0):
        program(small)
    assert resident_mb() - start < 50


@pytest.mark.parametrize("elements", [270_000, 800_000])
def test_kept_results_take_about_their_size(elements):
    graph = fuseline.parse("graph(%x : Tensor):\n %y : Tensor = aten::neg(%x)\n return (%y)")
    program, x = fuseline.compile(graph), np.ones(elements, "f")
    program(x)
    start = resident_mb()
    kept = [program(x) for _ in range(150 * 2**20 // x.nbytes)]
    assert resident_mb() - start < 180 and kept[-1][0] == -1
