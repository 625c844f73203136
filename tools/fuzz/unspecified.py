"""The calls on which eager is no reference. docs/operators.md lists them for users."""

import math
import re
from typing import Any

import torch

from fuseline._importer import ATEN_CODES
from fuzz.memory import copied, differs, map_tensors, storage_of, tensors_in
from fuzz.operators import REFUSALS, Operator


class Unspecified(Exception):
    """Eager's result for this call is an accident of its implementation."""


# Eager's refusals of calls that have a plain meaning. Fuseline may give that, or refuse too.
_LIMITS = re.compile(
    "|".join(
        [
            "INTERNAL ASSERT|please report this error",
            # Dtypes and strides for which it lacks a kernel.
            "not supported on CPU|unsigned type with negative limits",
            "Expected dtype int64 for index|Expected a long tensor for index|should be Long",
            "[mM]emory format ?Preserve|preserve memory format",
            # Checks that Fuseline leaves out.
            "p_in >= 0|Cannot input a tensor of|attn_mask should not be set",
            "self indexing axis dim should be positive|Non-empty .D data tensor expected",
            r"output_size.size\(\) must be|output_size must be|with optional 0 dim batch size",
            "expected output_padding to be|equals to 2, but got size 1",
            r"three elements .depth, height, width. in (stride|padding)|strides should be greater",
        ]
    )
)


def run_if_specified(operator: Operator, arguments: list[Any]) -> list[Any]:
    """Calls `operator`, and raises `Unspecified` unless Fuseline must do the same."""
    if _is_accident(operator.stem, operator.named(arguments)):
        raise Unspecified(f"{operator.kind} has no meaning for these arguments")
    apart: list[Any] = []
    if operator.takes_numbers and any(isinstance(number, bool) for number in arguments):
        raise Unspecified("TorchScript does no arithmetic on bools")
    generator = torch.get_rng_state()
    try:
        apart = _results_apart(operator, arguments)
        results = operator(arguments)
    except REFUSALS as error:
        is_indexed = any(name in ("index", "indices") for name in operator.named(arguments))
        is_limit = isinstance(error, NotImplementedError) or _LIMITS.search(str(error))
        if is_limit or (apart and is_indexed and "memory location" in str(error)):
            raise Unspecified(str(error)) from error
        raise
    if not operator.is_random and not torch.equal(generator, torch.get_rng_state()):
        raise Unspecified("it draws random numbers, as some operators do only while they train")
    if any(size < 0 for tensor in tensors_in(results) for size in tensor.shape):
        raise Unspecified("a size is negative")
    if "conv" in operator.stem and 0 in results[0].shape[1:]:
        raise Unspecified("only some of eager's kernels refuse padding that leaves no output")
    if operator.stem.startswith("upsample_nearest") and _ignores_factors(arguments, results[0]):
        raise Unspecified("only some of eager's kernels follow a factor that the sizes belie")
    if operator.stem.endswith("_aa") and results[0].size(-1) == 1:
        raise Unspecified("eager gives each row of a single column the weights of the first")
    if any(differs(*pair).any() for pair in zip(apart, results, strict=False)):
        raise Unspecified("the result depends on the order in which elements are written")
    if operator.stem not in ("fill", "zero") and any(map(_overlaps, _targets(operator, arguments))):
        raise Unspecified("several written elements share their memory")
    if _converts_out_of_range(operator, arguments, results):
        raise Unspecified("a float is converted to an integer dtype that cannot hold it")
    if (twin := results_if_not_empty(operator, arguments)) and _ranks(twin) != _ranks(results):
        raise Unspecified("a shortcut for empty tensors gives another rank")
    if operator.is_random and not any(tensor.numel() for tensor in tensors_in(results)):
        raise Unspecified("a draw of no numbers does not check its dtype")
    return results


def results_if_not_empty(operator: Operator, arguments: list[Any]) -> list[Any] | None:
    """The results with each size of 0 made 2: none if there is no such size, and None if refused.

    Many operators return early for an empty tensor, before they have checked their arguments.
    """
    if all(tensor.numel() for tensor in tensors_in(arguments)):
        return []

    def filled(x: torch.Tensor) -> torch.Tensor:
        return x.clone() if x.numel() else x.new_zeros([size or 2 for size in x.shape])

    try:
        return operator(map_tensors(filled, arguments))
    except REFUSALS:
        return None


def _ignores_factors(arguments: list[Any], result: torch.Tensor) -> bool:
    factors = arguments[2] if isinstance(arguments[2], list) else arguments[2:]
    sizes = zip(arguments[0].shape[2:], result.shape[2:], factors, strict=False)
    return any(
        factor and new in (old, 2 * old) and new != old * factor for old, new, factor in sizes
    )


