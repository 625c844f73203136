"""Stand-ins for `torch.fx.passes` that run on Fuseline's core. This module imports PyTorch."""

from fuseline._manager import PassBase, this_before_that_pass_constraint
from fuseline._manager import sort_passes as _topological_sort_passes
from fuseline.fx._manager import PassManager, PassResult, pass_result_wrapper

__all__ = [
    "PassBase",
    "PassManager",
    "PassResult",
    "_topological_sort_passes",
    "pass_result_wrapper",
    "this_before_that_pass_constraint",
]
