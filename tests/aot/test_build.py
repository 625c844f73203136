"""Built libraries against eager PyTorch: kinds of arguments, dynamic sizes, state and targets."""

import itertools
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from torch.utils._pytree import tree_leaves

import fuseline
from built import ARM, DATA, OWN, SIZES, Failed, Library
from support import DTYPES, ROOT, assert_same_values, command, sample


@pytest.fixture
def build(tmp_path):
    def build(source, *example, shapes=None, threads=1, target=OWN, **options):
        source = fuseline.parse(source) if isinstance(source, str) else source
        program = fuseline.compile(source, dynamic_shapes=shapes)
        built = program.build(tmp_path, example_inputs=example or None, target=target, **options)
        library = Library(tmp_path, threads=threads, target=target)
        library.built = built
        return library

    return build


def refusal(library, *inputs, **sizes):
    with pytest.raises(Failed) as failure:
        library(*inputs, **sizes)
    return failure.value.args


class Mixed(nn.Module):
    """It takes every schedule."""

    def __init__(self):
        super().__init__()
        self.images = nn.Sequential(
            *(nn.Conv2d(3, 32, 3, 2), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 32, 3)),
            *(nn.Conv2d(32, 32, 3, padding=1, groups=32), nn.MaxPool2d(2)),
        )
        self.words = nn.Embedding(50, 32)
        self.layer = nn.TransformerEncoderLayer(32, 4, 67, activation="gelu", batch_first=True)

    def forward(self, image, ids):
        patches = self.images(image).flatten(2).mT
        y = self.layer(torch.cat([patches, self.words(ids)], 1))
        return y, y.mT.sum(-1).sin().double().log1p(), ids.cumsum(1).half(), ids.sort(stable=True)


@pytest.mark.parametrize("target", sorted({OWN, ARM}))
def test_a_network_gives_eagers_results_at_each_length(build, target):
    model, image = Mixed().eval().requires_grad_(False), sample(1, 3, 45, 45)
    example, shapes = torch.randint(50, (1, 9)), (None, {1: Dim("n", min=1)})
    library = build(model, image, example, shapes=shapes, max=70, threads=3, target=target)
    for n in (1, 9, 70):
        ids = torch.randint(50, (1, n))
        got, want = library(image, ids, n=n), tree_leaves(model(image, ids))
        torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-3)
        torch.testing.assert_close(got[0], want[0], rtol=1e-5, atol=1e-5)

    status, message = refusal(library, image, torch.tensor([[1, 50]]), n=2)
    assert status == DATA
    assert "aten::embedding" in message
    assert "index 50 is out of range for a dimension of size 50" in message
    assert refusal(library, image, example, n=71) == (SIZES, "n is 71, but must be from 1 to 70")


@pytest.mark.parametrize("target", sorted({OWN, ARM}))
def test_each_dtype_goes_in_and_out(build, target):
    def body(*tensors):
        return [y for x in tensors for y in (x * x, x.amax(0), x.float().exp(), x > 0)]

    inputs = [sample(3, 19, dtype=dtype) for dtype in DTYPES]
    assert_same_values(build(body, *inputs, target=target)(*inputs), body(*inputs))


def test_results_are_row_major_copies_whatever_they_view(build):
    weight = sample(3, 4)

    def body(x, pair):
        y = x + pair["a"]
        pair["b"][1:].mul_(2)
        return x, x.t(), y, y, y[1, ::2], y[:1].expand(5, 4), weight.t(), None, pair["b"], y[:0]

    x, a, b = sample(3, 4), sample(4), sample(5)
    library = build(body, x, {"a": a, "b": b})
    assert_same_values(library(x, a, b), [y for y in body(x, {"a": a, "b": b}) if y is not None])
    assert_same_values(library.inputs, [x, a, b])


def test_numbers_are_arguments_and_results(build):
    library = build(
        """graph(%x : Float(n), %pair : (int, float), %flag : bool, %absent : Tensor?):
          %k : int, %scale : float = prim::TupleUnpack(%pair)
          %one : int = prim::Constant[value=1]()
          %zero : int = prim::Constant[value=0]()
          %none : NoneType = prim::Constant()
          %tail : Tensor = aten::slice(%x, %zero, %k, %none, %one)
          %y : Tensor = aten::mul(%tail, %scale)
          %length : int = aten::size(%y, %zero)
          %twice : float = aten::add(%scale, %scale)
          %opposite : bool = aten::__not__(%flag)
          return (%y, %length, %twice, %opposite)""",
        min={"pair.0": -6},
        max=5,
    )
    assert library.sizes == ["n", "pair.0", "flag"]
    for n, k, flag in itertools.product(range(6), range(-6, 6), (0, 1)):
        x = sample(n)
        y, *numbers = library(x, 1.5, n=n, flag=flag, **{"pair.0": k})
        assert_same_values([y], [x[k:] * 1.5])
        assert [number.item() for number in numbers] == [len(y), 3.0, not flag]


