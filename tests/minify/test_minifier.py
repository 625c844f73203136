"""The edits of `fuseline.minify`, and its tests of failure."""

import itertools
import random
import re

import numpy as np
import pytest
import torch

import fuseline
from fuzz.control import script_case
from minifying import has, haystack, kinds, sin_becomes_cos
from support import DTYPES, cases, function_of, sample


def minify(text, inputs, fails, **options):
    result = fuseline.minify(fuseline.parse(text), inputs, fails, **options)
    result.graph.lint()
    return result


def shapes(result):
    return [tuple(value.shape) for value in result.inputs]


def results(graph, inputs):
    found = fuseline.interpret(graph, *inputs)
    return found if isinstance(found, tuple) else [found] * (found is not None)


def gives(kind, condition):
    """It fails if the operator is there, and a result meets the condition."""
    return lambda graph, inputs: (
        kind in kinds(graph) and any(map(condition, results(graph, inputs)))
    )


def test_needle_in_two_thousand_nodes():
    asked = []

    def fails(graph, inputs):
        graph.lint()
        asked.append(len(graph.inputs) == len(inputs))
        return "aten::atan2" in kinds(graph)

    result = fuseline.minify(*haystack(1000), fails)
    assert kinds(result.graph) == ["aten::atan2"]
    assert shapes(result) == [(1, 1), (1, 1)]
    assert result.inputs[0].data_ptr() != result.inputs[1].data_ptr()
    assert all(asked) and result.queries == len(asked) <= 30


def test_needles_far_apart():
    needles = {50: "atan2", 260: "hypot", 430: "fmax"}
    wanted = [f"aten::{name}" for name in needles.values()]
    result = fuseline.minify(*haystack(500, needles), has(*wanted))
    assert kinds(result.graph) == wanted
    assert result.queries <= 120


def test_no_single_edit_is_left():
    def fails(graph, inputs):
        return kinds(graph).count("aten::tanh") >= 3 and any(x.numel() >= 6 for x in inputs)

    first = fuseline.minify(*haystack(20), fails)
    second = fuseline.minify(first.graph, first.inputs, fails)
    assert kinds(first.graph) == ["aten::tanh"] * 3
    assert str(second.graph) == str(first.graph)


def test_test_that_expects_one_result():
    graph, inputs = haystack(100, {8: "pow"})
    result = fuseline.minify(
        graph,
        inputs,
        lambda graph, inputs: (
            not any(x.isnan().any() for x in inputs)
            and fuseline.interpret(graph, *inputs).isnan().any()
        ),
    )
    assert kinds(result.graph) == ["aten::pow"] and shapes(result) == [(1, 1)] * 2


def test_cut_values_keep_what_was_written_to_them():
    text = """graph(%x : Float(4)):
        %zero : int = prim::Constant[value=0]()
        %two : int = prim::Constant[value=2]()
        %y : Tensor = aten::abs(%x)
        %item : Tensor = aten::select(%y, %zero, %two)
        %a : Tensor = aten::exp_(%item)
        %b : Tensor = aten::neg_(%y)
        %z : Tensor = aten::floor(%y)
        return (%z)"""
    x = torch.tensor([1.0, 2.0, -3.0, 4.0])
    result = minify(text, [x], gives("aten::floor", lambda z: (z == -21).any()))
    assert kinds(result.graph) == ["aten::floor"]
    assert result.inputs[0].floor().tolist() == [-21]
    assert x.tolist() == [1, 2, -3, 4]


def test_bypass_keeps_the_ends_of_a_chain_joined():
    def joined(graph, inputs):
        node = next((node for node in graph.nodes if node.kind == "aten::hypot"), None)
        while node and node.inputs:
            node = node.inputs[0].node
            if node.kind == "aten::atan2":
                return True
        return False

    result = fuseline.minify(*haystack(12, {2: "atan2", 9: "hypot"}), joined)
    assert kinds(result.graph) == ["aten::atan2", "aten::hypot"]


