"""Code as people write it gives eager's results, in its first call and in later ones."""

import collections
import copy
import dataclasses
import logging
import random
import time
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn.utils import rnn

import fuseline
from fuzz_python.judge import check
from support import assert_same, assert_same_values, cases, function_of, sample


def agree(source, *calls, **options):
    """Makes each call twice. Returns the program."""
    program, eager = fuseline.compile(source, **options), copy.deepcopy(source)
    with torch.no_grad():
        for call in calls * 2:
            assert_same_values(program(*call), eager(*call))
    return program


def rows(*counts):
    return [(sample(count, 4),) for count in counts]


@pytest.mark.parametrize("first", range(0, 120, 30))
def test_random_python(first):
    reports = [report for seed in range(first, first + 30) if (report := check(seed))]
    assert not reports, reports[0]


@cases("""
    x * 2 if x.sum() > 0 else x - 1
    x * 2 if x.sum().item() > 0 else x - 1
    x * sum(x[0].tolist())
    x + float(x.numpy().sum())
    x[: int(x.abs().max())] + 1
    torch.tensor([x[0, 0], x.max()]) * 2
    torch.as_tensor([[x[0, 0], 1]]), torch.from_numpy(np.array([x[0, 1], x.min()]))
    torch.tensor([x.argmax(), 1]), torch.tensor([x.sum() > 0]), x[:, [x[0].argmax(), 1]]
    torch.Tensor([x.sum()]), x.new_tensor([x[0, :1]])
    x.as_subclass(torch.nn.Parameter).detach() + 1, copy.deepcopy(x * 2)
    x.tensor_split(torch.tensor([1]))
    x * len(f"{x[0, 0]:.0f}")
    torch.distributions.Categorical(logits=x).entropy()
    torch.distributions.Normal(x, x.abs() + 1).log_prob(x * 2)
    x[: x.shape[0] // 2 if isinstance(x.shape[0], int) else 0] + 1
    torch.stack([row * index for index, row in enumerate(x)])
    torch.vmap(lambda row: row.sin().sum())(x)
""")
@pytest.mark.filterwarnings("ignore:Fuseline runs")
def test_python_that_reads_its_tensors(line):
    agree(function_of(line, "x"), *rows(3, 3, 6, 1, 8, 3))


def test_a_branch_on_data_is_checked_by_the_program(recordings):
    program = agree(lambda x: x * 2 if x.sum() > 0 else -x, (torch.ones(3),), (-torch.ones(3),))
    recordings.clear()
    assert program(torch.full((3,), 2.0)).tolist() == [4, 4, 4]
    assert program(torch.full((3,), -2.0)).tolist() == [2, 2, 2]
    assert not recordings


def test_an_assertion_on_data_fails_when_it_should():
    def checked(x):
        assert not x.isnan().any(), "there is a NaN"
        return x + 1

    program = agree(checked, *rows(3))
    with pytest.raises(AssertionError, match="there is a NaN"):
        program(torch.full((3, 4), float("nan")))


@pytest.mark.filterwarnings("ignore:Fuseline runs")
def test_code_may_handle_an_error_on_its_data():
    table = nn.Embedding(300, 300).requires_grad_(False)

    def look_up(self, ids):
        try:
            return (
                torch.linalg.cholesky(torch.diag(ids - 1.0)) + nn.Embedding.forward(self, ids)[0, 0]
            )
        except IndexError:
            return self.weight[:2, :2] + 1
        except torch.linalg.LinAlgError:
            return torch.zeros(2, 2)

    table.forward = types.MethodType(look_up, table)
    agree(table, *[(torch.tensor(ids),) for ids in ([2, 3], [2, 999], [0, 2], [4, 5])])


def test_a_conversion_that_changes_nothing():
    layer = nn.Linear(4, 4).requires_grad_(False)
    agree(lambda x: layer.to(x.device).float()(x), *rows(2, 3))


