"""Python code that tracers get wrong, through both `fuseline.compile` and `torch.compile`."""

import copy

import pytest
import torch

import fuseline
from exporting import Function
from support import assert_same, cases, function_of, sample


@pytest.fixture(params=["fuseline.compile", "torch.compile"])
def agree(request, dynamo):
    """Compares the results and the inputs of each call with eager's."""

    def check(source, calls, *, strict=True):
        if request.param == "torch.compile":
            compiled = dynamo(copy.deepcopy(source), options={"strict": strict})
        else:
            compiled = fuseline.compile(source, strict=strict)
        for theirs in calls:
            ours = copy.deepcopy(theirs)
            with torch.no_grad():
                torch.testing.assert_close((compiled(*ours), ours), (source(*theirs), theirs))

    return check


def test_indexing_by_a_scalar_tensor(agree):
    def body(x, i):
        x[i] = 0
        x[None, ..., i] += 1
        return x[i] * 2, x[[0, 2], i], x[i, i], x[None][[True], i]

    agree(body, [(sample(5, 4), torch.tensor(i)) for i in (1, 3, 0, -1)])


def test_reading_and_writing_through_data(agree):
    def body(module, x):
        x.data.add_(1)
        return (x * 2).data @ module.weight.data

    agree(Function(body, weight=sample(4, 2)), [(sample(3, 4),), (sample(3, 4),)])


@pytest.mark.filterwarnings("ignore:Fuseline runs these")
def test_a_view_of_written_memory_in_another_dtype(agree):
    def body(x):
        bits = x.view(torch.int32)
        before = bits >> 3
        x.add_(1)
        bits.bitwise_and_(0x7FFFFFFF)
        return before, x * 2

    agree(body, [(sample(3, 4),), (sample(3, 4),)], strict=False)


@pytest.mark.filterwarnings("ignore:Fuseline runs these")
@cases("""
    torch.add(x, 1, out=torch.empty(0)) * 2
    x.new().resize_as_(x).copy_(x)
    torch.sort(x, out=(x.new_empty(0), x.new_empty(0, dtype=torch.long)))[1] + 1
""")
def test_an_empty_tensor_grows(agree, line):
    agree(function_of(line, "x"), [(sample(rows, 4),) for rows in (3, 3, 5)], strict=False)


def test_a_size_rounded_to_tens(agree):
    def body(x):
        tens = round(x.shape[0], -1)
        return x * tens if tens >= 20 else x.new_ones(tens)

    agree(body, [(sample(size),) for size in (12, 13, 15, 25, 26, 35)])


@pytest.mark.parametrize(
    "line, values",
    [
        ("10**k / 10 ** (k - 1)", (2, 3, 25)),
        ("k * 6 * 10**18 % 1009", (2, 3)),
        ("k * k * k % 1009", (2, 3, -(10**9))),
        ("3**k % 10", (2, 3, 39)),
        ("k / 3 - k // 3", (2, 4, 2**53 + 3)),
        ("(k + k) % 1009", (2, 3, 2**63 - 5)),
        ("(1 << k) % 1009", (2, 3, 70)),
        ("int(k * 1e17) % 1009", (2, 3, 500)),
        ("1 if k * k * k * k % 7 > 3 else 2", (2, 3, 2**16 + 1, 2**16 + 2, 2**17 + 1)),
    ],
)
def test_ints_do_not_overflow(agree, line, values):
    if "<<" in line and torch.__version__ < "2.12":
        pytest.skip("Dynamo fails on a shift by a symbolic int")
    agree(function_of(f"x * ({line})", "xk"), [(sample(3), k) for k in values])


def test_sizes_do_not_overflow(agree):
    calls = [(sample(size),) for size in (2, 3, 1000, 1001, 1002)]
    agree(lambda x: x * (x.shape[0] ** 8 % 1009), calls)
    agree(lambda x: x + 1 if x.shape[0] ** 8 % 7 > 1 else x, calls)


def test_a_graph_refuses_ints_that_would_overflow():
    def body(x, k):
        return x * (k * k * k % 1009)

    x = sample(3)
    graph = fuseline.capture(body, (x, 5), dynamic_shapes=(None, torch.export.Dim.DYNAMIC))
    program = fuseline.compile(graph)
    assert_same(program(x, 10**6), body(x, 10**6))
    with pytest.raises(fuseline.InvalidProgram, match="does not overflow"):
        program(x, 10**7)


def test_an_int_from_a_tensor_does_not_overflow():
    program, x = fuseline.compile(lambda x, k: x * (k.item() * 2**40 % 1009)), sample(3)
    assert_same(program(x, torch.tensor(2**20)), x * (2**60 % 1009))
    assert_same(program(x, torch.tensor(2**40)), x * (2**80 % 1009))