def test_outputs_dead_nodes_and_unused_inputs_go_unless_needed():
    text = """graph(%x : Tensor, %unused : int, %y : Tensor):
        %dead : Tensor = aten::exp(%y)
        %a : Tensor = aten::sin(%x)
        %b : Tensor = aten::cos(%y)
        %both : (Tensor, Tensor) = prim::TupleConstruct(%a, %b)
        return (%both, %x)"""
    inputs = [sample(3), 7, sample(3)]
    graph = minify(text, inputs, has("aten::cos")).graph
    assert [node.kind for node in graph.nodes] == ["aten::cos"]
    assert (len(graph.inputs), len(graph.outputs)) == (1, 1)
    assert kinds(minify(text, inputs, has("aten::exp")).graph) == ["aten::exp"]
    assert minify(text, inputs, lambda graph, inputs: "%unused" in str(graph)).inputs == [1]


NESTED = """graph(%x : Tensor, %turns : int, %flag : bool):
    %true : bool = prim::Constant[value=1]()
    %one : int = prim::Constant[value=1]()
    %y : Tensor, %other : Tensor = prim::Loop(%turns, %true, %x, %x)
      block0(%i : int, %a : Tensor, %b : Tensor):
        %c : Tensor = prim::If(%flag)
          block0():
            %d : Tensor = aten::sub(%a, %one)
            %e : Tensor = aten::sqrt(%d)
            -> (%d)
          block1():
            %f : Tensor = aten::erf(%a)
            -> (%f)
        %g : Tensor = aten::cos(%b)
        -> (%true, %c, %g)
    return (%y, %other)"""


@pytest.mark.parametrize(
    "wanted",
    [["aten::sqrt"], ["aten::erf"], ["prim::If", "aten::erf"], ["prim::Loop", "aten::cos"]],
)
def test_reaches_inside_blocks(wanted):
    result = minify(NESTED, [sample(5), 9, True], has(*wanted))
    assert kinds(result.graph) == wanted
    results(result.graph, result.inputs)


def test_loop_is_cut_to_the_turn_that_fails():
    result = minify(NESTED, [torch.full((5,), 4.5), 9, True], "nan")
    assert kinds(result.graph) == ["aten::sqrt"] and result.inputs[0].item() < 0
    assert result.failure == "the first NaN comes from aten::sqrt"


def test_generated_scripts_lose_all_but_the_control_flow_that_matters():
    def loops_around_a_branch(graph, inputs):
        bodies = [node.blocks[0] for node in graph.nodes if node.kind == "prim::Loop"]
        return any("prim::If" in kinds(body) for body in bodies)

    scripts = [script_case(random.Random(seed)) for seed in range(80)]
    nested = [(graph, calls[0]) for graph, calls in scripts if loops_around_a_branch(graph, None)]
    assert len(nested) >= 8
    for graph, inputs in nested[:8]:
        result = fuseline.minify(graph, inputs, loops_around_a_branch)
        result.graph.lint()
        assert kinds(result.graph) == ["prim::Loop", "prim::If"]

        innermost = next(kind for kind in reversed(kinds(graph)) if kind.startswith("aten::"))
        assert kinds(fuseline.minify(graph, inputs, has(innermost)).graph) == [innermost]


def test_no_candidate_loops_for_ever():
    text = """graph(%x : Tensor):
        %most : int = prim::Constant[value=9223372036854775807]()
        %true : bool = prim::Constant[value=1]()
        %three : int = prim::Constant[value=3]()
        %y : Tensor = prim::Loop(%most, %true, %x)
          block0(%i : int, %a : Tensor):
            %b : Tensor = aten::sin(%a)
            %more : bool = aten::lt(%i, %three)
            -> (%more, %b)
        return (%y)"""
    result = minify(text, [sample(2)], gives("prim::Loop", lambda y: y.numel() > 0))
    assert kinds(result.graph) == ["prim::Loop", "aten::lt"]


