"""`torch.compile(model, backend="fuseline")`, which PyTorch finds through an entry point."""

import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import TracingContext, detect_fake_mode
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from fuseline import passes
from fuseline._collector import without_collection
from fuseline._core import InvalidProgram
from fuseline._freezing import Frozen
from fuseline._traced import Boxed, Traced
from fuseline.fx import FxGraph

_OPTIONS = ("exact", "freeze", "strict")
_MODES = ("reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")

_aten, _higher = torch.ops.aten, torch.ops.higher_order

# In AOTAutograd's graphs, a saved tensor or a gradient may have other strides than it was traced
# with. Nothing is written through a view there, so a copy may stand in.
_STAND_INS: dict[Any, Any] = {
    _aten.view.default: _aten.reshape.default,
    _aten._unsafe_view.default: _aten.reshape.default,
    torch.ops.prims.convert_element_type.default: _aten.to.dtype,
}

# Dynamo's wrappers of the backend, one for each `torch.compile`, that have met another device.
_warned: "weakref.WeakSet[Any]" = weakref.WeakSet()


def _checked(options: dict[str, Any], mode: str | None) -> dict[str, bool]:
    if mode is not None and mode not in _MODES:
        raise InvalidProgram(f"torch.compile has no mode {mode!r}")
    for name, value in options.items():
        if name not in _OPTIONS:
            raise InvalidProgram(f"Fuseline has no option {name!r}; it has {', '.join(_OPTIONS)}")
        if not isinstance(value, bool):
            raise InvalidProgram(f"the option {name!r} must be True or False, not {value!r}")
    return {name: options.get(name, False) for name in _OPTIONS}


def _all_nodes(module: fx.GraphModule) -> list[fx.Node]:
    graphs = (each.graph for each in module.modules() if isinstance(each, fx.GraphModule))
    return [node for graph in graphs for node in graph.nodes]


def _left_to_pytorch(module: fx.GraphModule, devices: set[str]) -> Callable[..., Any]:
    compiler = InstructionTranslator.current_tx().output.compiler_fn
    if compiler not in _warned:
        _warned.add(compiler)
        warnings.warn(
            f"Fuseline generates no code for the device {', '.join(sorted(devices))}; graphs there "
            "get its graph passes, and then run in PyTorch",
            stacklevel=1,
        )
    converted = FxGraph(module)
    for run in passes.cse, passes.move_across_cat, passes.dce:
        run(converted.graph)
    return converted.export().forward


def _is_plain_inference(nodes: list[fx.Node], tensors: list[torch.Tensor]) -> bool:
    """Whether the operators alone say what the graph does, with no part for autograd or a mode."""

    def is_plain(node: fx.Node) -> bool:
        if isinstance(node.target, torch._ops.HigherOrderOperator):
            return node.target in (_higher.cond, _higher.while_loop)
        # Dynamo leaves a change of mode in the graph, as a call that is private to PyTorch.
        home = getattr(node.target, "__module__", None) or ""
        return node.op != "call_function" or not (
            home in ("torch._C", "torch.amp.autocast_mode")
            or home.startswith(("torch.autograd", "torch._functorch", "torch._C._functorch"))
        )

    return (
        not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors))
        and not torch.is_autocast_enabled("cpu")
        and not any(map(is_traceable_wrapper_subclass, tensors))
        and all(map(is_plain, nodes))
    )


def _trace(module: fx.GraphModule, inputs: Sequence[Any]) -> fx.GraphModule:
    """The ATen calls as they are. AOTAutograd would remove writes as if no inputs overlapped."""
    mode = detect_fake_mode(inputs) or FakeTensorMode()
    examples = [mode.from_tensor(x) if isinstance(x, torch.Tensor) else x for x in inputs]
    with mode, enable_python_dispatcher(), fx.traceback.preserve_node_meta(), torch.no_grad():
        run = fx.Interpreter(module).run
        return make_fx(lambda *args: run(*args), pre_dispatch=True)(*examples)


def _for_autograd(compile: Callable[[fx.GraphModule], Boxed]) -> Callable[..., Boxed]:
    def compiler(module: fx.GraphModule, _: object) -> Boxed:
        for node in _all_nodes(module):
            node.target = _STAND_INS.get(node.target, node.target)
        run = compile(module)

        def call(arguments: list[Any]) -> list[Any]:
            try:
                return run(arguments)
            finally:
                arguments.clear()  # This lets go of what autograd has saved.

        call._boxed_call = True  # type: ignore[attr-defined]
        return call

    return compiler


def _with_own_results(run: Boxed) -> Boxed:
    """A result that shares memory with a saved tensor comes as a view, and autograd would refuse
    to let it be changed in place."""
    count = TracingContext.get().fw_metadata.num_forward_returns  # type: ignore[union-attr]

    def forward(arguments: list[Any]) -> list[Any]:
        results = run(arguments)
        for place in range(count):
            if isinstance(results[place], torch.Tensor) and results[place]._is_view():
                results[place] = results[place].detach()
        return results

    return forward


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: dict[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Dynamo passes weights and symbolic sizes as arguments. One plan serves all those sizes."""
    settings = _checked(options or {}, mode)
    freezes = settings.pop("freeze")
    nodes = _all_nodes(module)
    tensors = [value for value in example_inputs if isinstance(value, torch.Tensor)]
    values = [*tensors, *(node.meta.get("example_value") for node in nodes)]
    if devices := {x.device.type for x in values if isinstance(x, torch.Tensor)} - {"cpu"}:
        return _left_to_pytorch(module, devices)

    def inference(graph: fx.GraphModule) -> Boxed:
        traced = Traced(graph, **settings)
        return Frozen(traced) if freezes else traced.compile()

    def backward(graph: fx.GraphModule) -> Boxed:
        return Traced(graph, **settings).compile()

    def forward(graph: fx.GraphModule) -> Boxed:
        if freezes:
            message = "Fuseline freezes no weights while autograd records; use torch.no_grad()"
            warnings.warn(message, stacklevel=1)
        return _with_own_results(Traced(graph, **settings).compile())

    with without_collection():
        if _is_plain_inference(nodes, tensors):
            run = inference(_trace(module, example_inputs))
            return lambda *args: run(list(args))
        return aot_autograd(
            fw_compiler=_for_autograd(forward),
            bw_compiler=_for_autograd(backward),
            inference_compiler=_for_autograd(inference),
            partition_fn=min_cut_rematerialization_partition,
            keep_inference_input_mutations=True,
        )(module, example_inputs)