def test_a_module_that_a_call_makes_can_be_trained():
    made = {}
    fuseline.compile(lambda x: made.setdefault(0, nn.Linear(4, 1))(x))(x := sample(2, 4))
    made[0](x).sum().backward()
    assert type(made[0].weight) is nn.Parameter
    assert_same_values(made[0].weight.grad[0], x.sum(0))


def test_the_attributes_of_tensors_pass_in_and_out():
    def body(x):
        y = x * getattr(x, "scale", 1)
        x.is_seen, y.label = True, "scaled"
        return y

    for program in fuseline.compile(body), fuseline.compile(lambda x: x * getattr(x, "scale", 1)):
        for scale in 1, 2, 3:
            x = torch.ones(1)
            vars(x).update({"scale": scale} if scale > 1 else {})
            result = program(x)
            assert result.item() == scale
            assert vars(result) == ({"label": "scaled"} if hasattr(x, "is_seen") else {})


@cases("""
    x.sum() * torch.tensor(x.shape), torch.tensor([[len(x), 99], [98, len(x) + 1]])
    x[: (x[:, 0] > -9).sum()] * 2
    torch.autograd.profiler.record_function("step")(torch.relu)(x)
""")
def test_later_sizes_need_no_python(line, recordings):
    body = function_of(line, "x")
    program = agree(body, *rows(5, 6, 7))
    recordings.clear()
    assert_same_values(program(x := sample(11, 4)), body(x))
    assert not recordings


def test_a_write_before_a_branch_happens_once():
    def body(x, total):
        total.add_(x)
        return total * 2 if total.sum() > 2 else -total

    program, ours, theirs = fuseline.compile(body), torch.zeros(2), torch.zeros(2)
    for step in 1, -1, 1, 1, 1, -3:
        x = torch.full((2,), float(step))
        assert_same_values((program(x, ours), ours), (body(x, theirs), theirs))


def test_a_decoder_with_a_causal_mask():
    layer = nn.TransformerDecoderLayer(8, 2, 16, batch_first=True)
    x, mask = sample(2, 5, 8), nn.Transformer.generate_square_subsequent_mask(5)
    agree(nn.TransformerDecoder(layer, 1).eval(), (x, x, mask), (x, x, mask.t()), strict=True)


@pytest.mark.filterwarnings("ignore:.*(nested|Fuseline runs)")
def test_an_encoder_leaves_out_padding_as_eager_does():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    masks = [torch.arange(5) >= torch.tensor([[a], [b]]) for a, b in [(5, 3), (2, 4)]]
    calls = [(sample(2, 5, 8), None, mask) for mask in [*masks, masks[0].flip(1)]]
    with torch.no_grad():
        agree(nn.TransformerEncoder(layer, 2).eval(), *calls)


@pytest.mark.filterwarnings("ignore:Fuseline runs")
def test_packed_sequences():
    lstm = nn.LSTM(4, 8, batch_first=True)

    def last_state(x, lengths):
        packed, state = lstm(rnn.pack_padded_sequence(x, lengths, batch_first=True))
        return rnn.pad_packed_sequence(packed), state

    agree(last_state, *[(sample(3, 5, 4), torch.tensor(each)) for each in ([5, 3, 2], [4, 4, 1])])
    gru, packed = nn.GRU(4, 3), rnn.pack_sequence([sample(3, 4), sample(2, 4)])
    assert_same_values(fuseline.compile(gru)(packed)[0].data, gru(packed)[0].data.detach())


def test_a_language_model_with_its_default_settings():
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=50)).eval()
    program = fuseline.compile(model, strict=True)
    for length in 6, 6, 9, 4:
        ids = torch.randint(50, (2, length))
        with torch.no_grad():
            ours, theirs = program(ids), model(ids)
        assert type(ours) is type(theirs)
        assert_same_values(ours.logits, theirs.logits)
        assert_same_values(*(each.past_key_values.layers[0].keys for each in (ours, theirs)))


