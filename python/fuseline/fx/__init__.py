"""Stand-ins for `torch.fx.passes` that run on Fuseline's core. This module imports PyTorch."""

from fuseline._manager import PassBase, this_before_that_pass_constraint
from fuseline._manager import sort_passes as _topological_sort_passes
from fuseline.fx._convert import FxGraph
from fuseline.fx._cse import CSEPass, get_CSE_banned_ops
from fuseline.fx._manager import PassManager, PassResult, pass_result_wrapper

__all__ = [
    "CSEPass",
    "FxGraph",
    "PassBase",
    "PassManager",
    "PassResult",
    "_topological_sort_passes",
    "get_CSE_banned_ops",
    "pass_result_wrapper",
    "this_before_that_pass_constraint",
]
