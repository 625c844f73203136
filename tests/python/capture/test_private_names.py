"""Each private name of PyTorch's that Fuseline relies on is there, and does what is expected."""

import os
import re
import sys
import warnings

import pytest
import torch
from torch import fx, nn
from torch.autograd import forward_ad
from torch.nn.utils import prune

from fuseline import _torch_private as private
from fuseline._aten import TORCH_FOLDER
from support import ROOT, needs_torchscript

aten = torch.ops.aten


class Listing(private.DispatchMode):
    def __init__(self):
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen.append(op.name())
        return op(*args, **(kwargs or {}))


def functions_run_by(call):
    names = set()
    sys.setprofile(lambda frame, *_: names.add(frame.f_code.co_name))
    try:
        call()
    finally:
        sys.setprofile(None)
    return names


def test_no_other_file_names_one():
    use = re.compile(r"\b(torch|aten)(\.\w+)*\._[a-zA-Z]")
    for path in (ROOT / "python/fuseline").rglob("*.py"):
        code = re.sub(r'(?s)""".*?"""|"[^"\n]*"', "", path.read_text())
        assert path.name == "_torch_private.py" or not use.search(code), path


def test_each_function_is_tried_here():
    here = (ROOT / "tests/python/capture/test_private_names.py").read_text()
    source = (ROOT / "python/fuseline/_torch_private.py").read_text()
    for name in re.findall(r"(?m)^(?:def |class )?([a-zA-Z]\w+)(?:\(| = )", source):
        assert f"private.{name}" in here


@pytest.mark.parametrize("name", private.PATHS)
def test_a_name_is_there(name):
    assert getattr(private, name) is not None


@needs_torchscript
@pytest.mark.parametrize("name", private.SCRIPT_PATHS)
def test_a_name_of_torchscript_is_there(name):
    assert getattr(private, name) is not None


def test_files_and_functions_that_are_known_by_name():
    assert all(os.path.exists(TORCH_FOLDER + name) for name in private.MACHINERY_FILES)
    assert all(hasattr(torch._C, name) for name in private.MEMORY_FUNCTIONS + private.SETTINGS)
    assert private.MODULE_CALL.co_name in functions_run_by(lambda: nn.Identity()(0))


@pytest.mark.parametrize(
    "differentiate",
    [
        lambda x: torch.func.grad(torch.sin)(x),
        lambda x: torch.func.jvp(torch.sin, (x,), (x,)),
    ],
)
def test_each_transform_passes_through_a_known_function(differentiate):
    assert functions_run_by(lambda: differentiate(torch.ones(()))) & set(private.DIFFERENTIATING)


def test_a_mode_gets_whole_operators():
    x, mode = torch.ones(2, 2), Listing()
    with private.without_autograd(), private.WithMode(mode):
        nn.functional.linear(x, x)
        with private.WithoutMode(mode):
            x.sin()
        assert mode.seen == ["aten::linear"]
        private.run_composite(aten.square.default, x)
    assert not private.drop_mode(mode)
    assert mode.seen[1:] == ["aten::pow.Tensor_Scalar"]
    assert private.schema_of(aten.square.default).name == "aten::square"


def test_transforms_can_be_set_aside():
    def noisy(x):
        with private.without_transforms():
            noise = torch.rand(())  # Otherwise vmap refuses to draw.
        return x + noise

    assert len(torch.vmap(noisy)(torch.zeros(3)).unique()) == 1


def test_a_write_moves_a_tensor_away_from_its_lazy_clone():
    x = torch.ones(4)
    address, clone = x.data_ptr(), private.lazy_clone(x)
    x.data.add_(1)
    assert x.data_ptr() != address == clone.data_ptr() and clone.sum() == 4


def test_what_intercepts_operators():
    seen = []

    def note(x):
        seen.append(private.is_intercepted())
        return x + 1

    note(torch.ones(1))
    torch.vmap(note)(torch.ones(1))
    fx.symbolic_trace(note)
    for context in private.WithMode(Listing()), torch.device("cpu"), forward_ad.dual_level():
        with context:
            note(torch.ones(1))
    assert seen == [False, *[True] * 5]