class Rotary(nn.Module):
    table = None

    def forward(self, x):
        if self.table is None or len(self.table) < len(x):
            self.table = torch.arange(2.0 * len(x)).cos()[:, None]
        return x * self.table[: len(x)]


def test_a_table_that_is_cached(recordings):
    program = agree(Rotary(), *rows(3, 5, 9, 2))
    recordings.clear()
    assert_same(program(x := sample(7, 4)), Rotary()(x))
    assert not recordings
    assert_same(fuseline.interpret(fuseline.capture(Rotary(), x), x), Rotary()(x))


def test_hooks_run_in_each_call():
    model, seen = nn.Sequential(nn.Linear(4, 4), nn.ReLU()), []
    model[0].register_forward_hook(lambda module, inputs, output: seen.append(output))
    program = fuseline.compile(model, sample(2, 4))
    assert not seen
    for count, (x,) in enumerate(rows(2, 2, 3), 1):
        result = program(x)
        assert len(seen) == count and type(seen[-1]) is torch.Tensor
        assert_same(seen[-1].relu(), result)


@pytest.mark.parametrize(
    "draw",
    [
        random.random,
        lambda: random.Random().random(),
        np.random.rand,
        np.random.default_rng(0).random,
        lambda: np.random.default_rng().random(),
        lambda: time.perf_counter_ns() % 10**9,
        iter(range(9)).__next__,
    ],
)
def test_what_differs_from_call_to_call_is_never_frozen(draw):
    program, x = fuseline.compile(lambda x: x + draw()), torch.zeros(1).double()
    assert len({program(x).item() for _ in range(6)}) == 6
    with pytest.raises(fuseline.Unsupported, match="fuseline.compile can run it"):
        fuseline.capture(lambda x: x + draw(), x)


def test_a_generator_with_a_fixed_seed_is_a_constant():
    graph = fuseline.capture(lambda x: x + random.Random(1).randrange(99), torch.zeros(1))
    assert fuseline.interpret(graph, torch.zeros(1)).item() == random.Random(1).randrange(99)


def test_output_appears_in_each_call(capsys):
    logger, lines = logging.Logger("test"), []
    logger.addHandler(handler := logging.Handler())
    handler.emit = lambda record: lines.append(record.getMessage())
    printing = fuseline.compile(lambda x: print(x * 2) or x)
    for value in range(3):
        printing(torch.tensor(value))
    assert capsys.readouterr().out.split() == ["tensor(0)", "tensor(2)", "tensor(4)"]

    logging_sums = fuseline.compile(lambda x: logger.warning("sum %s", x.sum()) or x)
    for value in range(3):
        logging_sums(torch.tensor([value, 1]))
    assert lines == ["sum tensor(1)", "sum tensor(2)", "sum tensor(3)"]


@dataclasses.dataclass
class Scores:
    logits: torch.Tensor
    scale: float = 1.0


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    logits: torch.Tensor
    scale: float = 1.0


@pytest.mark.parametrize(
    "kind", [Scores, Frozen, types.SimpleNamespace, collections.namedtuple("Named", "logits scale")]
)
def test_plain_objects_pass_in_and_out(kind, recordings):
    program = fuseline.compile(lambda given: kind(logits=given.logits * given.scale, scale=0.5))
    for scale in 2.0, 3.0, 2.0, 3.0, 2.0:
        recordings.clear()
        x = sample(3)
        result = program(kind(logits=x, scale=scale))
        assert type(result) is kind and result.scale == 0.5
        assert_same(result.logits, x * scale)
    assert not recordings


@pytest.mark.parametrize("kind", [dict, collections.OrderedDict, collections.UserDict])
def test_mappings_pass_in_and_out(kind):
    program = fuseline.compile(lambda given: kind({key: x + 1 for key, x in given.items()}))
    for keys in "ab", "ba", "ab", "abc":
        given = kind({key: sample(2) for key in keys})
        result = program(given)
        assert type(result) is kind and list(result) == list(keys)
        assert_same([*result.values()], [x + 1 for x in given.values()])