def _ranks(results: list[Any]) -> list[int]:
    return [result.dim() for result in results if isinstance(result, torch.Tensor)]


def _targets(operator: Operator, arguments: list[Any]) -> list[torch.Tensor]:
    """The tensors whose elements are written."""
    written = [] if operator.resizes else [arguments[index] for index in operator.written]
    return [target for target in written if isinstance(target, torch.Tensor)]


def _overlaps(tensor: torch.Tensor) -> bool:
    if tensor.is_contiguous():
        return False
    places = torch.zeros((), dtype=torch.int64)
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        places = places.unsqueeze(-1) + torch.arange(size) * stride
    return len(places.unique()) < tensor.numel()


def _results_apart(operator: Operator, arguments: list[Any]) -> list[Any]:
    """Where the order of the writes may matter, the results as they would be if it did not."""
    if operator.stem == "index_put" and not operator.named(arguments).get("accumulate"):
        # Of several values for one element, eager keeps the last in the order of memory.
        return operator(map_tensors(lambda x: x.clone().contiguous(), arguments))
    written = {storage_of(target) for target in _targets(operator, arguments)}
    if sum(storage_of(tensor) in written for tensor in tensors_in(arguments)) <= len(written):
        return []
    return operator([copied(argument) for argument in arguments])


def _converts_out_of_range(operator: Operator, arguments: list[Any], results: list[Any]) -> bool:
    """C++ leaves that undefined, and PyTorch's vector and scalar code differ on it."""
    result = next(tensors_in(results), None)
    if result is None or result.is_floating_point() or result.dtype == torch.bool:
        return False
    tensors = list(tensors_in(arguments))
    asks_for_dtype = "dtype" in operator.named(arguments)
    if not asks_for_dtype and all(tensor.dtype != result.dtype for tensor in tensors):
        return False
    limits = torch.iinfo(result.dtype)
    floats = [tensor.double() for tensor in tensors if tensor.is_floating_point()]
    floats += [torch.tensor(number) for number in arguments if isinstance(number, float)]
    return not all(((x > limits.min - 1.0) & (x < limits.max + 1.0)).all() for x in floats)


