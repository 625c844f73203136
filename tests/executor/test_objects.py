"""What PyTorch knows of a tensor besides its elements: its identity, storage and gradient."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

import fuseline
from support import assert_same, assert_same_values, cases, function_of, sample


def script_of(body, parameters="a, b"):
    return torch.jit.CompilationUnit(f"def f({parameters}):\n  {body}\n").f


def runners(script):
    graph = fuseline.capture(script)
    return fuseline.compile(script), lambda *args: fuseline.interpret(graph, *args)


@cases("""
    a
    b
    a.view(a.size())
    a.reshape(a.size())
    a.expand_as(a)
    a.t().t()
    a[:]
    a.detach()
    a.contiguous()
    a.t().contiguous().t()
    a.to(torch.float32)
    a.float()
    a.type_as(b)
    a.cpu()
    a.flatten(1)
    a.squeeze()
    a.conj()
    a.sum_to_size(a.size())
    torch.atleast_2d(a)
    torch.dropout(a, 0.5, False)
    torch.feature_dropout(a, 0.5, False)
    torch.alpha_dropout(a, 0.5, False)
    torch.broadcast_tensors([a, b])[0]
    a.chunk(1)[0]
    [a, b][0]
    a.add_(0)
    a.copy_(b)
    a.zero_()
    a + 0
""")
def test_identity_in_a_script(line):
    script, x = script_of(f"return ({line}) is a"), sample(2, 3)
    for run in runners(script):
        for other in x, x.view(2, 3), x.clone():
            with torch.jit.optimized_execution(False):  # Its own passes change identities.
                assert run(x, other) == script(x, other)


@cases("""
    a if c else a.view(a.size())
    a.view(a.size()) if c else b
    a + 1 if c else a.contiguous()
""")
def test_identity_after_a_branch_on_data(line):
    script = script_of(f"c = bool(a.sum() > 0)\n  y = {line}\n  return y is a, y is y")
    for run in runners(script):
        for x in torch.ones(3), -torch.ones(3):
            assert run(x, x) == script(x, x)


def test_equal_results_are_not_merged_into_one_object():
    graph = fuseline.parse("""graph(%x : Tensor):
      %a : Tensor = aten::neg(%x)
      %b : Tensor = aten::neg(%x)
      %same : bool = aten::__is__(%a, %b)
      return (%same)""")
    fuseline.passes.optimize(graph)
    assert fuseline.interpret(graph, torch.ones(2)) is False


@pytest.mark.parametrize("body", ["a.t_()", "a.add_(1).unsqueeze_(0)"])
def test_reshaping_an_object_that_is_passed_twice(body):
    script = script_of(f"{body}\n  return b + 0")
    for run in runners(script):
        for second in (lambda x: x), (lambda x: x.view(2, 3)):
            x, y = torch.ones(2, 3), torch.ones(2, 3)
            assert_same_values(run(x, second(x)), script(y, second(y)))


def test_a_view_of_a_whole_input_is_returned_as_another_object():
    x = sample(2, 3)
    view, same = fuseline.compile(lambda x: (x.view(2, 3), x.contiguous()))(x)
    assert same is x and view is not x and view.data_ptr() == x.data_ptr()


def test_an_open_size_of_one_gives_eagers_view():
    program = fuseline.compile(script_of("return a.t().contiguous()", "a"))
    for rows in 3, 4, 1:
        x = sample(rows, 5)
        assert_same(program(x), x.t().contiguous(), (x,))


@pytest.mark.parametrize("way", ["function", "script", "interpreter"])
@cases("""
    x.as_strided((3,), (1,), 5) + 0
    x.as_strided((2, 2), (9, 1), 13) + 0
    x[2:].as_strided((3,), (2,)) + 0
    x.as_strided((3,), (1,), 1).add_(1) + x[:3]
    (x + 1)[4:].as_strided((3,), (1,), 2) + 0
    x[1:].as_strided((3,), (1,), x.storage_offset() + 1) + 0
    x + x[2:].storage_offset()
    torch.as_strided_scatter(x, x[:2] * 0, (2,), (1,), 6)