def test_every_size_within_the_bounds_gets_eagers_result_or_its_refusal(build):
    library = build(
        """graph(%x : Float(a, b), %y : Float(c)):
          %zero : int = prim::Constant[value=0]()
          %one : int = prim::Constant[value=1]()
          %three : int = prim::Constant[value=3]()
          %shape : int[] = prim::Constant[value=[-1, 2]]()
          %sum : Tensor = aten::add(%x, %y, %one)
          %head : Tensor = aten::slice(%sum, %zero, %zero, %three, %one)
          %pairs : Tensor = aten::reshape(%head, %shape)
          %squeezed : Tensor = aten::squeeze(%pairs)
          return (%squeezed)""",
        max=5,
    )
    assert library.built.plans > 1
    assert all(note.startswith("the model rejects") for note in library.built.notes)
    for a, b, c in itertools.product(range(6), repeat=3):
        x, y = sample(a, b), sample(c)
        try:
            want = (x + y)[:3].reshape(-1, 2).squeeze()
        except RuntimeError:
            status, message = refusal(library, x, y, a=a, b=b, c=c)
            assert status == SIZES
            assert message.startswith(f"the model rejects a = {a}, b = {b}, c = {c}, as it does")
        else:
            assert_same_values(library(x, y, a=a, b=b, c=c), [want])


def test_a_wide_range_with_remainders_is_covered_quickly(build):
    library = build(
        """graph(%x : Byte(n)):
          %shape : int[] = prim::Constant[value=[-1, 6]]()
          %y : Tensor = aten::view(%x, %shape)
          return (%y)""",
        max=2**40,
    )
    assert len(library.built.notes) == 1
    assert library(sample(600, dtype=torch.uint8), n=600)[0].shape == (100, 6)
    assert refusal(library, sample(1), n=2**40)[0] == SIZES