def test_the_hooks_of_a_module():
    layer = nn.Identity()
    assert set(private.IDLE_IN_INFERENCE) <= set(vars(layer))
    layer.register_forward_hook(print)
    with nn.modules.module.register_module_forward_pre_hook(repr):
        assert private.forward_hooks(layer) == [repr, print]


def test_what_tensors_say_of_themselves():
    x = torch.ones(4)
    x[1:].add_(1)
    assert private.base_of(x[1:]) is private.base_of(x) is x and private.version_of(x) == 1


def test_a_subclass_has_no_attributes_but_cached_sizes():
    class Sized(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, op, *_, **__):
            return (3,) if op in (aten.sym_size.default, aten.size.default) else 1

    x = private.make_wrapper(Sized, (0,), dispatch_sizes_strides_policy="sizes")
    assert x.shape == (3,) and vars(x) and all(map(private.is_cache_of_sizes, vars(x)))
    private.forbid_storage(x, "it has none")
    with pytest.raises(RuntimeError, match="it has none"):
        x.data_ptr()


def test_modes_of_the_thread():
    assert not private.autocast_dtype() and not private.is_differentiating_forward()
    with torch.autocast("cpu"), forward_ad.dual_level():
        assert private.autocast_dtype() == torch.bfloat16 and private.is_differentiating_forward()


def test_what_dynamo_sees():
    graphs, x = [], torch.ones(1)

    def backend(module, _):
        graphs.append([private.changes_mode(node.target) for node in module.graph.nodes])
        return module.forward

    def cast(x):
        with torch.autocast("cpu"):
            return x.sin()

    torch.compile(private.hidden_from_dynamo(lambda x: x + 1), backend=backend)(x)
    assert not graphs
    torch.compile(lambda x: x + 2, backend=backend)(x)
    torch.compile(cast, backend=backend)(x)
    assert [any(graph) for graph in graphs] == [False, True]


def test_how_dynamo_spells_data():
    names = []

    def backend(module, _):
        names.extend(getattr(node.target, "__name__", "") for node in module.graph.nodes)
        return module.forward

    def assign(x):
        x.data = x.data * 2

    torch.compile(assign, backend=backend)(torch.ones(1))
    assert private.READS_DATA in names and set(private.ASSIGNS_DATA) & set(names)


def test_aot_autograd_can_pass_a_list():
    backend = private.aot_autograd(
        fw_compiler=lambda *_: private.takes_list(lambda given: given[:])
    )
    assert torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1)).item() == 1


def test_generated_code_knows_its_nodes():
    graph, found = fx.Graph(), []

    def note(x):
        found.append(private.node_of_frame(sys._getframe(1)))

    first = graph.call_function(note, (graph.placeholder("x"),))
    second = graph.call_function(note, (first,))
    graph.output(second)
    fx.GraphModule({}, graph)(0)
    assert found == [first, second]
    private.set_arguments(second, (1,), {})
    assert not first.users and isinstance(private.code_generator(graph), fx.graph.CodeGen)


@pytest.mark.parametrize(
    "wrap", [nn.utils.weight_norm, nn.utils.spectral_norm, lambda x: prune.identity(x, "weight")]
)
def test_hooks_that_recompute_a_weight(wrap):
    layer = nn.Linear(2, 2)
    assert not private.has_hooks(layer)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        wrap(layer)
    assert private.has_hooks(layer) and private.recomputed_attributes(layer) == {"weight"}


class Point:
    def __init__(self, x: int):
        self.x = x


@needs_torchscript
def test_what_torchscript_has_compiled():
    scripted = torch.jit.script(nn.ReLU())
    assert private.script_method(scripted, "forward").name == "forward"
    assert private.script_method(scripted, "absent") is None
    torch.jit.script(Point)
    assert private.is_scripted_class(Point) and not private.is_scripted_class(Listing)
    assert private.scripted_class_named(f"__torch__.{__name__}.Point") is Point
