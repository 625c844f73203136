"""Symbolic sizes in Python code: declared, traced by PyTorch, or found to vary."""

import math
import random

import pytest
import torch
from torch import nn
from torch.export import Dim

import fuseline
from support import assert_same, cases, function_of, sample


def serve(program, reference, calls):
    """Returns the number of compilations."""
    for args in calls:
        got, want = program(*args), reference(*args)
        assert_same(got, want, [arg for arg in args if isinstance(arg, torch.Tensor)])
    return program.stats.compilations


def samples(*shapes):
    return [(sample(*shape),) for shape in shapes]


@cases("""
    (x @ x.t() / math.sqrt(x.shape[1])).softmax(-1), x.sum(0) / x.shape[0], x * x.numel() ** -0.5
    x.view(-1), x.t().reshape(x.shape[0] * x.shape[1], 1), x.repeat(2, 1), x[1:, :-1] * 2
    x.roll(2, 1), x.roll(-x.shape[0] // 2, 0), x.flip(1), F.pad(x, (1, x.shape[0] % 3 + 1))
    x[: math.ceil(x.shape[0] / 2)] + 1, x[:, : math.floor(x.shape[1] * 0.75)] + 1
    x[: round(x.shape[0] / 3)] + 1, F.interpolate(x[None, None], scale_factor=0.75)
    x[: min(x.shape)] + max(x.shape), torch.full((2,), x.shape[0] ** 2), torch.tensor(x.shape[1])
    torch.arange(x.shape[1]) + x, torch.eye(x.shape[0]) @ x, x[x.shape[0] // 2]
    x.view(len(x), -1) + 1, x * min(len(x), 9, x.shape[1]) * math.pow(len(x), -0.5)
    x[:, 0] * max(n for n in (8, *x.shape)), x * len(x.shape) * min(2, 1.5) * max([], default=2)
    *x.chunk(2, 1), torch.einsum("ij,kj->ik", x, x), F.cosine_similarity(x, x.flip(0))
""")
def test_arithmetic_on_sizes_stays_symbolic(line):
    body = function_of(line, "x")
    program = fuseline.compile(body, dynamic_shapes=[[Dim.AUTO, Dim.AUTO]], strict=True)
    assert serve(program, body, samples((7, 9), (8, 20), (33, 35), (10, 13))) == 1


def test_a_size_opens_once_it_has_varied():
    module = nn.TransformerEncoderLayer(16, 2, 24, batch_first=True).eval().requires_grad_(False)
    shapes = [(3, 5, 16), (3, 9, 16), (2, 40, 16), (1, 7, 16), (8, 2, 16), (1, 19, 16)]
    program = fuseline.compile(module, strict=True)
    for (x,) in samples(*shapes):
        torch.testing.assert_close(program(x), module(x))
    assert program.stats.compilations == 2

    program(sample(4, 10, 16))
    small = program.stats.arena_bytes
    program(sample(4, 100, 16))
    assert program.stats.arena_bytes > 5 * small