class Cache(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(sample(64, 8))
        self.keys = nn.Buffer(sample(8, 6).t())
        self.calls = nn.Buffer(torch.zeros((), dtype=torch.int64))

    def forward(self, new):
        self.calls = self.calls + 1
        self.keys.index_copy_(0, torch.arange(new.shape[0]), new)
        return F.linear(self.keys, self.weight), self.calls


def test_state_lasts_until_a_reset_even_through_runs_that_only_read_it(build, tmp_path):
    model = Cache().requires_grad_(False)
    library = build(model, sample(3, 8), shapes=({0: Dim("n", max=6)},))
    other, first = Library(tmp_path), sample(1, 8)
    want = [y.clone() for y in model(first)]
    assert_same_values(library(first, n=1), want)
    for n in (4, 0, 6, 2):
        new = sample(n, 8)
        assert_same_values(library(new, n=n), model(new))

    library.reset()
    assert_same_values(library(first, n=1), want)
    assert_same_values(other(first, n=1), want)
    assert library.built.context_bytes < 1088 + model.weight.nbytes


def test_random_numbers_follow_the_seed_and_the_reset(build):
    library, x = build(torch.rand_like, sample(1000)), sample(1000)
    (first,), (second,) = library(x), library(x)
    assert abs(first.mean() - 0.5) < 0.05
    assert not torch.isin(first[:20], second).any()
    library.reset()
    assert library(x)[0].equal(first)
    library.seed(1)
    assert not any(map((seeded := library(x)[0]).equal, (first, second)))
    other = build(torch.rand_like, x)
    assert not other(x)[0].equal(first)
    other.seed(1)
    assert other(x)[0].equal(seeded)


def test_an_archive_gives_its_bounds_and_its_state(tmp_path):
    model = Cache().requires_grad_(False)
    exported = torch.export.export(model, (sample(3, 8),), dynamic_shapes=({0: Dim("n", max=6)},))
    torch.export.save(exported, tmp_path / "cache.pt2")
    command("build", tmp_path / "cache.pt2", "-o", tmp_path)
    library = Library(tmp_path)
    (name,) = library.sizes
    for n in (6, 1, 3):
        new = sample(n, 8)
        assert_same_values(library(new, **{name: n}), model(new))
    assert refusal(library, sample(7, 8), **{name: 7})[0] == SIZES


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.Linear(8, 8)
        self.hidden, self.earlier = sample(8), sample(8)

    def forward(self, x, extra: dict[str, torch.Tensor]):
        y = torch.empty_like(x)
        for step in range(x.size(0)):
            self.earlier, self.hidden = self.hidden, self.cell(self.earlier + x[step]).tanh()
            y[step] = self.hidden
        halvings = 0
        while bool(x.abs().sum() > 1):
            x, halvings = x / 2, halvings + 1
        if bool(extra["ids"].sum() == 13):
            raise ValueError("unlucky")
        return {"y": y, "picked": self.hidden[extra["ids"]]}, halvings


@pytest.mark.parametrize("target", sorted({OWN, ARM}))
def test_a_script_keeps_its_loops_exceptions_and_assignments(build, target):
    model, ids = Recurrent().requires_grad_(False), torch.tensor([1, 2])
    script = torch.jit.script(model)
    library = build(script, sample(5, 8), {"ids": ids}, max={"x_0": 300}, target=target)
    for n in (5, 0, 1, 300):
        x = sample(n, 8)
        want = map(torch.as_tensor, tree_leaves(model(x, {"ids": ids})))
        assert_same_values(library(x, ids, x_0=n), list(want))
    for bad, words in ([9, 0], "index 9 is out of range"), ([6, 7], "ValueError: unlucky"):
        status, message = refusal(library, x, torch.tensor(bad), x_0=n)
        assert status == DATA
        assert words in message


class Assigning(nn.Module):
    def __init__(self):
        super().__init__()
        self.last, self.other = torch.zeros(2), torch.zeros(2)

    def forward(self, x):
        y, self.last = self.last + 1, x
        return y


class Counting(Assigning):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls


class Sharing(Assigning):
    def forward(self, x):
        self.other.add_(x)
        y, self.last = self.last * 2, self.other
        return y


@pytest.mark.parametrize(
    ("kind", "x", "message"),
    [
        (Assigning, torch.ones(1), "needs last to keep its sizes"),
        (Assigning, torch.ones(2).double(), "needs last to keep its sizes and its dtype"),
        (Counting, torch.ones(2), "state can only be tensors"),
        (Sharing, torch.ones(2), "may share memory"),
    ],
)
def test_assignments_that_a_buffer_cannot_stand_for_are_refused(build, kind, x, message):
    with pytest.raises(fuseline.Error, match=message):
        build(torch.jit.script(kind()), x)


def test_examples_give_what_the_types_lack(tmp_path):
    graph = fuseline.parse("""graph(%xs : Tensor[], %dim : int):
        %y : Tensor = aten::cat(%xs, %dim)
        return (%y)""")
    with pytest.raises(fuseline.InvalidProgram, match="%xs of type Tensor.. needs an example"):
        fuseline.compile(graph).build(tmp_path)
    program = fuseline.compile(graph, ([sample(2, 3), sample(2, 5)], 1))
    program.build(tmp_path, max={"xs_1_1": 9})
    a, b = sample(2, 3), sample(2, 9)
    assert_same_values(Library(tmp_path)(a, b, xs_1_1=9), [torch.cat([a, b], 1)])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "the size m has no upper bound"),
        ({"max": {"m": 4, "n": 10}}, "n must be at most 9, not 10"),
        ({"max": {"m": 4, "k": 10}}, "no size is named 'k'; the model has m, n"),
        ({"max": 4, "min": {"m": 5}}, "m cannot be at least 5 and at most 4"),
        ({"max": 2**47}, "may pass 2.48"),
        ({"max": 1.5}, "max must be an int"),
        ({"max": 1}, "with m = 1, n = 1: .*aten::unfold"),
    ],
)
def test_bounds_that_cannot_work_are_refused(tmp_path, options, message):
    graph = fuseline.parse("""graph(%x : Float(m, n)):
         = prim::SizeRange[size=size(n), max=9]()
        %one : int = prim::Constant[value=1]()
        %two : int = prim::Constant[value=2]()
        %y : Tensor = aten::unfold(%x, %one, %two, %one)
        return (%y)""")
    with pytest.raises(fuseline.InvalidProgram, match=message):
        fuseline.compile(graph).build(tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("bound", ["min", "max"])
def test_a_bound_without_an_open_size_is_reported(tmp_path, bound):
    built = fuseline.compile(torch.relu, sample(4, 3)).build(tmp_path, **{bound: 64})
    assert ["no size is dynamic" in note for note in built.notes] == [True]


def test_what_is_not_one_plan_is_refused(tmp_path):
    for body in (lambda x: x[0].long().abs().bincount(), lambda x: torch.linalg.eigvals(x).real):
        with pytest.raises(fuseline.Unsupported, match="bincount|eig"):
            fuseline.compile(body).build(tmp_path, example_inputs=sample(3, 3))
    with pytest.raises(fuseline.InvalidProgram, match="needs example_inputs"):
        fuseline.compile(torch.relu).build(tmp_path)


def test_results_keep_their_names_and_no_path_is_kept(tmp_path):
    def look_up(table, index):
        rows = table[index]
        return {"rows": rows, "summary": {"mean": rows.mean(0)}}

    inputs = sample(5, 3), torch.tensor([1, 2])
    fuseline.compile(look_up, inputs).build(tmp_path)
    header = (tmp_path / "model.h").read_text()
    assert "float* out_rows" in header and "MODEL_OUT_SUMMARY_MEAN_ELEMENTS 3" in header
    with pytest.raises(Failed, match=r"test_build\.py"):
        Library(tmp_path)(inputs[0], torch.tensor([1, 5]))
    for file in tmp_path.iterdir():
        for folder in (ROOT, tmp_path, sys.prefix):
            assert str(folder).encode() not in file.read_bytes(), file
