"""Programs that are pickled, and that run in other processes."""

import copy
import multiprocessing
import pickle

import numpy as np
import pytest
import torch
from torch import nn

import fuseline
from support import ROOT, assert_same, run_python, sample

TABLE = torch.zeros(3)


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(3, 3), nn.Linear(3, 3)
        self.second.weight = self.first.weight
        self.first.bias.is_used = True
        self.register_buffer("total", torch.zeros(()))
        self.requires_grad_(False)

    def forward(self, x, *, shift=0):
        self.total.add_(x.mean())
        return {"y": self.second(self.first(x)) + self.total + shift}


def adds_to_the_table(x):
    return TABLE.add_(x) * 1


def copied(program):
    return pickle.loads(pickle.dumps(program))


@pytest.mark.parametrize("calls_before", [0, 2])
@pytest.mark.parametrize("duplicate", [copied, copy.copy])
def test_a_copy_has_the_snapshot_and_state_of_its_own(duplicate, calls_before):
    module, x = Counter(), sample(2, 3)
    program, eager = fuseline.compile(module, threads=1), copy.deepcopy(module)
    module.first.weight.zero_()
    for _ in range(calls_before):
        assert_same(program(x), eager(x))

    for each, reference in [
        (duplicate(duplicate(program)), copy.deepcopy(eager)),
        (program, eager),
    ]:
        for y in x, x[0], x:
            assert_same(each(y), reference(y))


def test_a_copy_takes_new_kinds_of_calls():
    module = Counter()
    program = fuseline.compile(module)
    for rows in 2, 3:
        x = sample(rows, 3)
        assert_same(program(x, shift=rows), module(x, shift=rows))

    other = copied(program)
    for rows, shift in (3, 4), (9, 10), (2, 3), (1, 0.5):
        x = sample(rows, 3)
        assert_same(other(x, shift=shift), module(x, shift=shift))


def test_a_weight_travels_once():
    module = nn.Linear(500, 500)
    assert len(pickle.dumps(fuseline.compile(module, sample(2, 500)))) < 1.05 * 4 * 500 * 500


def test_closures_and_fallbacks():
    weight, turn = sample(8), torch.tensor(1j)

    def body(x):
        return (torch.linalg.pinv(x * weight) * turn).imag + weight[:2]

    x, program = sample(2, 8), fuseline.compile(body)
    with pytest.warns(UserWarning, match="pinv"):
        wanted = program(x)
    assert_same(wanted, body(x))
    other = copied(program)
    weight.zero_()
    assert other.fallbacks == program.fallbacks
    assert_same(other(x), wanted)


def test_global_state_that_the_function_names_travels():
    program = fuseline.compile(adds_to_the_table)
    program(torch.ones(3))
    assert copied(program)(torch.ones(())).tolist() == [2, 2, 2]
    assert TABLE.tolist() == [1, 1, 1]

    # Code that travels by name sees the globals of the process that it arrives in.
    indirect = fuseline.compile(lambda x: adds_to_the_table(x), torch.ones(3))
    assert copied(indirect)(torch.ones(3)).tolist() == TABLE.tolist() == [2, 2, 2]


def test_weights_that_share_memory_still_do():
    whole = torch.zeros(4)
    part = whole[:2]
    program = fuseline.compile(
        lambda x: part + x if x.dim() else whole.add_(x) + part.sum(), whole[:2] + 1
    )
    other = copied(program)
    assert other(torch.ones(())).tolist() == [3, 3, 3, 3]
    assert other(torch.ones(2)).tolist() == [2, 2]
    assert not whole.any()


def test_exported_programs_and_their_archives(tmp_path):
    module, x = Counter(), sample(4, 3)
    rows = ({0: torch.export.Dim("rows")},)
    exported = torch.export.export(copy.deepcopy(module), (x,), dynamic_shapes=rows)
    torch.export.save(exported, tmp_path / "model.pt2")
    programs = [copied(fuseline.compile(each)) for each in (exported, tmp_path / "model.pt2")]
    for y in x, x[:2]:
        wanted = module(y)
        programs = [copied(program) for program in programs]
        for program in programs:
            assert_same(program(y)["y"], wanted["y"])


def test_a_graph_and_its_program_need_no_pytorch(tmp_path):
    module, x = Counter(), sample(2, 3)
    graph = fuseline.capture(module, (x,))
    assert str(copied(graph)) == str(graph)

    program = fuseline.compile(graph)
    program(x)
    (tmp_path / "task").write_bytes(pickle.dumps((program, x.numpy())))
    script = """
import pickle, sys
program, x = pickle.load(open(sys.argv[1], "rb"))
print(program(x).tolist(), "torch" in sys.modules)
"""
    assert run_python(script, tmp_path / "task").strip() == f"{program(x).tolist()} False"


def test_a_model_file_is_never_unpickled(tmp_path):
    class Marker:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    (tmp_path / "model.ir").write_bytes(pickle.dumps(Marker()))
    with pytest.raises(fuseline.Error):
        fuseline.compile(tmp_path / "model.ir")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_pool_of_processes(method):
    module = nn.Sequential(nn.Linear(300, 300), nn.Tanh()).requires_grad_(False)
    parts = [sample(rows, 300).numpy() for rows in (64, 64, 9)]
    program = fuseline.compile(module, threads=2)
    program(parts[0])
    with multiprocessing.get_context(method).Pool(1) as pool:
        results = pool.map_async(program, parts).get(120)
    assert_same(torch.tensor(np.concatenate(results)), module(torch.tensor(np.concatenate(parts))))


def test_the_example_on_dask():
    script = "import runpy, sys; runpy.run_path(sys.argv[1], run_name='__main__')"
    lines = run_python(script, ROOT / "examples/score_on_dask.py").splitlines()
    assert lines[0] == "scored 100003 rows on 2 workers"
    assert float(lines[-1].split()[-1]) < 1e-5
