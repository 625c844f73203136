"""Passes and a minifier for `torch.fx`, on Fuseline's core. This module imports PyTorch."""

from fuseline._pass_manager import PassBase, this_before_that_pass_constraint
from fuseline._pass_manager import sort_passes as _topological_sort_passes
from fuseline.fx._backend import minifying_backend
from fuseline.fx._convert import FxGraph
from fuseline.fx._cse import CSEPass, get_CSE_banned_ops
from fuseline.fx._failures import differs_from_eager
from fuseline.fx._manager import PassManager, PassResult, pass_result_wrapper
from fuseline.fx._minifier import get_outputs, get_placeholders, minifier

__all__ = [
    "CSEPass",
    "FxGraph",
    "PassBase",
    "PassManager",
    "PassResult",
    "_topological_sort_passes",
    "differs_from_eager",
    "get_CSE_banned_ops",
    "get_outputs",
    "get_placeholders",
    "minifier",
    "minifying_backend",
    "pass_result_wrapper",
    "this_before_that_pass_constraint",
]
