"""`fuseline.PassManager` and its hooks."""

import numpy as np
import pytest

import fuseline
from fuseline import Hooks, PassError, PassManager, PassResult, passes

TEXT = """
graph(%x : Tensor):
  %a : Tensor = aten::sin(%x)
  %b : Tensor = aten::sin(%x)
  %c : Tensor = aten::mul(%a, %b)
  return (%c)"""


@pytest.fixture
def graph():
    return fuseline.parse(TEXT)


class SinToCos(fuseline.PassBase):
    def call(self, graph):
        return PassResult(fuseline.parse(str(graph).replace("sin", "cos")), "sin" in str(graph))


def use_before_definition(graph):
    graph.nodes[0].set_input(0, graph.outputs[0])
    return True


def test_python_and_builtin_passes_mix(graph):
    result = PassManager([SinToCos(), passes.cse], steps=3)(graph)
    assert result.modified and [n.kind for n in result.graph.nodes] == ["aten::cos", "aten::mul"]
    assert not PassManager([SinToCos(), passes.cse])(result.graph).modified


def test_any_object_can_be_transformed_but_hooks_need_a_graph():
    def halve(number):
        return PassResult(number // 2, number > 0)

    assert PassManager([halve], steps=2)(40) == (10, True)
    with pytest.raises(fuseline.InvalidProgram, match="hooks need a fuseline.Graph, not int"):
        PassManager([halve], hooks=Hooks(verify=True))(40)
    with pytest.raises(fuseline.InvalidProgram, match="at least 1"):
        PassManager([halve], steps=0)(40)


def test_constraints_are_validated_and_solved(graph):
    before = fuseline.this_before_that_pass_constraint
    manager = PassManager([passes.dce, passes.cse], [before(passes.cse, passes.dce)])
    with pytest.raises(fuseline.InvalidProgram, match="'cse'.* must run before 'dce'"):
        manager.validate_constraints()
    manager(graph)
    assert manager.passes == [passes.cse, passes.dce]
    manager.add_constraint(before(passes.dce, passes.cse))
    with pytest.raises(fuseline.InvalidProgram, match="Circular.*cse.*dce"):
        manager(graph)


@pytest.mark.parametrize("each, expected", [(False, [3]), (True, [3, 3, 2])])
def test_checks_run_first_and_on_request_after_each_pass(graph, each, expected):
    seen = []
    manager = PassManager([passes.dce, passes.cse], run_checks_after_each_pass=each)
    manager.add_checks(lambda graph: seen.append(len(graph.nodes)))
    with pytest.raises(TypeError):
        manager.add_checks(lambda: None)
    manager(graph)
    assert seen == expected


def test_a_failure_keeps_its_cause_and_its_traceback(graph):
    def broken(graph):
        raise KeyError("lost")

    with pytest.raises(PassError) as caught:
        PassManager([passes.cse, SinToCos(), broken])(graph)
    error = caught.value
    assert str(error) == "the pass 'broken' failed after cse, SinToCos: KeyError('lost')"
    assert (error.pass_name, error.earlier) == ("broken", ["cse", "SinToCos"])
    assert isinstance(error.__cause__, KeyError) and error.__cause__.__traceback__


def test_an_interrupt_is_not_a_failure_of_the_pass(graph):
    def interrupted(graph):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        PassManager([interrupted])(graph)


def test_a_pass_that_returns_nothing_needs_the_wrapper(graph):
    def silent(graph):
        pass

    with pytest.raises(PassError, match="silent.*pass_result_wrapper"):
        PassManager([silent])(graph)
    assert PassManager([fuseline.pass_result_wrapper(silent)])(graph) == (graph, True)


def test_reports(graph, capsys):
    PassManager([passes.dce, passes.cse], hooks=Hooks(time=True, print=True, diff=True))(graph)
    checks = fuseline.FileCheck().check("# dce took").check("changed nothing")
    checks.check_next("# after dce").check_not("# dce changed").check("# cse changed")
    checks.check_next("-  %b").check_next("-  %c").check_next("+  %c : Tensor = aten::mul(%a, %a)")
    checks.run(capsys.readouterr().err)


def test_verify_blames_the_pass_that_broke_the_graph(graph):
    with pytest.raises(PassError, match="'use_before_definition' failed after cse") as caught:
        PassManager([passes.cse, use_before_definition], hooks=Hooks(verify=True))(graph)
    assert isinstance(caught.value.__cause__, fuseline.InvalidProgram)


def test_compare_names_the_first_pass_that_changes_the_numbers(graph):
    hooks = Hooks(compare=(np.arange(3.0),))
    with pytest.raises(PassError, match="'SinToCos' failed after cse: it changed the numbers"):
        PassManager([passes.cse, SinToCos(), passes.dce], hooks=hooks)(graph)


def test_compare_copies_arguments_that_overlap():
    graph = fuseline.parse("graph(%x, %y):\n  %z = aten::clone(%y)\n  return (%z)")

    def read_the_other(graph):
        graph.nodes[0].set_input(0, graph.inputs[0])
        return True

    data = np.array([1, 1, 1, 2], np.int8)
    assert PassManager([read_the_other], hooks=Hooks(compare=(data[:2], data[1:3])))(graph).modified
    graph.nodes[0].set_input(0, graph.inputs[1])
    with pytest.raises(PassError, match="element 1"):
        PassManager([read_the_other], hooks=Hooks(compare=(data[1:3], data[2:])))(graph)


def test_the_reproducer_holds_what_the_failing_pass_was_given(graph, tmp_path):
    def broken(graph):
        use_before_definition(graph)
        raise ValueError

    broken.__name__ = "two\nlines"
    path = tmp_path / "failed.ir"
    with pytest.raises(PassError, match="failed.ir"):
        PassManager([passes.cse, broken], hooks=Hooks(reproducer=path))(graph)
    assert [node.kind for node in fuseline.load(path).nodes] == ["aten::sin", "aten::mul"]
    assert '# pass: "two\\nlines"' in path.read_text()

    with pytest.raises(PassError, match="ValueError.*\n  no reproducer was written"):
        PassManager([broken], hooks=Hooks(reproducer=path / "x.ir"))(fuseline.parse(TEXT))


@pytest.mark.parametrize("index", [-1, 1])
def test_only_an_output_that_is_there_can_be_removed(graph, index):
    with pytest.raises(fuseline.InvalidProgram, match=f"cannot remove output {index}"):
        passes.remove_output(graph, index)


def test_lower_tuples_follows_a_long_chain():
    lines = [f"  %t{i + 1} = prim::TupleConstruct(%t{i})" for i in range(50_000)]
    graph = fuseline.parse("\n".join(["graph(%t0):", *lines, "  return (%t50000)"]))
    assert passes.lower_tuples(graph) and graph.outputs == graph.inputs and not graph.nodes
    assert not passes.lower_tuples(graph)