def test_unknown_calls_run_in_pytorch_or_are_made_up():
    text = """graph(%x : Float(6)):
        %a : Tensor = aten::lgamma(%x)
        %b : Tensor = aten::floor(%a)
        %c : Tensor, %d : Long(2, 3) = my::mystery(%b)
        %e : Tensor = aten::neg(%d)
        return (%c, %e)"""
    x = [torch.arange(1.0, 7.0)]

    def needs_real_values(graph, inputs):
        is_fed = "aten::lgamma" in kinds(graph) or 4 < inputs[0].max() < 5
        return "aten::floor" in kinds(graph) and is_fed and inputs[0].max() > 4

    real = minify(text, x, needs_real_values)
    assert kinds(real.graph) == ["aten::floor"] and real.inputs[0].item() == x[0].lgamma()[5]
    assert [x.dtype for x in minify(text, x, has("aten::neg")).inputs] == [torch.int64]
    assert kinds(minify(text, x, has("my::mystery")).graph) == ["my::mystery"]


@cases("""
    x.view(6, 4, 8, 2).sin(); view sin; 1
    x.reshape(-1, 32).t().sin(); reshape t sin; 1
    x[:, :1].expand(6, 5, 16).sin(); slice expand sin; 1
    x[2:5, 1, 3:12:2].sin(); slice select sin; 1
    F.layer_norm(x, (4, 16), x[0].cos(), x[1].cos()); layer_norm; 1
    F.linear(x, x[0].cos(), x[1, :, 0].cos()); linear; 1
    x.split([3, 13], 2)[1].sin(); split_with_sizes sin; 2
    x.max(1)[1].neg(); max neg; 1
    torch.cat([x, x.cos()], 1).view(48, 16); cat view; 1
    F.embedding((x[0].abs() * 3).long(), x.view(24, 16)); embedding; 1
    x + torch.arange(16); arange add; 1
    F.conv1d(x, x[:, :, :3].cos(), groups=1); conv1d; 1
""")
def test_sizes_shrink_with_the_arguments_of_operators(line):
    expression, names, most = line.split("; ")
    wanted = [f"aten::{name}" for name in names.split()]
    x = sample(6, 4, 16)
    graph = fuseline.capture(function_of(expression, ["x"]), [x])

    def fails(graph, inputs):
        nodes = [node for node in graph.nodes if node.kind in wanted]
        is_chain = all(node.outputs[-1].users for node in nodes) and len(graph.outputs) == 1
        return has(*wanted)(graph, inputs) and is_chain

    result = fuseline.minify(graph, [x], fails)
    assert max(x.numel() for x in result.inputs) <= int(most)
    if "conv1d" not in names:
        results(result.graph, result.inputs)


@pytest.mark.parametrize("least", [3, 17, 48])
def test_sizes_stop_at_what_the_failure_needs(least):
    x = sample(8, 96)
    line = "F.layer_norm(x.view(8, 2, 48), [48], x[0, :48].exp()).view(16, 48).sin()"
    graph = fuseline.capture(function_of(line, ["x"]), [x])

    def fails(graph, inputs):
        joined = any(n.kind == "aten::layer_norm" and n.inputs[0].node.inputs for n in graph.nodes)
        return joined and gives("aten::view", lambda y: y.shape[-1] >= least)(graph, inputs)

    result = fuseline.minify(graph, [x], fails)
    assert kinds(result.graph) == ["aten::view", "aten::layer_norm"]
    assert shapes(result) == [(1, least), (least,)]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_one_bad_element_is_found(dtype):
    x = torch.zeros(37, 21, dtype=dtype)
    x[29, 5] = 1
    text = "graph(%x : Tensor):\n %y : Tensor = aten::clone(%x)\n return (%y)"
    result = minify(text, [x], gives("aten::clone", torch.any))
    assert result.inputs[0].dtype == dtype and result.inputs[0].tolist() == [[1]]


