"""`torch.compile(model, backend="fuseline")`, which PyTorch finds through an entry point."""

import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from fuseline import _torch_private as private
from fuseline import passes
from fuseline._capture.numbers import round_int
from fuseline._core import InvalidProgram, Unsupported
from fuseline._dynamo.freezing import Frozen
from fuseline._dynamo.inference import compile_inference, is_plain_inference
from fuseline._dynamo.nearest import ORIGINALS, disguise_nearest
from fuseline._dynamo.overlaps import for_traced_overlaps
from fuseline._dynamo.partition import partition
from fuseline._dynamo.traced import Boxed, TracedGraph, all_nodes, report_refusal
from fuseline._program.options import Options
from fuseline.fx import FxGraph

_OPTIONS = ("exact", "freeze", "precision", "strict")
_MODES = ("reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")

_aten = torch.ops.aten

# In AOTAutograd's graphs, a saved tensor or a gradient may have other strides than it was traced
# with. Nothing is written through a view there, so a copy may stand in.
_STAND_INS: dict[Any, Any] = {
    _aten.view.default: _aten.reshape.default,
    private.unsafe_view: _aten.reshape.default,
    torch.ops.prims.convert_element_type.default: _aten.to.dtype,
    **ORIGINALS,
}

# Dynamo's wrappers of the backend, one for each `torch.compile`, that have met another device.
_warned: "weakref.WeakSet[Any]" = weakref.WeakSet()

# Dynamo drops `round(size, -1)` from its graph, and from its guards, before any backend is called.
torch.SymInt.__round__ = round_int  # type: ignore[method-assign]


def _checked(options: dict[str, Any], mode: str | None) -> tuple[Options, bool]:
    """The options of the programs, and whether weights are frozen."""
    if mode is not None and mode not in _MODES:
        raise InvalidProgram(f"torch.compile has no mode {mode!r}")
    for name, value in options.items():
        if name not in _OPTIONS:
            raise InvalidProgram(f"Fuseline has no option {name!r}; it has {', '.join(_OPTIONS)}")
        if name != "precision" and not isinstance(value, bool):
            raise InvalidProgram(f"the option {name!r} must be True or False, not {value!r}")
    settings = Options(**{name: value for name, value in options.items() if name != "freeze"})
    settings.check()
    # Only weights that are constants can be narrowed.
    freezes = options.get("freeze", settings.precision is not None)
    if settings.precision and not freezes:
        raise InvalidProgram("a precision needs frozen weights, so 'freeze' cannot be False")
    return settings, freezes


def _respell_data(module: fx.GraphModule) -> None:
    """A tracer takes a read of `x.data` for a constant, and loses x's gradient at an assignment."""
    named = [(getattr(node.target, "__name__", ""), node) for node in all_nodes(module)]
    if any(name in private.ASSIGNS_DATA for name, _ in named):
        raise Unsupported("it assigns the `.data` of a tensor")
    for name, node in named:
        if name == private.READS_DATA:
            node.target = torch.detach
            node.graph.owning_module.recompile()  # type: ignore[union-attr]


def _left_to_pytorch(module: fx.GraphModule, devices: set[str]) -> Callable[..., Any]:
    compiler = private.InstructionTranslator.current_tx().output.compiler_fn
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


def _for_autograd(compile: Callable[[fx.GraphModule], Boxed]) -> Callable[..., Boxed]:
    def compiler(module: fx.GraphModule, _: object) -> Boxed:
        for node in all_nodes(module):
            node.target = _STAND_INS.get(node.target, node.target)
        run = compile(module)

        def call(arguments: list[Any]) -> list[Any]:
            try:
                return run(arguments)
            finally:
                arguments.clear()  # This lets go of what autograd has saved.

        return private.takes_list(call)

    return compiler


def _with_own_results(run: Boxed) -> Boxed:
    """A result that shares memory with a saved tensor comes as a view, and autograd would refuse
    to let it be changed in place."""
    count = private.TracingContext.get().fw_metadata.num_forward_returns

    def forward(arguments: list[Any]) -> list[Any]:
        results = run(arguments)
        for place in range(count):
            if isinstance(results[place], torch.Tensor) and private.is_view(results[place]):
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
    settings, freezes = _checked(options or {}, mode)
    nodes = all_nodes(module)
    values = [*example_inputs, *(node.meta.get("example_value") for node in nodes)]
    if devices := {x.device.type for x in values if isinstance(x, torch.Tensor)} - {"cpu"}:
        return _left_to_pytorch(module, devices)

    def inference(graph: fx.GraphModule) -> Boxed:
        traced = TracedGraph(graph, settings)
        return Frozen(traced) if freezes else traced.compile()

    def backward(graph: fx.GraphModule) -> Boxed:
        return TracedGraph(graph, settings).compile()

    def forward(graph: fx.GraphModule) -> Boxed:
        if freezes:
            message = "Fuseline freezes no weights while autograd records; use torch.no_grad()"
            warnings.warn(message, stacklevel=1)
        # No kernel reuses a saved tensor's memory, so any backward pass may retain its graph.
        private.TracingContext.get().fw_metadata.bw_donated_idxs = []
        return _with_own_results(TracedGraph(graph, settings).compile())

    try:
        _respell_data(module)
        if is_plain_inference(nodes, example_inputs):
            return compile_inference(module, inference)
        disguise_nearest(nodes)
        compiled = private.aot_autograd(
            fw_compiler=_for_autograd(forward),
            bw_compiler=_for_autograd(backward),
            inference_compiler=_for_autograd(inference),
            partition_fn=partition,
            keep_inference_input_mutations=True,
        )(module, example_inputs)
        return for_traced_overlaps(compiled, module.forward, example_inputs, strict=settings.strict)
    except (private.dynamo_errors.RestartAnalysis, private.dynamo_errors.SkipFrame, Warning):
        raise
    except Exception as obstacle:
        report_refusal(obstacle, strict=settings.strict)
        return module.forward