def test_a_convolutional_network_takes_any_batch_of_images():
    module = nn.Sequential(
        nn.Conv2d(3, 8, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(3, 2, 1),
        nn.Conv2d(8, 4, 1),
        nn.AdaptiveAvgPool2d(1),
    ).requires_grad_(False)
    program = fuseline.compile(module, strict=True)
    shapes = [(2, 3, 16, 16), (2, 3, 20, 24), (5, 3, 33, 57), (3, 3, 64, 21)]
    assert serve(program, module, samples(*shapes)) == 2


def test_a_branch_on_a_size_is_never_stale():
    def body(x):
        rows = x.shape[0]
        if rows < 2:
            return x - 100 - rows
        return x.view(2, -1) if rows % 2 == 0 else x * (3 if rows > 10 else 5)

    for shapes in None, [{0: Dim("rows")}]:
        program = fuseline.compile(body, dynamic_shapes=shapes)
        rows = [4, 6, 1, 0, 7, 13, 8, 9, 11, 2, 1, 0]
        before = serve(program, body, samples(*((count, 3) for count in rows)))
        assert serve(program, body, samples((20, 3), (5, 3), (21, 3))) == before


def test_a_capture_holds_for_the_strides_that_it_saw():
    def body(cache):
        return cache.contiguous(), cache.sum(2) + cache.is_contiguous()

    memory, program = sample(2, 3, 40, 4), fuseline.compile(body)
    before = serve(program, body, [(memory[:, :, :length],) for length in (3, 4)])
    others = [memory[:, :, :length] for length in (5, 17, 39)] + [sample(2, 3, 50, 4)[:, :, :9]]
    assert serve(program, body, [(cache,) for cache in others]) == before
    serve(program, body, [(memory,), (memory.transpose(1, 2),), (memory[:, :, :6].clone(),)])


def test_an_int_opens_once_it_has_varied():
    def body(x, count):
        return x * count + abs(count) // 3 if isinstance(count, int) else x

    program, x = fuseline.compile(body, strict=True), sample(4)
    before = serve(program, body, [(x, count) for count in (5, 6, -2, 0)])
    assert serve(program, body, [(x, count) for count in (*range(-20, 20), 2**40)]) == before


def test_a_logarithm_ties_a_capture_to_the_size():
    def body(x):
        return x / math.log(x.shape[1])

    program = fuseline.compile(body, dynamic_shapes=[[Dim.AUTO, Dim.AUTO]])
    assert serve(program, body, samples((7, 9), (8, 9), (33, 9))) == 1
    assert serve(program, body, samples((7, 4), (8, 4), (5, 9))) == 2


def test_an_int_that_is_looked_up_leaves_the_sizes_open(recordings):
    program = fuseline.compile(lambda x, key: x * {1: 2.0, 2: 3.0, 3: 4.0}[key])
    for rows, key in (3, 1), (4, 2), (5, 3), (6, 3), (7, 2), (8, 1):
        x = sample(rows)
        assert_same(program(x, key), x * (key + 1))
    recordings.clear()
    for key in 1, 2, 3:
        x = sample(20 + key)
        assert_same(program(x, key), x * (key + 1))
    assert not recordings


def test_sizes_among_the_results():
    def body(x):
        return x.shape, x.shape[0] + 1, x.shape[0] > 4, round(x.shape[0] / 2)

    program = fuseline.compile(body)
    for (x,) in samples((3, 2), (4, 2), (9, 2), (2, 2), (7, 2), (5, 2), (11, 2)):
        assert program(x) == body(x)


def joined(x, more, *, extra):
    return torch.cat([x, more["y"]]).sum(0) + extra[0][1::2].sum()


N = Dim("n", min=3, max=20)


def joined_call(rows, other=None, odd=None):
    extra = [sample(odd or 2 * rows + 1)]
    return (sample(rows, 4), {"y": sample(other or rows, 4)}), {"extra": extra}


@pytest.mark.parametrize("form", ["dict", "tuple", "collection"])
def test_declared_sizes(form):
    args, kwargs = joined_call(5)
    shapes = {"x": {0: N}, "more": {"y": (N, Dim.STATIC)}, "extra": [{0: 2 * N + 1}]}
    if form == "tuple":
        shapes = tuple(shapes.values())
    if form == "collection":
        shapes = torch.export.ShapesCollection()
        shapes[args[0]] = shapes[args[1]["y"]] = {0: N}
        shapes[kwargs["extra"][0]] = {0: 2 * N + 1}
    program = fuseline.compile(joined, dynamic_shapes=shapes)
    for args, kwargs in (args, kwargs), joined_call(3), joined_call(20):  # noqa: B020
        assert_same(program(*args, **kwargs), joined(*args, **kwargs))
    assert program.stats.compilations == 1

    for (args, kwargs), message in [
        (joined_call(21), "n is 21 in the input %x, but must be at most 20"),
        (joined_call(2), "n is 2 in the input %x, but must be at least 3"),
        (joined_call(5, other=6), "n is 5 in the input %x, but 6 in the input %more.y"),
        (joined_call(5, odd=13), r"2\*n \+ 1 is 11, but 13 in the input %extra.0"),
    ]:
        with pytest.raises(fuseline.InvalidProgram, match=message):
            program(*args, **kwargs)


def test_a_declaration_must_suit_the_arguments():
    with pytest.raises(fuseline.InvalidProgram, match="dynamic_shapes does not suit"):
        fuseline.compile(lambda x: x, sample(3), dynamic_shapes={"y": {0: N}})
    with pytest.warns(UserWarning, match="compiles for each value of n"):
        fuseline.compile(lambda x: x.view(2, 2), sample(4), dynamic_shapes={"x": {0: N}})
    with pytest.raises(fuseline.InvalidProgram, match="n must vary, but is 4"):
        fuseline.capture(lambda x: x.view(2, 2), sample(4), dynamic_shapes={"x": {0: N}})


def test_one_plan_serves_an_exported_program():
    module = nn.Sequential(nn.Linear(6, 8), nn.Softmax(1), nn.Flatten(0, 1)).requires_grad_(False)
    shapes = ({0: Dim("batch", max=9), 1: 2 * Dim("pairs")},)
    program = fuseline.compile(
        torch.export.export(module, (sample(4, 6, 6),), dynamic_shapes=shapes), strict=True
    )
    assert serve(program, module, samples((1, 2, 6), (9, 30, 6), (3, 4, 6))) == 1
    serve(program, module, samples((0, 4, 6)))
    with pytest.raises(fuseline.InvalidProgram, match="batch is 10 .* at most 9"):
        program(sample(10, 4, 6))
    with pytest.raises(fuseline.InvalidProgram, match=r"2\*\w+ cannot be 5"):
        program(sample(3, 5, 6))


@pytest.mark.filterwarnings("ignore:Fuseline runs these")
def test_regions_follow_the_sizes():
    def body(x, count):
        return (x.exp().sort(1).values.view(x.shape[0], -1, 2) * count).sum(2) / x.shape[1]

    program = fuseline.compile(body)
    calls = [(sample(rows, 2 * rows + 4), rows + 7) for rows in range(2, 12)]
    assert serve(program, body, calls[:4]) == serve(program, body, calls[4:])


def test_fifty_batches_of_sentences_take_three_compilations():
    from transformers import BertConfig, BertModel

    config = BertConfig(
        vocab_size=50,
        hidden_size=24,
        num_hidden_layers=1,
        intermediate_size=32,
        max_position_embeddings=64,
    )
    model = BertModel(config).eval().requires_grad_(False)
    program, choices = fuseline.compile(model, strict=True), random.Random(0)
    for length in choices.sample(range(2, 65), 50):
        ids = torch.randint(1, 50, (choices.randint(1, 8), length))
        mask = (torch.arange(length) < length - length // 5).long().repeat(len(ids), 1)
        got, want = program(ids, attention_mask=mask), model(ids, attention_mask=mask)
        torch.testing.assert_close(dict(got), dict(want))
    assert program.stats.compilations <= 3


def test_a_view_of_a_copy_keeps_its_sizes_open(recordings):
    def body(x):
        return (x * 2).transpose(1, 2).contiguous().view(x.shape[0], -1) + 1

    program = fuseline.compile(body)
    for length in range(2, 9):
        x = sample(2, length, 4)
        assert_same(program(x), body(x))
        if length == 3:
            recordings.clear()
    assert not recordings
