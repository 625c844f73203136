"""A program is a deep copy of its module and follows all other state. Compiling changes none."""

import concurrent.futures
import contextlib
import copy
import functools
import pickle
import random
import sys
import types

import pytest
import torch
from torch import nn

import fuseline
from support import assert_same, assert_same_values, run_python, sample

TEMPERATURE = 1.0
SETTINGS = {"shift": 0.0}


def squash(x):
    return x.tanh()


class Head(nn.Module):
    gain = 1.0

    def __init__(self):
        super().__init__()
        self.linear, self.activation = nn.Linear(5, 5), nn.ReLU()
        self.config, self.columns = types.SimpleNamespace(power=1), [0, 1, 2]
        self.requires_grad_(False)

    def forward(self, x):
        y = self.activation(self.linear(x)) * self.gain / TEMPERATURE + SETTINGS["shift"]
        return (squash(y) ** self.config.power)[:, self.columns] + self.training


CHANGES = {
    "training": lambda model, patch: model.train(),
    "nested_attribute": lambda model, patch: setattr(model.config, "power", 2),
    "list_item": lambda model, patch: model.columns.reverse(),
    "class_attribute": lambda model, patch: patch.setattr(Head, "gain", 3.0),
    "library_method": lambda model, patch: patch.setattr(nn.ReLU, "forward", lambda _, x: -x),
    "global": lambda model, patch: patch.setitem(globals(), "TEMPERATURE", 0.25),
    "global_dict": lambda model, patch: patch.setitem(SETTINGS, "shift", 0.5),
    "global_function": lambda model, patch: patch.setitem(globals(), "squash", torch.sigmoid),
    "submodule": lambda model, patch: setattr(model, "activation", nn.Softplus()),
    "weight": lambda model, patch: model.linear.weight.data.mul_(2),
    "hook": lambda model, patch: model.linear.register_forward_hook(lambda *call: -call[2]),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_module_is_copied_and_a_closure_is_followed(change, monkeypatch):
    model, seen, new = Head().eval(), sample(4, 5), sample(1, 5)
    twin = copy.deepcopy(model)
    copied, closing = fuseline.compile(model, seen), fuseline.compile(lambda x: model(x), seen)
    CHANGES[change](model, monkeypatch)
    for x in seen, new:
        assert_same_values((copied(x), closing(x)), (twin(x), model(x)))


@pytest.mark.parametrize(
    "write",
    [
        lambda weight: weight.mul_(2),
        lambda weight: weight.data.mul_(2),
        lambda weight: weight.detach()[3].zero_(),
        lambda weight: weight.detach().numpy().fill(0.5),
        lambda weight: setattr(weight, "data", weight.data * 2),
    ],
)
def test_a_large_parameter_in_a_closure_is_followed(write):
    layer, x = nn.Linear(128, 96).requires_grad_(False), sample(3, 128)
    program = fuseline.compile(lambda x: layer(x))
    for _ in range(3):
        assert_same_values((program(x), program(x)), (layer(x), layer(x)))
        write(layer.weight)


def test_one_program_does_not_hide_a_write_from_another():
    layer, x = nn.Linear(128, 96).requires_grad_(False), sample(3, 128)
    first, second = fuseline.compile(lambda x: layer(x), x), fuseline.compile(lambda x: layer(x))
    layer.weight.mul_(2)
    assert_same_values((second(x), first(x)), (layer(x), layer(x)))


@pytest.mark.parametrize("calls_before", [1, 8])
def test_a_call_that_fails_leaves_usable_state(calls_before):
    class Summing(nn.Module):
        calls, total = 0, torch.zeros(())

        def forward(self, index, is_interrupted=False):
            self.calls += 1
            self.total = self.total + torch.ones(3)[index].sum()
            if is_interrupted:
                raise KeyboardInterrupt
            return self.total * 1

    program, good = fuseline.compile(Summing()), torch.tensor([0])
    for _ in range(calls_before):
        program(good)
    with pytest.raises(fuseline.ExecutionError, match="out of range"):
        program(good + 7)
    with pytest.raises(KeyboardInterrupt):
        program(good, True)
    assert program(good).item() == calls_before + 2


def test_large_weights_are_copied_when_an_example_is_given():
    model = nn.Sequential(nn.Embedding(4096, 256), nn.Linear(256, 2048), nn.Linear(2048, 256))
    twin, ids = copy.deepcopy(model.requires_grad_(False)), torch.randint(4096, (5,))
    program = fuseline.compile(model, ids)
    for weight in model.parameters():
        weight.zero_()
    for each in program, copy.deepcopy(program):
        for given in ids, ids[0], ids.repeat(9):
            assert_same_values(each(given), twin(given))


@pytest.mark.parametrize(
    "setup, read, change",
    [
        ("get = functools.cache(lambda: [0]); get()", "get()[0]", "get()[0] = i"),
        ("get = functools.lru_cache(9)(lambda: i)", "get()", "get.cache_clear()"),
        ("", "settings.scale", "settings.scale = i"),
        ("", "imported()", "settings.scale = i"),
        ("", "getattr(settings, 'later', 0)", "if i: settings.later = i"),
        ("class C: table_a = [0]", "getattr(C, 'table_' + str('a'))[0]", "C.table_a[0] = i"),
        ("", "globals()['i']", ""),
        ("def f(): pass", "getattr(f, 'n', 0)", "if i: f.n = i"),
        ("def f(): return 0", "f()", "f.__code__ = eval(f'lambda: {i}').__code__"),
        ("def f(n=0): return n", "f()", "f.__defaults__ = (i,)"),
        ("t = torch.ones(1)", "t.scale", "t.scale = i"),
        ("t = torch.ones(1)", "len(t)", "t.data = torch.ones(i)"),
        ("t = torch.ones(1)", "t.grad", "t.grad = torch.full((1,), i * 1.0)"),
        ("event = threading.Event()", "event.is_set()", "event.set() if i % 2 else event.clear()"),
        ("log = logging.getLogger('followed')", "log.isEnabledFor(3)", "log.setLevel(i + 2)"),
        ("table = weakref.WeakKeyDictionary()", "table[int]", "table[int] = i"),
        ("number = ctypes.c_int()", "number.value", "number.value = i"),
    ],
)
def test_state_is_followed_however_it_is_reached(setup, read, change, monkeypatch):
    monkeypatch.setitem(sys.modules, "settings", types.ModuleType("settings"))
    scope = {"i": 0}
    exec("import ctypes, functools, logging, settings, threading, torch, weakref", scope)
    exec(f"def imported():\n from settings import scale\n return scale\n{setup}", scope)
    function, x = eval(f"lambda x: x + ({read})", scope), torch.zeros(1)
    program = fuseline.compile(function)
    for scope["i"] in 0, 0, 1, 1, 2, 3:
        exec(change, scope)
        assert_same(program(x), function(x))


@pytest.mark.parametrize("fails", [False, True])
def test_a_cache_that_an_example_fills_holds_real_tensors(fails):
    table = functools.cache(lambda count: torch.arange(count) * 2)
    with contextlib.suppress(ZeroDivisionError):
        fuseline.capture(lambda x: x * table(3) * (1 / (not fails)), torch.ones(3))
    assert type(table(3)) is torch.Tensor and table(3).tolist() == [0, 2, 4]


def test_a_mode_that_the_code_sets_is_set_in_each_call():
    program = fuseline.compile(lambda x: torch.set_grad_enabled(False) and x, x := sample(1))
    for _ in range(3):
        assert torch.is_grad_enabled()
        with torch.enable_grad():
            program(x)
            assert not torch.is_grad_enabled()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copying_a_program_leaves_its_class_alone(duplicate, monkeypatch):
    class Local(nn.Module):
        def forward(self, x):
            return x * TEMPERATURE

    other = duplicate(fuseline.compile(Local()))
    monkeypatch.setitem(globals(), "TEMPERATURE", 3.0)
    assert Local()(torch.ones(1)).item() == other(torch.ones(1)).item() == 3


def test_unchanged_state_needs_no_recording(recordings):
    scale, x = 2.0, sample(3)
    program = fuseline.compile(lambda x: x * scale)
    for scale in 2.0, 5.0, float("2"), 5.0:
        assert_same(program(x), x * scale)
    assert len(recordings) == 2


def test_forward_may_be_replaced_by_its_program():
    model, x = Head(), sample(4, 5)
    want = model(x)
    model.forward = fuseline.compile(model, x)
    assert_same_values((model(x), model(x[:2])), (want, want[:2]))


class Counting(nn.BatchNorm1d):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) + self.calls


