"""All that Fuseline takes from PyTorch under names that are not public.

Each name of `PATHS` becomes an attribute of this module at its first use, since some are slow to
import. The functions below stand for private attributes of PyTorch's objects.
"""

import contextlib
import pkgutil
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_Function = TypeVar("_Function", bound=Callable[..., Any])

PATHS = {
    # Operators.
    "OpOverload": "torch._ops:OpOverload",
    "OpOverloadPacket": "torch._ops:OpOverloadPacket",
    "HigherOrderOperator": "torch._ops:HigherOrderOperator",
    "SchemaInfo": "torch._C:_SchemaInfo",
    "has_kernel": "torch._C:_dispatch_has_kernel",
    "has_kernel_for_key": "torch._C:_dispatch_has_kernel_for_dispatch_key",
    "decomposition_table": "torch._decomp:decomposition_table",
    "torch_functions": "torch._C:_VariableFunctions",
    "nn_functions": "torch._C:_nn",
    "assert_metadata": "torch:ops.aten._assert_tensor_metadata.default",
    "has_same_storage_size": "torch:ops.aten._has_same_storage_numel.default",
    "zero_tensor": "torch:ops.aten._efficientzerotensor.default",
    "may_assign_data": "torch:ops.aten._has_compatible_shallow_copy_type.default",
    "nested_from_mask": "torch:ops.aten._nested_tensor_from_mask.default",
    "is_mask_left_aligned": "torch:ops.aten._nested_tensor_from_mask_left_aligned.default",
    "encoder_layer": "torch:ops.aten._transformer_encoder_layer_fwd.default",
    "enter_profiled_range": "torch:ops.profiler._record_function_enter_new.default",
    "exit_profiled_range": "torch:ops.profiler._record_function_exit._RecordFunction",
    "unsafe_view": "torch:ops.aten._unsafe_view.default",
    # Modes.
    "get_default_dtype": "torch._C:get_default_dtype",
    "is_any_autocast_enabled": "torch._C:_is_any_autocast_enabled",
    "RestoredModes": "torch._C:_RestorePythonTLSSnapshot",
    "are_transforms_active": "torch._C:_are_functorch_transforms_active",
    # Tensors.
    "FakeTensor": "torch._subclasses.fake_tensor:FakeTensor",
    "no_torch_function": "torch._C:_disabled_torch_function_impl",
    "make_wrapper": "torch:Tensor._make_wrapper_subclass",
    "forbid_storage": "torch._C:_set_storage_access_error_msg",
    "swap_contents": "torch._C:_swap_tensor_impl",
    "increment_version": "torch._C:_increment_version",
    "lazy_clone": "torch:_lazy_clone",
    "implementation_address": "torch:Tensor._cdata",
    "is_wrapper_subclass": "torch.utils._python_dispatch:is_traceable_wrapper_subclass",
    "is_view": "torch:Tensor._is_view",
    "pytree": "torch.utils._pytree",
    # Dynamo, AOTAutograd and FX.
    "lookup_backend": "torch._dynamo:lookup_backend",
    "patch_dynamo_config": "torch._dynamo:patch_dynamo_config",
    "dynamo_errors": "torch._dynamo.exc",
    "InstructionTranslator": "torch._dynamo.symbolic_convert:InstructionTranslator",
    "aot_autograd": "torch._dynamo.backends.common:aot_autograd",
    "TracingContext": "torch._guards:TracingContext",
    "min_cut": "torch._functorch.partitioners:min_cut_rematerialization_partition",
    "must_recompute": "torch._functorch.partitioners:must_recompute",
    "LazyGraphModule": "torch.fx._lazy_graph_module:_LazyGraphModule",
    "side_effectful_functions": "torch.fx.node:_side_effectful_functions",
}

# These are missing from a PyTorch without TorchScript.
SCRIPT_PATHS = {
    "CompiledModule": "torch._C:ScriptModule",
    "inline": "torch._C:_jit_pass_inline",
    "inline_forks": "torch._C:_jit_pass_inline_fork_wait",
}