def _is_accident(stem: str, given: dict[str, Any]) -> bool:
    """Single operators that lack a check, or whose kernels disagree among themselves."""
    bias = given["bias"] if "conv" in stem or stem == "linear" else None
    if bias is not None and bias.dtype != next(iter(given.values())).dtype:
        return True
    if "conv" in stem and stem != "conv_tbc":
        if not given["weight"].isfinite().all():
            return True  # Whether padding is multiplied depends on the kernel that eager picks.
        is_plain = given["input"].is_contiguous() and given["weight"].is_contiguous()
        if given["weight"].dim() == 5 and not is_plain:
            return True  # So do the strides of a volume.
        return given["weight"].numel() == 0 or 0 in given["dilation"]
    if re.match("upsample_.*(linear|cubic|lanczos)", stem):
        image = next(iter(given.values()))
        if image.is_floating_point():  # Whether a weight of 0 meets a NaN depends on rounding.
            return not image.isfinite().all()
        # If no size changes it takes any dtype, and it may misread a single column of bytes.
        return bool(image.dtype != torch.uint8 or image.shape[-1:] == (1,))
    if stem.startswith("adaptive_"):
        return 0 in given["output_size"] or given["self"].dim() <= len(given["output_size"])
    if stem.startswith("max_pool") and any(given["padding"]):  # A window may lie wholly in that.
        return bool(min(given["self"].shape[1:], default=0) < max(given["dilation"], default=0))
    match stem:
        case "stride" | "sym_stride":  # That of a dimension of size 1 means nothing.
            return 1 in given["self"].shape or given["self"].numel() == 0
        case "prod":  # Whether a part overflows depends on the order.
            return bool(given["self"].float().abs().clamp(min=1).prod().isinf())
        case "take_along_dim" if given["dim"] is None:
            return not (given["self"].is_contiguous() and given["indices"].is_contiguous())
        case "take_along_dim":
            size, indices = given["self"].size(given["dim"]), given["indices"]
            return bool(((indices < -size) | (indices >= size)).any())
        case "addmv" if given["mat"].numel() == 0:  # A shortcut returns `self` as it is.
            return True
        case "addmm" | "addmv" | "baddbmm":
            if not math.isfinite(given["alpha"]):  # It may scale the factors or the product.
                return True
            return given["alpha"] == 0 and not all(
                tensor.isfinite().all() for tensor in tensors_in(list(given.values()))
            )
        case "lerp" | "dropout":
            return not next(iter(given.values())).is_floating_point()
        case "cumsum" | "cumprod":
            dtype = ATEN_CODES[given["self"].dtype] if given["dtype"] is None else given["dtype"]
            return bool(given["self"].numel() <= 1 and ATEN_CODES[torch.bool] == dtype)
        case "index_add" if given["self"].dim() > 0:  # It skips the check of its indices.
            return bool(given["self"].numel() == 0)
        case "logsumexp" | "special_logsumexp":
            return not given["dim"]
        case "cross_entropy_loss" | "nll_loss" | "nll_loss_nd" | "nll_loss_forward":
            return bool(given["self"].numel() == 0)  # There may be no class, and no need for one.
        case "binary_cross_entropy":
            return bool(given["self"].shape != given["target"].shape)
        case "max_unpool2d" | "max_unpool3d":
            return 0 in given["output_size"]
        case "rnn_tanh_cell" | "rnn_relu_cell" | "gru_cell" | "lstm_cell":
            rows = given["w_ih"].shape[:1]
            biases = tensors_in([given["b_ih"], given["b_hh"]])
            is_odd = given["w_hh"].shape[:1] != rows or not given["input"].is_floating_point()
            is_odd |= any(x.dim() != 2 for x in tensors_in([given["input"], given["hx"]]))
            return is_odd or any(bias.shape != rows for bias in biases)
        case "pixel_shuffle" | "pixel_unshuffle":  # A shortcut returns `self` as it is.
            return bool(given["self"].numel() == 0)
        case "batch_norm" | "instance_norm" if given["eps"] == 0:  # It takes 0 / 0 for 0.
            return True
        case "batch_norm" | "group_norm" | "instance_norm":
            return any(tensor.dim() != 1 for tensor in list(tensors_in([*given.values()]))[1:])
        case "digamma" | "special_digamma" | "special_psi" | "polygamma" | "special_polygamma":
            return bool((given["self"] < 0).any())  # Its reflection loses digits near the poles.
        case "i0" | "special_i0" | "special_modified_bessel_i0":  # It overflows on the way.
            return bool((given["self"].double().abs() > 88).any())
        case "nanmedian" if "dim" in given:  # Any position may stand for a row of NaNs.
            return bool(given["self"].isnan().all(given["dim"]).any())
        case "local_scalar_dense":  # It takes the first of any number of elements.
            return bool(given["self"].numel() != 1)
        case "special_zeta":  # It multiplies 0 by an infinity on the way.
            return any((x.double().abs() > 1e15).any() for x in tensors_in([*given.values()]))
        case "lshift" | "rshift" if "b" in given:  # C++ leaves a negative count undefined.
            return bool(given["b"] < 0)
        case "kthvalue":  # A shortcut takes any dtype.
            return bool(given["self"].dim() == 0)
        case "tensor":
            return bool(given["requires_grad"])
        case "fft_rfftfreq":
            return bool(given["n"] < 0)
        case "special_i1" | "special_i1e" | "special_modified_bessel_i1":
            return not given["self"].is_floating_point()  # No wider run shows its float32 error.
        case "cummax" | "cummin":
            return bool(given["self"].numel() == 0)
        case "as_strided_scatter" | "empty_strided" | "new_empty_strided":
            sizes, strides = given["size"], given["stride"]
            if len(sizes) != len(strides) or not 0 <= math.prod(sizes) < 10**6:
                return False
            is_negative = min([0, *sizes, *strides]) < 0
            return is_negative or _overlaps(torch.empty_strided(sizes, strides, device="meta"))
        case "kron" | "isin":  # Some strides make a view within it fail.
            return not all(x.is_contiguous() for x in tensors_in([*given.values()]))
        case "logspace":  # Whether an integer dtype holds each power is checked only at times.
            return given["dtype"] is not None and not 5 <= given["dtype"] <= 7
        case "normal":
            return any(x.numel() == 0 for x in tensors_in([*given.values()]))
        case "sort" | "argsort" | "mode" if not given.get("stable"):
            return max(given["self"].shape, default=0) > 2**14  # Only ties make the difference.
        case "native_layer_norm":
            return 0 in given["normalized_shape"]
        case "scaled_dot_product_attention":
            tensors = [given["query"], given["key"], given["value"]]
            if given["key"].shape[-2:-1] != given["value"].shape[-2:-1]:
                return True
            if given["is_causal"] and given["scale"] is not None and not given["scale"] > 0:
                return True  # The fused kernel scales the mask's infinities too.
            return not all(tensor.numel() and tensor.isfinite().all() for tensor in tensors)
    return False
