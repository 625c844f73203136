"""`torch.compile(model, backend="fuseline")`, which PyTorch finds through an entry point."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fuseline._program import compile


def backend(module: torch.fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    """Dynamo passes weights and symbolic sizes as arguments. One plan serves all those sizes."""
    tensors = [value for value in example_inputs if isinstance(value, torch.Tensor)]
    obstacles = {
        "needs gradients (use torch.no_grad() for inference)": torch.is_grad_enabled()
        and any(tensor.requires_grad for tensor in tensors),
        "has tensors that are not on the CPU": not all(tensor.is_cpu for tensor in tensors),
        "runs under autocast": torch.is_autocast_enabled("cpu"),
    }
    for reason, applies in obstacles.items():
        if applies:
            warnings.warn(f"Fuseline leaves a graph to PyTorch, because it {reason}", stacklevel=1)
            return module.forward
    return compile(module, threads=torch.get_num_threads())
