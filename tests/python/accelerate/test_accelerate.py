"""`accelerate` works in place, and leaves a module what it was."""

import copy
import inspect
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import fuseline
from support import assert_same_values, once_compiled, run_python, sample


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def network():
    return nn.Sequential(nn.Linear(64, 96), nn.BatchNorm1d(96), nn.GELU(), nn.Linear(96, 16)).eval()


def with_twin(plain, **options):
    return fuseline.accelerate(copy.deepcopy(plain), **options), plain


def assert_compiles_alike(model, plain, *arguments):
    assert_same_values(once_compiled(model, lambda: model(*arguments)), plain(*arguments))


def test_it_keeps_its_class_state_and_signature():
    model = network()
    keys, signature, text = list(model.state_dict()), inspect.signature(model.forward), repr(model)
    assert fuseline.accelerate(model) is model and type(model) is nn.Sequential
    assert list(model.state_dict()) == keys and repr(model) == text
    assert inspect.signature(model.forward) == signature


def test_pytorch_answers_until_the_code_is_there():
    (model, plain), x = with_twin(network()), sample(5, 64)
    assert torch.equal(model(x), plain(x))
    status = fuseline.status(model).wait()
    assert (status.compiled_calls, status.eager_calls) == (0, 1)
    assert "its code was being compiled" in str(status)
    assert_same_values(model(x), plain(x))
    assert fuseline.status(model).compiled_calls == 1


@pytest.mark.parametrize("precision", ["bfloat16", "int8", "int4"])
def test_with_a_precision_the_first_call_waits(precision):
    (model, plain), x = with_twin(network(), precision=precision), sample(5, 64)
    assert torch.equal(model(x), fuseline.compile(plain, precision=precision)(x))
    assert not torch.equal(model(x), plain(x))
    assert fuseline.status(model).eager_calls == 0


def test_named_modules_stay_in_float32():
    model, plain = with_twin(network(), precision="int8", keep_float32=["0", "3"])
    assert_compiles_alike(model, plain, sample(5, 64))
    with pytest.raises(fuseline.InvalidProgram, match="no such module"):
        fuseline.accelerate(model, precision="int8", keep_float32=["head"])


CHANGES = {
    "in place": lambda m: m[0].weight.mul_(2),
    "through data": lambda m: m[0].weight.data[3].add_(4),
    "through NumPy": lambda m: m[3].weight.detach().numpy().fill(0.25),
    "a buffer": lambda m: m[1].running_mean.add_(1),
    "loading": lambda m: m.load_state_dict({k: v + 1 for k, v in m.state_dict().items()}),
    "a new parameter": lambda m: setattr(m[3], "weight", nn.Parameter(torch.ones(16, 96))),
    "new data": lambda m: setattr(m[3].weight, "data", torch.ones(16, 96)),
    "a new layer": lambda m: m.__setitem__(2, nn.Tanh()),
    "an attribute": lambda m: setattr(m[1], "eps", 0.5),
    "the dtype": lambda m: m.double(),
    "a hook": lambda m: m[2].register_forward_hook(lambda module, inputs, output: -output),
}


@pytest.mark.parametrize("change", CHANGES)
def test_it_follows_changes(change):
    (model, plain), x = with_twin(network()), sample(5, 64)
    assert_compiles_alike(model, plain, x)
    CHANGES[change](model), CHANGES[change](plain)
    x = x.to(plain[0].weight.dtype)
    assert_same_values(model(x), plain(x))
    assert_compiles_alike(model, plain, x)


def test_narrow_weights_follow_changes_too():
    (model, plain), x = with_twin(network(), precision="int8"), sample(5, 64)
    for _ in range(3):
        assert torch.equal(model(x), fuseline.compile(plain, precision="int8")(x))
        model[0].weight.data.add_(0.5), plain[0].weight.data.add_(0.5)


def test_training_mode_updates_the_callers_statistics():
    model, plain = with_twin(network().train())
    for x in sample(6, 5, 64):
        assert_same_values(model(x), plain(x))
        fuseline.status(model).wait()
    assert_same_values(model.state_dict(), plain.state_dict())


def test_random_numbers_are_pytorchs():
    model, plain = with_twin(nn.Sequential(nn.Linear(8, 8), nn.Dropout()))
    x = sample(4, 8)
    for seed in range(4):
        results = [(torch.manual_seed(seed), each(x))[1] for each in (model, plain)]
        assert_same_values(*results)
        fuseline.status(model).wait()


def test_fine_tuning_runs_in_pytorch_and_is_followed():
    (model, plain), x = with_twin(network()), sample(5, 64)
    assert_compiles_alike(model, plain, x)
    for each in model, plain:
        with torch.enable_grad():
            each(x).square().mean().backward()
        torch.optim.SGD(each.parameters(), 0.1).step()
    assert "it needs gradients" in str(fuseline.status(model))
    assert torch.equal(model[0].weight.grad, plain[0].weight.grad)
    assert_compiles_alike(model, plain, x)