def test_values_become_simple():
    text = "graph(%x, %y, %z, %s : float):\n %r = aten::addcmul(%x, %y, %z, %s)\n return (%r)"
    inputs = [sample(8), sample(8) + 9, torch.full((8,), -2.7), 0.3]

    def fails(graph, xs):
        return len(xs) == 4 and len(xs[1]) >= 4 and xs[1][3] != 0 and (xs[2] < -2).all()

    x, y, z, scale = minify(text, inputs, fails).inputs
    assert (x.tolist(), y.tolist(), z.tolist(), scale) == ([0], [0, 0, 0, 1], [-3], 0)


def test_strides_and_overlap_stay_if_the_failure_needs_them():
    text = "graph(%x, %y):\n %z = aten::add_(%x, %y)\n return (%z)"
    memory = sample(9, 8)
    result = minify(text, [memory.t(), sample(8, 9)], lambda g, xs: not xs[0].is_contiguous())
    assert [(x.shape, x.stride()) for x in result.inputs[:1]] == [((2, 2), (1, 2))]

    def overlaps(graph, xs):
        return len(xs) == 2 and xs[1].data_ptr() - xs[0].data_ptr() == 4 and xs[0].numel() > 1

    flat = memory.flatten()
    assert shapes(minify(text, [flat[:-1], flat[1:]], overlaps))[0] == (2,)


def test_weights_become_inputs_or_shrink_as_constants():
    layer, x = torch.nn.Linear(12, 20), sample(3, 12)
    graph = fuseline.capture(layer, [x])
    assert shapes(fuseline.minify(graph, [x], has("aten::linear"))) == [(1, 1), (1, 1), (1,)]
    result = fuseline.minify(graph, [x], lambda g, xs: 'weight="weight"' in str(g) and kinds(g))
    assert results(result.graph, result.inputs)[0].shape == (1, 1)


def test_lists_among_the_inputs_and_numpy_arrays():
    text = """graph(%xs : Tensor[], %pair : (Tensor, int), %mode : str):
        %x : Tensor, %dim : int = prim::TupleUnpack(%pair)
        %y : Tensor = aten::cat(%xs, %dim)
        %z : Tensor = aten::gelu(%y, %mode)
        return (%z, %x)"""
    inputs = [[np.ones((2, 3), "f"), np.ones((2, 4), "f")], (np.ones(3), 1), "tanh"]
    [parts] = minify(text, inputs, has("aten::cat")).inputs
    assert [(type(part), part.shape) for part in parts] == [(np.ndarray, (1, 1))] * 2
    assert minify(text, inputs, has("aten::gelu")).inputs[0] == "tanh"


SYMBOLIC = """graph(%x : Float(n, 6), %y : Float(2*n + 1, 6), %z : Float(*, 6)):
    %zero : int = prim::Constant[value=0]()
    %six : int = prim::Constant[value=6]()
    %n : int = aten::size(%x, %zero)
    %count : int = aten::mul(%n, %six)
    %sizes : int[] = prim::ListConstruct(%count)
    %a : Tensor = aten::cos(%x)
    %flat : Tensor = aten::view(%a, %sizes)
    %part : Tensor = aten::narrow(%y, %zero, %n, %n)
    %b : Tensor = aten::atan2(%part, %a)
    %c : Tensor = aten::erf(%z)
    return (%flat, %b, %c)"""


