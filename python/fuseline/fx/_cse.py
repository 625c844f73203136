"""Common subexpression elimination on FX graphs, by the core's `cse`."""

from collections.abc import Collection
from typing import Any

import torch
from torch import fx

from fuseline import passes
from fuseline._pass_manager import PassBase
from fuseline.fx._convert import FxGraph
from fuseline.fx._manager import PassResult

__all__ = ["CSEPass", "get_CSE_banned_ops"]

_DRAWS = """
    rand rand_like randint randn randperm bernoulli binomial multinomial normal poisson
    _standard_gamma dropout native_dropout _fused_dropout rrelu
"""
_WRITES = "add_ sub_ mul_ div_ pow_ lerp_ relu_ sigmoid_ tanh_"


def get_CSE_banned_ops() -> set[Any]:
    """The operators that callers of PyTorch's pass ban. Ours keeps them apart unasked."""
    return {getattr(torch.ops.aten, name) for name in f"{_DRAWS} {_WRITES}".split()}


class CSEPass(PassBase):
    """Merges equal calls wherever no write, random draw or returned tensor could show it.

    Calls of `banned_ops`, which are targets or packets of overloads, are never merged.
    """

    def __init__(self, banned_ops: Collection[Any] | None = None) -> None:
        super().__init__()
        self.banned_ops = set() if banned_ops is None else banned_ops

    def call(self, graph_module: fx.GraphModule) -> PassResult:
        """Returns a new module, or the same one if there is nothing to merge."""
        converted = FxGraph(graph_module, keep_apart=self._is_banned)
        # Merged lists and constants are no nodes in FX, so only the count shows a change.
        if passes.cse(converted.graph):
            merged = converted.export()
            if len(merged.graph.nodes) < len(graph_module.graph.nodes):
                return PassResult(merged, True)
        return PassResult(graph_module, False)

    def _is_banned(self, node: fx.Node) -> bool:
        packet = getattr(node.target, "overloadpacket", node.target)
        return packet in self.banned_ops or node.target in self.banned_ops