# The files within PyTorch whose code only carries calls on, or logs them.
MACHINERY_FILES = (
    *("_dynamo", "_higher_order_ops", "_ops.py", "_library", "_compile.py", "_logging"),
    *("fx/experimental", "utils/_config_module.py"),
)

# The functions of `torch._C` that reach a tensor's memory or switch modes off, and those that read
# a setting.
MEMORY_FUNCTIONS = "_to_dlpack", "_to_dlpack_versioned", "_pop_torch_dispatch_stack"
SETTINGS = (
    *("_get_mkldnn_enabled", "_get_deterministic_algorithms", "_get_float32_matmul_precision"),
    "_get_default_device",
)

# The functions of Python that `torch.func` and forward mode pass through for a derivative.
DIFFERENTIATING = "grad_increment_nesting", "jvp_increment_nesting", "enter_dual_level"

# What Dynamo calls in its graph to read `x.data`, and to assign it, which differs between releases.
READS_DATA = "_get_data_attr"
ASSIGNS_DATA = "_lower_version_count_by_1", "shallow_copy_data_"

# Dynamo leaves a change of mode in its graph, as a call into one of these modules or packages.
_MODE_PACKAGES = "torch.amp", "torch.autograd", "torch._functorch", "torch._C._functorch"


def __getattr__(name: str) -> Any:
    path = PATHS.get(name) or SCRIPT_PATHS.get(name)
    if path is None:
        raise AttributeError(name)
    value = globals()[name] = pkgutil.resolve_name(path)
    return value


def schema_of(op: Any) -> Any:
    return op._schema


def run_composite(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs the C++ code of an operator that is written in terms of others."""
    return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def _key_set(*names: str) -> Any:
    first, *others = (getattr(torch._C.DispatchKey, name) for name in names)
    keys = torch._C.DispatchKeySet(first)
    for key in others:
        keys = keys.add(key)
    return keys


_AUTOGRAD_KEYS = _key_set(
    "ADInplaceOrView", "AutogradFunctionality", "AutogradOther", "AutogradNestedTensor"
)
_TRANSFORM_KEYS = _key_set(
    "FuncTorchDynamicLayerFrontMode", "FuncTorchDynamicLayerBackMode", "FuncTorchVmapMode"
)


def without_autograd() -> contextlib.AbstractContextManager[Any]:
    """On this thread, operators then reach a mode whole: `linear`, and not `t` and `addmm`."""
    return torch._C._ExcludeDispatchKeyGuard(_AUTOGRAD_KEYS)


def without_transforms() -> contextlib.AbstractContextManager[Any]:
    """On this thread, `vmap` and the other transforms of `torch.func` then see no operator."""
    return torch._C._ExcludeDispatchKeyGuard(_TRANSFORM_KEYS)


def autocast_dtype() -> torch.dtype | bool:
    """The dtype that operators on the CPU cast to, or False."""
    return torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")


class DispatchMode(TorchDispatchMode):
    """A mode that gets `torch.cond` and the like too, and does not make PyTorch import Dynamo."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def drop_mode(mode: DispatchMode) -> bool:
    """Takes `mode` off this thread's stack if it is on top, and says whether it was."""
    count = torch._C._len_torch_dispatch_stack()
    is_on_top = count > 0 and torch._C._get_dispatch_stack_at(count - 1) is mode
    if is_on_top:
        torch._C._pop_torch_dispatch_stack(None)
    return is_on_top


class WithMode:
    """Puts a mode on this thread's stack. Entering it would set flags of the whole process."""

    def __init__(self, mode: DispatchMode) -> None:
        self._mode = mode

    def __enter__(self) -> None:
        torch._C._push_on_torch_dispatch_stack(self._mode)

    def __exit__(self, *_: object) -> None:
        drop_mode(self._mode)


class WithoutMode:
    """Takes a mode off this thread's stack for a while, if it is on top."""

    def __init__(self, mode: DispatchMode) -> None:
        self._mode = mode

    def __enter__(self) -> None:
        self._was_on_top = drop_mode(self._mode)

    def __exit__(self, *_: object) -> None:
        if self._was_on_top:
            torch._C._push_on_torch_dispatch_stack(self._mode)


def hidden_from_dynamo(function: _Function) -> _Function:
    """Keeps Dynamo from tracing `function` and what it calls, without importing Dynamo."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def is_intercepted() -> bool:
    """Whether a mode, a tracer or a transform wants to see this thread's operators."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._get_tracing_state()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch.fx._symbolic_trace.is_fx_symbolic_tracing()
    )