def test_another_device_runs_in_pytorch():
    model = fuseline.accelerate(network()).to("meta")
    assert model(torch.empty(5, 64, device="meta")).shape == (5, 16)
    assert "it is on the device meta" in str(fuseline.status(model))


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_it_moves_to_a_gpu_and_back():
    (model, plain), x = with_twin(network()), sample(5, 64)
    assert_compiles_alike(model, plain, x)
    assert torch.equal(model.cuda()(x.cuda()), plain.cuda()(x.cuda()))
    assert_compiles_alike(model.cpu(), plain.cpu(), x)


class Talkative(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.seen = network(), nn.Linear(16, 4), []

    def forward(self, x):
        y = self.first(x)
        self.seen.append(y.numpy().sum())
        return self.second(y)


def test_submodules_are_compiled_where_the_whole_cannot_be():
    (model, plain), x = with_twin(Talkative()), sample(5, 64)
    assert_compiles_alike(model, plain, x)
    assert len(model.seen) == 4
    assert "part by part" in str(fuseline.status(model))


def test_a_hook_sees_each_call():
    (model, plain), seen = with_twin(network()), []
    model[2].register_forward_hook(lambda module, inputs, output: seen.append(output))
    for count, x in enumerate(sample(5, 3, 64), start=1):
        model(x), fuseline.status(model).wait()
        assert len(seen) == count
        assert_same_values(seen[-1], plain[:3](x))


def test_a_wrong_call_raises_pytorchs_error_and_spoils_nothing():
    model, plain = with_twin(nn.Sequential(nn.Embedding(10, 8), nn.Linear(8, 4)))
    good = torch.tensor([[1, 2, 9]])
    assert_compiles_alike(model, plain, good)
    with pytest.raises(IndexError):
        model(good + 1)
    with pytest.raises(RuntimeError, match="indices"):
        model(good.float())
    assert_compiles_alike(model, plain, good)


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    assert b"fuseline" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), saved_and_loaded]
)
def test_a_copy_is_a_plain_module_of_its_own(duplicate):
    (model, plain), x = with_twin(network()), sample(5, 64)
    assert_compiles_alike(model, plain, x)
    twin = duplicate(model)
    assert "is not accelerated" in str(fuseline.status(twin))
    twin[3].bias.add_(1)
    assert_same_values(twin(x), plain(x) + 1)
    assert_compiles_alike(model, plain, x)


def test_restore_leaves_no_trace():
    (model, plain), x = with_twin(network(), precision="int8"), sample(5, 64)
    model(x)
    assert fuseline.restore(model) is model
    assert [list(vars(m)) for m in model.modules()] == [list(vars(m)) for m in plain.modules()]
    assert torch.equal(model(x), plain(x))


def test_other_tracers_see_the_plain_module():
    (model, plain), x = with_twin(network(), precision="int8"), sample(5, 64)
    model(x)
    assert_same_values(torch.export.export(model, (x,)).module()(x), plain(x))
    assert_same_values(fuseline.compile(model)(x), plain(x))


def test_threads_with_changing_sizes():
    (model, plain), data = with_twin(network()), sample(40, 64)

    @torch.no_grad()
    def work(first):
        for count in range(first, 40):
            assert_same_values(model(data[:count]), plain(data[:count]))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(1, 5)))
    assert_compiles_alike(model, plain, data[:17])
    assert fuseline.status(model).compilations <= 5


def test_a_process_may_end_or_fork_while_it_compiles():
    code = """if True:
        import os, torch, fuseline
        torch.set_grad_enabled(False), torch.set_num_threads(1)
        model, x = fuseline.accelerate(torch.nn.Linear(8, 8)), torch.ones(2, 8)
        model(x)
        if os.fork() == 0:
            model(x), fuseline.status(model).wait(), model(x)
            os._exit(fuseline.status(model).compiled_calls > 0)
        print(os.waitstatus_to_exitcode(os.wait()[1]))
        model(torch.ones(3, 1, 8))"""
    assert run_python(code) == "1\n"


def test_only_modules_and_known_options_are_taken():
    with pytest.raises(fuseline.InvalidProgram, match=r"expected an nn\.Module"):
        fuseline.accelerate(torch.relu)
    with pytest.raises(fuseline.InvalidProgram, match="precision"):
        fuseline.accelerate(network(), precision="int2")


def test_the_status_counts_the_weights_that_cannot_be_packed():
    model = network()
    model[0].weight.detach().numpy()
    fuseline.accelerate(model, precision="int8")(sample(3, 64))
    assert "1 weights have shared memory" in str(fuseline.status(model))
