"""The pass manager of `fuseline.fx`, against PyTorch's."""

import operator
import random
import subprocess
import sys

import pytest
import torch
from torch.fx.passes.infra import pass_base, pass_manager

from fuseline import fx

both = pytest.mark.parametrize("infra", [fx, pass_manager], ids=["ours", "pytorch"])


def retarget(module, old, new):
    hits = [node for node in module.graph.nodes if node.target is old]
    for node in hits:
        node.target = new
    return bool(hits)


class SubToMul(fx.PassBase):
    def call(self, module):
        return fx.PassResult(module, retarget(module, operator.sub, operator.mul))


def add_to_sub(module):
    return pass_base.PassResult(module, retarget(module, operator.add, operator.sub))


def adder():
    return torch.fx.symbolic_trace(lambda x: x + 3)


@both
@pytest.mark.parametrize("steps, expected", [(None, 2), (0, 2), (9, 15)])
def test_passes_repeat_and_the_module_is_recompiled(infra, steps, expected):
    module, modified = infra.PassManager([SubToMul(), add_to_sub], steps=steps)(adder())
    assert modified and module(5) == expected


def test_orders_and_cycles_are_those_of_pytorch():
    def outcome(infra, passes, pairs):
        constraints = [infra.this_before_that_pass_constraint(*pair) for pair in pairs]
        try:
            return infra._topological_sort_passes(passes, constraints)
        except RuntimeError as error:
            return error.args

    chance = random.Random(0)
    passes = [lambda module: module for _ in range(6)]
    for _ in range(300):
        pairs = [chance.choices(passes, k=2) for _ in range(chance.randrange(8))]
        assert outcome(fx, passes, pairs) == outcome(pass_manager, passes, pairs)


@both
def test_a_validated_order_is_kept(infra):
    a, b, c = (infra.pass_result_wrapper(lambda module: None) for _ in range(3))
    manager = infra.PassManager([a, b, c], [infra.this_before_that_pass_constraint(a, b)])
    manager.validate_constraints()
    assert manager(adder()).modified and manager.passes == [a, b, c]
    manager.add_constraint(infra.this_before_that_pass_constraint(c, a))
    with pytest.raises(RuntimeError, match="pass schedule constraint violated"):
        manager.validate_constraints()


@both
def test_the_last_check_counts_and_its_error_is_not_wrapped(infra):
    manager = infra.PassManager([add_to_sub])
    with pytest.raises(TypeError):
        manager.add_checks(lambda module, extra: None)
    manager.add_checks(lambda module: [][0])
    manager.add_checks(lambda module: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        manager(adder())


def test_a_failure_reads_as_in_pytorch():
    class Silent:
        def __call__(self, module):
            pass

    def failure(infra):
        passes = [add_to_sub, SubToMul(), infra.pass_result_wrapper(Silent()), Silent()]
        with pytest.raises(Exception, match="Silent") as caught:
            infra.PassManager(passes)(adder())
        return str(caught.value), type(caught.value.__cause__)

    assert failure(fx) == failure(pass_manager)


def test_a_pass_class_checks_before_and_after():
    calls = []

    class Careful(fx.PassBase):
        def requires(self, module):
            calls.append("requires")

        def call(self, module):
            calls.append("call")

        def ensures(self, module):
            calls.append("ensures")

    Careful()(adder())
    assert calls == ["requires", "call", "ensures"]


def test_fx_and_pytorch_are_imported_at_first_use():
    script = "import sys, fuseline; assert 'torch' not in sys.modules; fuseline.fx.PassManager()"
    assert subprocess.run([sys.executable, "-c", script], timeout=120).returncode == 0
