"""Bad input gets an error of the right class that names the cause."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import fuseline
from fuseline import ExecutionError, InvalidProgram, Unsupported
from support import assert_same_values, cases, function_of, sample


def one_node(call, constants=""):
    return fuseline.parse(f"graph(%a, %b):\n{constants}\n%c = {call} # model.py:7:1\nreturn (%c)")


def ways_to_run(graph):
    return lambda *args: fuseline.compile(graph)(*args), lambda *args: fuseline.interpret(
        graph, *args
    )


def test_errors_share_a_base():
    for error in InvalidProgram, Unsupported, ExecutionError, fuseline.InternalError:
        assert issubclass(error, fuseline.Error)
    assert issubclass(fuseline.Error, RuntimeError)


@pytest.mark.parametrize(
    "call, a, b, message",
    [
        (
            "aten::mul(%a, %b)",
            sample(2, 3),
            sample(4),
            r"aten::mul\(Float\(2, 3\), Float\(4\)\): .* do not broadcast",
        ),
        ("aten::matmul(%a, %b)", sample(2, 3), sample(4, 5), "inner sizes 3 and 4 differ"),
        ("aten::mm(%a, %b)", sample(2, 3), sample(3, 5).double(), "float32 and float64"),
        ("aten::sub(%a, %b)", sample(2) > 0, sample(2), "not defined for bool"),
        ("aten::bitwise_and(%a, %b)", sample(2), sample(2), "not defined for float32"),
        ("aten::embedding(%a, %b)", sample(2, 3), sample(2), "indices must be int64 or int32"),
        ("aten::softmax(%a, %b)", sample(2), 3, r"dimension 3 is out of range \[-1, 0\]"),
        ("aten::view(%a, %b)", sample(2, 3), [4, -1], "do not suit 6 elements"),
        ("aten::view(%a, %b)", sample(2, 3).t(), [6], "allow no such view"),
        ("aten::expand(%a, %b)", sample(1), [2**40, 2**40], "too large"),
        ("aten::repeat(%a, %b)", sample(1), [-1], "negative"),
        ("aten::amax(%a, %b)", sample(0, 2), [0], "no elements"),
        ("aten::cat(%a, %b)", [sample(2, 3), sample(2, 4)], 0, "differ outside dimension 0"),
        ("aten::cat(%a, %b)", [sample(2, 3), sample(2)], 1, "differ in their number of dimensions"),
        ("aten::fill(%a, %b)", sample(2).byte(), 300, "300 cannot be converted to uint8"),
        (
            "aten::relu(%a, %b)",
            sample(2),
            "text",
            r"no form of this operator.*\n.*aten::relu\(Tensor self\)",
        ),
        ("aten::copy_(%a, %b)", sample(4), sample(1, 4), "cannot expand"),
        ("aten::softshrink(%a, %b)", sample(2), -1, "cannot be negative"),
        ("aten::pow(%a, %b)", sample(2).char(), 300, "300 cannot be converted to int8"),
        ("aten::randint_like(%a, %b)", sample(2) > 0, 3, "does not fit bool"),
        ("aten::lerp(%a, %b, %a)", sample(2), sample(2).double(), "must have one dtype"),
        ("aten::add(%a, %a, %b)", sample(2).int(), 0.5, "alpha cannot be a float for int32"),
        ("aten::sub(%a, %a, %b)", sample(2), True, "alpha cannot be a bool for float32"),
        ("aten::positive(%a)", sample(2) > 0, None, "not defined for bool"),
        ("aten::cumsum_(%a, %b, %b)", sample(2), 0, "must be that of the tensor"),
        ("aten::repeat_interleave(%a, %b, %b, %b)", sample(2, 3), 1, "output size must be 3"),
        ("aten::index_fill(%a, %b, %a, %a)", torch.tensor([0, 1]), 0, "must have no dimensions"),
        ("aten::scatter_(%a, %b, %a, %b)", torch.tensor(0).expand(2), 0, "share their memory"),
        ("aten::max(%a, %b)", sample(2), 0, "2 results, but the graph names 1"),
    ],
)
def test_operators_refuse_wrong_arguments(call, a, b, message):
    for run in ways_to_run(one_node(call)):
        with pytest.raises(InvalidProgram, match=message) as caught:
            run(a, b)
        assert "line 3 of the graph, model.py:7:1" in str(caught.value)


@pytest.mark.parametrize(
    "function, good, bad, message",
    [
        (
            lambda x, i: x[i],
            -4,
            4,
            r"aten::index\(.*index 4 is out of range for a dimension of size 4",
        ),
        (lambda x, i: x[i][:2] + 1, 3, -5, "index -5 is out of range"),
        (lambda x, i: F.embedding(i, x).sum(1), 0, -1, "aten::embedding.*index -1 is out of range"),
        (lambda x, i: x[:, 0].gather(0, i), 3, 2**62, f"index {2**62} is out of range"),
        (lambda x, i: 7 // i, 1, 0, "division by zero"),
        (lambda x, i: (i + 1) % i, 1, 0, "aten::remainder.*division by zero"),
    ],
)
@pytest.mark.parametrize("count", [5, 100_001])
def test_bad_data_fails_the_call_and_nothing_more(function, good, bad, message, count):
    x, index = sample(4, 3), torch.full((count,), good)
    wrong = index.clone()
    wrong[-1] = bad
    graph = fuseline.capture(function, (x, index))
    for run in fuseline.compile(graph), lambda *args: fuseline.interpret(graph, *args):
        with pytest.raises(ExecutionError, match=message):
            run(x, wrong)
        torch.testing.assert_close(run(x, index), function(x, index))


def test_an_error_names_the_python_line():
    class Lookup(torch.nn.Module):
        def forward(self, x, index):
            return x[index]

    line = Lookup.forward.__code__.co_firstlineno + 1
    with pytest.raises(ExecutionError, match=f"test_errors.py:{line}"):
        fuseline.compile(Lookup())(sample(2), torch.tensor([2]))


def test_arguments_must_suit_the_declared_types():
    for run in ways_to_run(fuseline.parse("graph(%x : Float(2, *), %n : int): return (%x)")):
        for args, message in [
            ((sample(3, 3), 1), r"%x must be Float\(2, \*\), but is Float\(3, 3\)"),
            ((sample(2, 3).double(), 1), r"but is Double\(2, 3\)"),
            ((sample(2, 3), 1.5), "%n must be int, but is float"),
            ((sample(2, 3),), "takes 2 arguments, but got 1"),
            ((sample(2, 3), object()), "cannot take a value of type object"),
            ((sample(2, 3), 2**70), "64 bits"),
        ]:
            with pytest.raises(InvalidProgram, match=message):
                run(*args)


@pytest.mark.parametrize(
    "tensor",
    [
        torch.ones(2, dtype=torch.float8_e4m3fn),
        torch.ones(2, device="meta"),
        torch.eye(2).to_sparse(),
        np.ones(2, np.uint64),
        np.array(["a"]),
    ],
)
def test_tensors_that_we_lack(tensor):
    with pytest.raises(Unsupported):
        fuseline.compile(lambda x: x.clone(), strict=True)(tensor)


def test_missing_operators_are_named_all_at_once():
    with pytest.raises(
        Unsupported, match="aten::linalg_eigvals, aten::linalg_pinv.*, aten::view.dtype"
    ):
        fuseline.compile(
            lambda x: (x.view(torch.int32), torch.linalg.pinv(x), torch.linalg.eigvals(x).abs()),
            sample(2, 2),
            strict=True,
        )
    for run in ways_to_run(one_node("custom::thing(%a)")):
        with pytest.raises(Unsupported, match="custom::thing"):
            run(1, 2)


def test_python_that_cannot_be_captured():
    with pytest.raises(InvalidProgram, match="must match"):
        fuseline.compile(lambda x, y: x + y, (sample(2), sample(3)))
    with pytest.raises(InvalidProgram, match="cannot compile a value of type int"):
        fuseline.compile(3)
    with pytest.raises(InvalidProgram, match="threads"):
        fuseline.compile(torch.sin, threads=0)


def test_missing_and_damaged_files(tmp_path):
    path, weights = tmp_path / "model.ir", tmp_path / "model.safetensors"
    with pytest.raises(InvalidProgram, match="model.ir: No such file"):
        fuseline.compile(path)
    graph = fuseline.capture(torch.nn.Linear(4, 4), sample(4))
    with pytest.raises(ExecutionError, match="No such file"):
        graph.save(tmp_path / "nowhere" / "model.ir")
    with pytest.raises(InvalidProgram, match="has no data"):
        fuseline.compile(fuseline.parse(str(graph)), sample(4))

    graph.save(path)
    whole = weights.read_bytes()
    for damaged, message in [
        (whole[:-1], "outside the file"),
        (whole[:20], "cut short"),
        (whole.replace(b'"shape"', b'"shade"'), "header is damaged"),
        (whole.replace(b"[4,4]", b"[2,8]"), r"is Float\(2, 8\)"),
        (whole.replace(b"bias", b"bios"), "lacks the weight 'bias'"),
    ]:
        weights.write_bytes(damaged)
        with pytest.raises(InvalidProgram, match=message):
            fuseline.load(path)

    text = path.read_text()
    path.write_text(text.replace("ir 1", "ir 2"))
    with pytest.raises(Unsupported, match="version 2"):
        fuseline.load(path)
    path.write_text(text, encoding="utf-16")
    with pytest.raises(InvalidProgram, match="UTF-16"):
        fuseline.load(path)


def test_an_index_into_nothing_fails_though_the_result_is_empty():
    graph = fuseline.capture(lambda x, index: x[index], (torch.ones(2, 2), torch.tensor([0])))
    graph.inputs[0].type = "Tensor"
    with pytest.raises(fuseline.ExecutionError, match="a dimension of size 0"):
        fuseline.compile(graph)(torch.ones(0, 0), torch.tensor([0]))


@pytest.mark.parametrize(
    "body, sizes, message",
    [
        (lambda x: x.repeat_interleave(2, 0), (), "no dimensions"),
        (lambda x: torch.linalg.vector_norm(x, -1), (0,), "needs elements"),
    ],
)
def test_operators_that_need_elements_or_dimensions(body, sizes, message):
    graph = fuseline.capture(body, (torch.ones(3),))
    graph.inputs[0].type = "Tensor"
    with pytest.raises(fuseline.InvalidProgram, match=message):
        fuseline.compile(graph)(torch.ones(sizes))


def test_a_float_input_must_fit_the_integers_that_it_fills():
    program = fuseline.compile(
        fuseline.parse("graph(%x : Long(2), %a : float): %y = aten::fill(%x, %a) return (%y)")
    )
    assert program(torch.arange(2), 3.0).tolist() == [3, 3]
    with pytest.raises(fuseline.InvalidProgram, match="without overflow"):
        program(torch.arange(2), float("inf"))


@cases("""
    (x[i], x + 1)[1]
    (x.gather(0, i).sin(), x + 1)[1]
    (F.embedding(i, x[:, None]), x + 1)[1]
    (x.scatter(0, i, 1.0), x + 1)[1]
    (x.clone().index_add_(0, i, x[:2]), x + 1)[1]
    (i // (i - 9), x + 1)[1]
    torch.zeros_like(x.index_select(0, i))
    x[i][:1] + 1
""")
def test_a_bad_index_or_divisor_is_an_error_even_if_the_result_is_unused(line):
    function, x, good = function_of(line, "xi"), sample(4), torch.tensor([1, 2])
    program = fuseline.compile(function)
    assert_same_values(program(x, good), function(x, good))
    with pytest.raises(fuseline.ExecutionError, match="out of range|division by zero"):
        program(x, torch.tensor([1, 9]))


@pytest.mark.parametrize("name", ["floor", "ceil"])
def test_a_float_beyond_the_ints_is_not_rounded_to_one(name):
    graph = fuseline.parse(f"graph(%x : float):\n  %y : int = aten::{name}(%x)\n  return (%y)")
    with pytest.raises(fuseline.ExecutionError, match="cannot become an int"):
        fuseline.compile(graph)(1e60)