@pytest.mark.parametrize("fails", [False, True])
def test_compiling_for_an_example_changes_nothing(fails):
    norm, inner = Counting(4), fuseline.compile(Counting(4))
    table, seen = torch.zeros(4), {}

    def body(x):
        seen["last"] = norm(x) + inner(x) + table.add_(1) + random.random() + torch.rand(())
        x.mul_(2)
        return seen["missing" if fails else "last"]

    x = sample(3, 4)
    before = x.tolist(), random.getstate(), torch.get_rng_state().tolist()
    if fails:
        with pytest.raises(KeyError):
            fuseline.compile(body, x)
    else:
        fuseline.compile(body, x)
    assert before == (x.tolist(), random.getstate(), torch.get_rng_state().tolist())
    assert not (seen or norm.calls or norm.running_mean.any() or table.any())
    assert_same_values(inner(x), Counting(4)(x).detach())


def test_other_threads_see_nothing_of_a_recording():
    model, other, x = Head(), Counting(5), sample(4, 5)
    pool, results = concurrent.futures.ThreadPoolExecutor(1), []

    def meanwhile():
        other(x)
        return model(x), torch.ones(1, requires_grad=True) * 2

    def hook(*_):
        if not results:
            results.append(None)
            results.extend(pool.submit(meanwhile).result())

    model.linear.register_forward_hook(hook)
    with pool:
        result = fuseline.compile(model)(x)
    assert_same_values(result, results[1])
    assert type(results[1]) is torch.Tensor and results[2].requires_grad and other.calls == 1


def test_threads_share_a_program_whose_python_runs():
    program, x = fuseline.compile(Counting(4).eval()), torch.zeros(2, 4)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        counts = pool.map(lambda _: program(x)[0, 0].item(), range(40))
    assert sorted(counts) == list(range(1, 41))


def test_a_capture_imports_no_compiler_of_pytorchs():
    code = """
import sys, torch, fuseline
program = fuseline.compile(torch.nn.TransformerEncoderLayer(8, 2, 8).eval())
for length in 3, 4, 5:
    program(torch.ones(length, 2, 8))
print([name for name in ("sympy", "torch._dynamo", "torch.export._trace") if name in sys.modules])
"""
    assert run_python(code) == "[]\n"


def test_a_cache_that_is_keyed_by_a_tensor_of_the_call_is_no_effect(recordings):
    positions = functools.lru_cache(1)(lambda mask: mask.cumsum(0))

    def body(x):
        return x + positions(x > 0)

    program = fuseline.compile(body, sample(5))
    recorded = len(recordings)
    inputs = sample(5), sample(5)
    results = [program(x) for x in inputs]
    assert len(recordings) == recorded
    results.append(fuseline.interpret(fuseline.capture(body, sample(5)), inputs[0]))
    assert_same_values(results, [body(x) for x in (*inputs, inputs[0])])