""")
def test_offsets_count_from_the_start_of_the_storage(line, way):
    function = function_of(line, "x")
    if way == "function":
        run = fuseline.compile(function)
    else:
        run = runners(script_of(f"return {line}", "x"))[way == "interpreter"]
    for part in slice(20), slice(4, None), slice(2, 22), slice(None):
        ours, theirs = torch.arange(24.0), torch.arange(24.0)
        assert_same_values((run(ours[part]), ours), (function(theirs[part]), theirs))


def test_a_result_keeps_its_place_in_its_storage():
    result = fuseline.compile(lambda x: (x + 1)[4:])(torch.arange(9.0))
    assert result.storage_offset() == 4
    assert result.as_strided((2,), (1,), 0).tolist() == [1, 2]


def test_an_offset_into_the_storage_of_a_sliced_tensor():
    weight = torch.arange(40.0)[20:]
    program = fuseline.compile(lambda x: x + weight.as_strided((3,), (1,), 1))
    assert program(torch.ones(3)).tolist() == program(torch.ones(3)).tolist() == [2, 3, 4]

    class Window(torch.nn.Module):
        def forward(self, x):
            return x + self.weight.as_strided((3,), (1,), 1)

    module = Window()
    module.weight = weight
    with pytest.raises(fuseline.Unsupported, match="only a part of this weight's storage"):
        fuseline.compile(module)(torch.ones(3))


@pytest.mark.parametrize("rows", [3, 1])
def test_a_field_of_packed_records(rows):
    column = np.ones(3, [("a", "f4"), ("b", "u1")])["a"][:rows]
    assert fuseline.compile(lambda x: -x)(column).tolist() == [-1] * rows


@pytest.mark.filterwarnings("ignore:Fuseline runs")
@pytest.mark.parametrize("way", ["module", "fallback", "interpreter", "written"])
def test_a_gradient_is_never_dropped(way):
    layer, x = nn.Linear(4, 4), sample(2, 4).requires_grad_()
    if way == "written":
        y = torch.zeros(2, 4)
        fuseline.compile(lambda x, y: y.copy_(x).sum())(x, y)
    elif way == "interpreter":
        y = fuseline.interpret(fuseline.capture(layer, (x,)), x)
    else:
        source = layer if way == "module" else lambda x: torch.fft.fft(x).abs()
        y = fuseline.compile(source)(x)
    with pytest.raises(fuseline.Unsupported, match="torch.compile"):
        (x + y).sum().backward()


def test_results_need_no_gradient_if_no_input_does():
    program, x = fuseline.compile(nn.Linear(4, 4)), sample(2, 4)
    assert not program(x).requires_grad
    with torch.no_grad():
        assert not program(x.requires_grad_()).requires_grad


def test_a_tangent_is_refused():
    program, x = fuseline.compile(lambda x: x * 2), torch.ones(2)
    with forward_ad.dual_level():
        assert_same_values(program(x), x * 2)
        with pytest.raises(fuseline.Unsupported, match="forward-mode"):
            program(forward_ad.make_dual(x, x))
    for transform in torch.func.jacfwd, torch.func.jacrev:
        with pytest.raises(fuseline.Unsupported):
            transform(program)(x)


def test_a_graph_reads_the_offset_of_each_input():
    whole = torch.arange(9.0)
    program = fuseline.compile(fuseline.capture(lambda x: x + x.storage_offset(), whole[2:5]))
    assert program(whole[2:5]).tolist() == [4, 5, 6]
    assert program(whole[3:6]).tolist() == [6, 7, 8]


def test_a_class_that_changes_operators_is_refused():
    class Plain(torch.Tensor):
        pass

    class Doubling(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            result = super().__torch_function__(function, types, args, kwargs)
            return result * 2 if function is torch.sin else result

    program, x = fuseline.compile(torch.sin), sample(3)
    for plain in x, x.as_subclass(Plain), torch.nn.Parameter(x, False):
        assert_same(program(plain), x.sin())
    with pytest.raises(fuseline.Unsupported, match="Doubling has a __torch_function__"):
        program(x.as_subclass(Doubling))
