"""Compares a `torch.compile` backend with eager PyTorch.

A `repro.py` gets a copy of all below the imports, so that may use nothing but PyTorch.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from fuseline import _torch_private as private


def copied(values: Sequence[Any]) -> list[Any]:
    """Copies with the same strides, which share memory as the originals do."""
    storages: dict[object, torch.UntypedStorage] = {}

    def copy_tensor(tensor: torch.Tensor) -> torch.Tensor:
        is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_conj()
        is_plain &= not (tensor.is_quantized or tensor.is_nested or tensor.is_neg())
        if is_plain and tensor.layout == torch.strided:
            storage = tensor.untyped_storage()
            if storage not in storages:
                storages[storage] = storage.clone()
            window = tensor.storage_offset(), tensor.size(), tensor.stride()
            made = tensor.new_empty(0).set_(storages[storage], *window)
        else:
            made = tensor.detach().clone()
        made.requires_grad_(tensor.requires_grad)
        return made if tensor.is_leaf else made.clone()

    return list(private.pytree.tree_map_only(torch.Tensor, copy_tensor, list(values)))


def traced(function: Callable[..., Any], inputs: Sequence[Any]) -> torch.fx.GraphModule:
    """The function as a graph of ATen operators."""
    return make_fx(function)(*copied(inputs))


def observe(function: Callable[..., Any], inputs: Sequence[Any], seed: int = 0) -> list[Any]:
    """The results of a call on copies, those copies afterwards, and any gradients."""
    inputs = copied(inputs)
    with torch.random.fork_rng(range(torch.cuda.device_count() * torch.cuda.is_initialized())):
        torch.manual_seed(seed)
        results = private.pytree.tree_leaves(function(*inputs))
    arguments = private.pytree.tree_leaves(inputs)
    ends, sources = (
        [x for x in values if isinstance(x, torch.Tensor) and x.requires_grad]
        for values in (results, arguments)
    )
    gradients: Sequence[Any] = []
    if ends and sources and torch.is_grad_enabled():
        # Equal weights would give a softmax or a norm no gradient at all.
        weights = [torch.linspace(1, 2, x.numel()).view(x.shape).to(x) for x in ends]
        gradients = torch.autograd.grad(ends, sources, weights, materialize_grads=True)
    return [*results, *arguments, *gradients]


def observe_wide(module: torch.fx.GraphModule, inputs: Sequence[Any], shake: int) -> list[Any]:
    """Observes a run in float64. Unless the seed `shake` is 0, inputs move by a few roundings."""
    generator = torch.Generator().manual_seed(shake)

    def widen(value: Any) -> Any:
        if isinstance(value, torch.dtype) and value.is_floating_point:
            return torch.float64
        if not isinstance(value, torch.Tensor) or not value.is_floating_point():
            return value
        signs = torch.randint(2, value.shape, generator=generator) * 2 - 1
        step = torch.finfo(value.dtype).eps ** 0.85 if shake else 0
        error = signs.to(value.device, torch.float64) * step
        return (value.detach().double() * (1 + error)).requires_grad_(value.requires_grad)

    wide = copy.deepcopy(module).double()
    for node in wide.graph.nodes:
        node.args, node.kwargs = torch.fx.node.map_aggregate((node.args, node.kwargs), widen)
        if node.op == "call_method" and node.target in ("float", "half", "bfloat16"):
            node.target = "double"
    wide.recompile()
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        return observe(wide, private.pytree.tree_map(widen, list(inputs)))
    finally:
        torch.set_default_dtype(default)


def is_same(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return (a == b) | ((a != a) & (b != b))


def exceeds_rounding(actual: Any, eager: Any, exact: Any, shaken: Any) -> Any:
    """Where `actual` is further from `exact` than eager's error or the `shaken` runs explain."""
    is_float = eager.is_floating_point() or eager.is_complex()
    floor = torch.finfo(eager.dtype).eps ** 0.7 if is_float else 0
    if is_float:
        wide = torch.complex128 if eager.is_complex() else torch.float64
        actual, eager, exact, shaken = (x.to(wide) for x in (actual, eager, exact, shaken))
    suspect = ~is_same(actual, eager) & ~is_same(actual, exact)
    if not is_float:
        return suspect & (eager == exact) & (shaken == exact).all(0)

    def largest(values: torch.Tensor) -> float:
        return float(values.abs().nan_to_num(0, 0, 0).max())

    noise = max(largest(eager - exact), largest(shaken - exact))
    bound = 4 * noise + floor * largest(exact)
    is_near = ((actual - exact).abs() <= bound) | ((actual - eager).abs() <= bound)
    return suspect & ~is_near


def difference(
    module: torch.fx.GraphModule, inputs: Sequence[Any], compiled: Callable[..., Any]
) -> str | None:
    """How `compiled` differs from the module by more than rounding, if it does."""
    try:
        eager = observe(copy.deepcopy(module), inputs)
    except Exception:
        return None  # There is nothing to compare with.
    actual = observe(compiled, inputs)

    def forms(values: list[Any]) -> list[Any]:
        return [(x.dtype, *x.shape) if isinstance(x, torch.Tensor) else "number" for x in values]

    if forms(actual) != forms(eager):
        return f"the dtypes or sizes differ from eager's\n  {forms(actual)}, not {forms(eager)}"

    def plain(values: list[Any]) -> list[torch.Tensor]:
        kept = [x if isinstance(x, torch.Tensor | int | float) else 0 for x in values]
        return [torch.as_tensor(x).detach().to_dense().cpu() for x in kept]

    actual, eager = plain(actual), plain(eager)
    unequal = [index for index, x in enumerate(actual) if not is_same(x, eager[index]).all()]
    if not unequal:
        return None
    redrawn = plain(observe(copy.deepcopy(module), inputs, seed=1))
    try:
        runs = [plain(observe_wide(module, inputs, shake)) for shake in range(4)]
    except Exception:
        runs = [eager, eager]  # An operator has no kernel for float64.
    for index in unequal:
        want = eager[index]
        exact, *shaken = [run[index] if run[index].shape == want.shape else want for run in runs]
        wrong = exceeds_rounding(actual[index], want, exact, torch.stack(shaken))
        if wrong.any() and is_same(want, redrawn[index]).all():
            first = f"{actual[index][wrong][0].item()}, not {want[wrong][0].item()}"
            return f"the values differ from eager's\n  in {int(wrong.sum())} places, first {first}"
    return None


def backend_difference(
    module: torch.fx.GraphModule, inputs: Sequence[Any], backend: Any, dynamic: bool = False
) -> str | None:
    """Observes what `backend` makes of the module. It raises what the backend raises."""

    def compiled(*arguments: Any) -> Any:
        own = copy.deepcopy(module)
        # Backends expect a flat tuple of results.
        output = own.graph.output_node()
        output.args = (tuple(private.pytree.tree_leaves(output.args[0])),)
        own.graph.set_codegen(torch.fx.graph.CodeGen())
        own.recompile()
        if dynamic:
            return torch.compile(own, backend=backend, dynamic=True)(*arguments)
        return private.lookup_backend(backend)(own, copied(arguments))(*arguments)

    return difference(module, inputs, compiled)
