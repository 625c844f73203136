"""What a program keeps in memory, and that weights which it has let go come back whole."""

import copy
import gc
import pickle
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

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


@pytest.mark.parametrize("way", ["module", "first call", "file"])
def test_weights_are_held_once(way, tmp_path):
    x = sample(4, 4096)
    fuseline.compile(nn.Linear(4096, 8), (x,))(x)
    start = resident_mb()
    source = nn.Sequential(*[nn.Linear(4096, 4096) for _ in range(3)])  # 192 MB.
    if way == "file":
        fuseline.capture(source, (x,)).save(tmp_path / "m.ir")
        source = tmp_path / "m.ir"
    program = fuseline.compile(source, None if way == "first call" else (x,))
    program(x)
    del source
    assert resident_mb() - start < 1.3 * 192
    program(x.t().contiguous().t())
    assert program.stats.compilations == 2
    assert resident_mb() - start < 1.3 * 192


@pytest.mark.parametrize(("precision", "share"), [("int4", 0.2), ("int8", 0.3), ("bfloat16", 0.55)])
@pytest.mark.parametrize("has_example", [False, True])
def test_only_narrow_weights_stay_in_memory(precision, share, has_example, monkeypatch, tmp_path):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    if (disk := shutil.disk_usage(tmp_path)).free < disk.total / 9:
        pytest.skip("the disk is too full for the originals")
    x = sample(4, 4096)
    fuseline.compile(nn.Linear(4096, 64), (x,), precision=precision)(x)
    start = resident_mb()
    source = nn.Sequential(*[nn.Linear(4096, 4096) for _ in range(3)])  # 192 MB.
    program = fuseline.compile(source, (x,) if has_example else None, precision=precision)
    result = program(x)
    del source
    assert resident_mb() - start < share * 192
    assert torch.equal(copy.deepcopy(program)(x), result)


def test_originals_stay_in_memory_where_no_file_can_be_had(monkeypatch):
    monkeypatch.setenv("TMPDIR", "/nowhere")
    x = sample(3, 256)
    program = fuseline.compile(nn.Linear(256, 256), (x,), precision="int8")
    assert torch.equal(copy.deepcopy(program)(x), program(x))


def test_a_module_that_a_hook_lets_out_has_its_weights():
    layer, seen = nn.Linear(512, 512), []
    layer.register_forward_hook(lambda module, *_: seen.append(module))
    fuseline.compile(layer)(sample(4, 512))
    assert seen[0] is not layer and torch.equal(seen[0].weight, layer.weight)


def recurrent_model():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.LSTM(4, 4)).eval()


def memories_of(model):
    return [StorageWeakRef(x.untyped_storage()) for x in model.state_dict().values()]


@pytest.mark.parametrize("form", ["module", "method", "exported"])
@pytest.mark.parametrize("occasion", ["collection", "call"])
def test_a_dropped_module_frees_its_weights(form, occasion):
    model, x = recurrent_model(), sample(3, 4)
    want, memories = model(x), memories_of(model)
    if form == "exported":
        with warnings.catch_warnings(action="ignore"):
            model = torch.export.export(nn.Sequential(*model[:2]), (x,))
        want, memories = model.module()(x), memories[:7]
    program = fuseline.compile(model.forward if form == "method" else model, (x,))
    gc.collect()
    assert not any(memory.expired() for memory in memories)
    del model
    gc.collect() if occasion == "collection" or form == "exported" else program(x)
    assert all(memory.expired() for memory in memories)
    for each in program, pickle.loads(pickle.dumps(program)):
        assert_same_values(each(x.t().contiguous().t()), want)


def test_what_the_user_still_holds_stays_the_users():
    model, x = nn.Sequential(*[nn.Linear(512, 512) for _ in range(4)]), sample(2, 512)
    program, memories = fuseline.compile(model, (x,)), memories_of(model)
    layer, weight, table = model[0], model[1].weight, model[2]._parameters
    del model
    gc.collect()
    assert [memory.expired() for memory in memories[::2]] == [False, False, False, True]
    want = program(x)
    for kept in layer.weight, weight, table["weight"]:
        assert kept.std() > 0.01
        kept.zero_()
    assert_same_values(program(x[:1]), want[:1])


class Entangled(nn.Module):
    """Its hook, its set and its closure know the very objects that `forward` uses."""

    def __init__(self):
        super().__init__()
        self.layers, self.found = nn.ModuleList(nn.Linear(4, 4) for _ in range(3)), []
        self.residual, self.scale = {self.layers[1]}, lambda x: x * self.factor
        self.layers[0].register_forward_hook(lambda *call: self.found.append(call[2]))
        self.factor = 1

    def forward(self, x):
        self.factor = 2
        for layer in self.layers:
            x = self.scale(layer(x)) + (x if layer in self.residual else 0)
        self.factor = 1
        return x + self.found.pop()


def test_later_captures_see_the_objects_of_a_dropped_module():
    model, x = Entangled(), sample(3, 4)
    program, want, memories = fuseline.compile(model), model(x), memories_of(model)
    assert_same_values(program(x), want)
    del model
    gc.collect()
    assert all(memory.expired() for memory in memories)
    assert_same_values(program(x[:1]), want[:1])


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