def test_symbolic_sizes():
    inputs = [sample(9, 6), sample(19, 6), sample(7, 6)]

    def types(fails):
        result = minify(SYMBOLIC, inputs, fails)
        fuseline.compile(result.graph)(*result.inputs)
        return [
            re.split(r", [sd]|\)", str(value.type))[0] for value in result.graph.inputs
        ], shapes(result)

    assert types(has("aten::view")) == (["Float(1, 1"], [(1, 1)])
    open_atan2 = types(lambda g, xs: "atan2" in str(g) and "Float(n" in str(g))
    assert open_atan2 == (["Float(1, 1", "Float(n, 1"], [(1, 1)] * 2)
    assert types(lambda g, xs: "erf" in str(g) and "(*" in str(g)) == (["Float(*, 1"], [(1, 1)])

    def needs_arithmetic(graph, xs):
        is_open = "2*n + 1" in str(graph) and "Float(n" in str(graph)
        return is_open and has("aten::size", "aten::narrow")(graph, xs) and len(xs[0]) >= 3

    assert types(needs_arithmetic)[1] == [(3, 1), (7, 1)]


def test_input_must_fail_twice():
    with pytest.raises(fuseline.InvalidProgram, match="does not fail the test"):
        fuseline.minify(*haystack(3))
    answers = iter([True, False])
    with pytest.raises(fuseline.InvalidProgram, match="does not fail reliably"):
        fuseline.minify(*haystack(3), lambda graph, inputs: next(answers))


def test_flaky_test_leaves_a_case_that_fails():
    lapses = itertools.count()

    def fails(graph, inputs):
        return "aten::atan2" in kinds(graph) or next(lapses) == 0

    with pytest.warns(UserWarning, match="flaky"):
        result = fuseline.minify(*haystack(3), fails)
    assert "aten::atan2" in kinds(result.graph)


def test_keeps_to_the_same_error():
    def raises(graph, inputs):
        if "aten::atan2" in kinds(graph):
            raise ValueError(f"atan2 of {list(inputs[0].shape)} at {hex(id(graph))}")
        raise ValueError("another error")

    result = fuseline.minify(*haystack(20), raises)
    assert kinds(result.graph) == ["aten::atan2"] and shapes(result)[0] == (1, 1)
    assert result.failure.startswith("error: ValueError: atan2 of [1, 1]")


def test_broken_test_is_pointed_out():
    with pytest.warns(UserWarning, match="seems broken.*AttributeError"):
        fuseline.minify(*haystack(3), lambda graph, inputs: graph.typo)


def test_exception():
    def function(x, index):
        return x.sin().index_select(0, index * 2 + 1).cos()

    inputs = [sample(8, 3), torch.tensor([1, 0, 6, 2])]
    result = fuseline.minify(fuseline.capture(function, inputs), inputs, "exception")
    assert kinds(result.graph) == ["aten::index_select"] and shapes(result) == [(1, 1), (1,)]
    assert result.faulty_pass is None
    with pytest.raises(fuseline.ExecutionError, match="out of"):
        fuseline.compile(result.graph)(*result.inputs)


def test_names_the_first_faulty_pass():
    x = sample(5, 7)
    graph = fuseline.capture(lambda x: (x.exp().sin() + 1).softmax(1), [x])
    passes = [fuseline.passes.cse, sin_becomes_cos, fuseline.passes.dce]
    result = fuseline.minify(graph, [x], passes=passes)
    assert kinds(result.graph) == ["aten::sin"] and result.faulty_pass == "sin_becomes_cos"

    def chokes(graph):
        if "aten::softmax" in kinds(graph):
            raise KeyError("softmax")
        return False

    result = fuseline.minify(graph, [x], passes=[fuseline.passes.cse, chokes])
    assert kinds(result.graph) == ["aten::softmax"] and result.faulty_pass == "chokes"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fails": "slow"}, "there is no test 'slow'"),
        ({"fails": 3}, "callable"),
        ({"fails": "nan", "command": "true"}, "not both"),
        ({"fails": has(), "passes": [sin_becomes_cos]}, "built-in"),
        ({"jobs": 0}, "jobs"),
        ({"timeout": -1}, "timeout"),
        ({"inputs": []}, "takes 2 arguments"),
    ],
)
def test_wrong_arguments(options, message):
    graph, inputs = haystack(2)
    with pytest.raises(fuseline.InvalidProgram, match=message):
        fuseline.minify(graph, **{"inputs": inputs, **options})