def changes_mode(target: object) -> bool:
    """Whether a node of Dynamo's that calls `target` may switch autograd or autocast."""
    home = getattr(target, "__module__", None) or ""
    return home == "torch._C" or home.startswith(_MODE_PACKAGES)


def takes_list(function: _Function) -> _Function:
    """Has AOTAutograd pass the arguments in one list, which `function` may clear."""
    vars(function)["_boxed_call"] = True
    return function


# The code of the frame in which a module is called.
MODULE_CALL = torch.nn.Module._call_impl.__code__


def node_of_frame(frame: FrameType) -> torch.fx.Node | None:
    """The node that a frame of a `GraphModule`'s generated code is at."""
    module: Any = frame.f_locals.get("self")
    if not isinstance(module, torch.fx.GraphModule):
        return None
    lines: Any = module._lineno_map or {}
    index = lines.get(frame.f_lineno - frame.f_code.co_firstlineno)
    nodes = vars(module.graph).setdefault("_nodes_in_order", list(module.graph.nodes))
    return nodes[index] if index is not None and index < len(nodes) else None


def recomputed_attributes(module: torch.nn.Module) -> set[str]:
    """The attributes that a hook of weight norm, spectral norm or pruning sets before each call."""
    hooks = module._forward_pre_hooks.values()
    own = (hook for hook in hooks if type(hook).__module__.startswith("torch.nn.utils"))
    return {getattr(hook, "name", None) or getattr(hook, "_tensor_name", "") for hook in own}


def has_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def forward_hooks(module: torch.nn.Module) -> list[Any]:
    """The hooks that a call of `module` runs, with those that are registered for all modules."""
    shared = torch.nn.modules.module
    tables = [shared._global_forward_pre_hooks, shared._global_forward_hooks]
    tables += [module._forward_pre_hooks, module._forward_hooks]
    return [hook for table in tables for hook in table.values()]


# The attributes of a module that matter only to `backward` and to `state_dict`.
IDLE_IN_INFERENCE = (
    *("_backward_hooks", "_backward_pre_hooks", "_non_persistent_buffers_set"),
    *("_state_dict_hooks", "_state_dict_pre_hooks"),
    *("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"),
    # These change only together with the forward hooks.
    *("_forward_hooks_with_kwargs", "_forward_hooks_always_called"),
    "_forward_pre_hooks_with_kwargs",
)


def script_method(module: Any, name: str) -> Any:
    """The compiled method of a scripted module, or None."""
    return module._c._get_method(name) if module._c._has_method(name) else None


def is_scripted_class(kind: type) -> bool:
    """A pickled script may run where PyTorch has no register of such classes."""
    find = getattr(sys.modules.get("torch.jit._state"), "_get_script_class", None)
    return find is not None and find(kind) is not None


def scripted_class_named(name: str) -> Any:
    find = getattr(sys.modules.get("torch.jit._state"), "_get_python_class", None)
    return find(name) if find else None


def code_generator(graph: torch.fx.Graph) -> Any:
    return graph._codegen


def set_arguments(node: torch.fx.Node, args: Any, kwargs: Any) -> None:
    node._update_args_kwargs(args, kwargs)


def is_cache_of_sizes(attribute: str) -> bool:
    """PyTorch keeps the sizes that a subclass has told it in attributes of the tensor."""
    return attribute.startswith("_") and "_capsule" in attribute


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def is_differentiating_forward() -> bool:
    return bool(torch.autograd.forward_ad._current_level >= 0)