def test_each_call_has_results_of_its_own():
    program, x = fuseline.compile(lambda x: {"y": x + 1, "notes": []}), sample(2)
    for _ in range(3):
        result = program(x)
        assert result["notes"] == []
        result["notes"].append("read")


def test_a_tensor_on_an_array_shares_its_memory():
    kept = np.zeros(3)

    def body(x):
        scratch = np.ones(3)
        view = torch.from_numpy(scratch)[1:]
        before = x + view
        scratch *= 3
        torch.from_numpy(kept).add_(1)
        return before, x + view

    program = fuseline.compile(body)
    for count in 1, 2, 3:
        assert [each.tolist() for each in program(torch.zeros(2))] == [[1, 1], [3, 3]]
        assert kept.tolist() == [count] * 3


def test_an_array_on_a_tensor_shares_its_memory():
    def body(x):
        y = x + 1
        np.asarray(y)[0] = 7
        before = y.numpy().copy()
        y.mul_(2)
        return y + torch.from_numpy(before)

    agree(body, *rows(2, 3))


def test_an_array_that_each_call_makes_is_compiled_once():
    program = fuseline.compile(lambda x: (x + torch.from_numpy(np.ones(4)), time.time())[0])
    for (x,) in rows(2, 2, 2):
        assert_same(program(x), x.double() + 1)
    assert program.stats.compilations == 1


def test_a_weight_may_be_written_through_an_array():
    class Doubling(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            self.weight.detach().numpy()[:] *= 2
            return y

    agree(Doubling(4, 4), *rows(2, 3))


def test_printing_a_weight_leaves_autograd_on(capsys):
    layer = nn.Linear(4, 4)
    fuseline.compile(lambda x: print(layer.bias) or layer(x))(x := sample(4))
    assert capsys.readouterr().out == f"{layer.bias!r}\n" and layer(x).requires_grad


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_an_unflattened_export():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.ReLU()), sample(3, 4)
    program = fuseline.compile(torch.export.unflatten(torch.export.export(model, (x,))))
    assert_same(program(x), model(x).detach())


def test_a_table_from_numpy_is_a_constant():
    def body(x):
        return x + torch.from_numpy(np.arange(4, dtype=np.float32))

    x = sample(2, 4)
    assert_same(fuseline.compile(fuseline.capture(body, x))(x), body(x))


def test_autocast():
    layer, x = nn.Linear(8, 8).requires_grad_(False), sample(4, 8)

    def mixed(x):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            return layer(x)

    agree(mixed, (x,))
    program = fuseline.compile(layer, x)
    for is_on in True, False, True:
        with torch.autocast("cpu", enabled=is_on):
            assert_same(program(x), layer(x))


def test_ragged_features_need_few_plans():
    bag, offsets = nn.EmbeddingBag(100, 4, mode="mean"), torch.zeros(1, dtype=torch.long)

    def embed(*features):
        return torch.cat([bag(ids, offsets) + (ids * 2).sum() for ids in features], 1)

    sizes = ([{0: Dim(f"n{index}", min=0, max=64)} for index in range(6)],)
    calls = [[torch.randint(100, (n,)) for n in each] for each in torch.randint(4, (20, 6))]
    first = [torch.randint(100, (3 + index,)) for index in range(6)]
    assert agree(embed, first, *calls, dynamic_shapes=sizes).stats.compilations <= 4


@pytest.mark.parametrize(
    "body, way_out",
    [
        (lambda x: x.requires_grad_().sin().sum().backward(), "torch.compile"),
        (lambda x: setattr(x, "data", x + 1), "copy_"),
    ],
)
def test_a_refusal_names_the_line_and_a_way_out(body, way_out):
    line = f"test_ordinary_python.py:{body.__code__.co_firstlineno}"
    with pytest.raises(fuseline.Unsupported, match=f"{way_out}.*\n  at .*{line}"):
        fuseline.compile(body)(sample(3))
    assert nn.Linear(2, 2)(torch.ones(2)).requires_grad
