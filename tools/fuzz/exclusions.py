"""The calls on which eager is no reference. docs/operators.md lists them for users.

A run prints how often each has fired. One that never does in a long run may be obsolete.
"""

import enum
import functools
import math
import re
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch._prims_common import suggest_memory_format

from fuzz.calls import Call, overlaps_itself
from fuzz.memory import tensors_in


class Stage(enum.Enum):
    BEFORE = "whatever eager does"
    ACCEPTED = "if eager takes the call"
    REFUSED = "if eager refuses the call"


@dataclass(frozen=True)
class Exclusion:
    """Leaves out the calls of the `operators`, a pattern of names, for which `applies` is true."""

    reason: str
    operators: str
    applies: Callable[[Call], object]
    stage: Stage = Stage.ACCEPTED


def _converts_out_of_range(call: Call) -> bool:
    result = next(tensors_in(call.results), None)
    if result is None or result.is_floating_point() or result.dtype == torch.bool:
        return False
    if "dtype" not in call.given and all(x.dtype != result.dtype for x in call.tensors):
        return False
    floats = [tensor for tensor in call.tensors if tensor.is_floating_point()]
    floats += [torch.tensor(number) for number in call.arguments if isinstance(number, float)]
    return not all(_fits(x, result.dtype) for x in floats)


def _fits(floats: torch.Tensor, dtype: torch.dtype) -> bool:
    limits, wide = torch.iinfo(dtype), floats.double()
    return bool(((wide > limits.min - 1.0) & (wide < limits.max + 1.0)).all())


def _writes_overlapping_view(call: Call) -> bool:
    sizes, strides = call["size"], call["stride"]
    if min([0, *sizes, *strides]) < 0:
        return True
    return overlaps_itself(torch.empty_strided(sizes, strides, device="meta"))


def _product_may_overflow(call: Call) -> bool:
    dtype = call.results[0].dtype
    if not dtype.is_floating_point:
        return False
    sizes = call.first.double().abs().nan_to_num(1, 1).clamp(min=1)
    largest = sizes.prod(call["dim"]) if "dim" in call.given else sizes.prod()
    return bool((largest > torch.finfo(dtype).max).any())


def _scales_nonfinite_product(call: Call) -> bool:
    return not math.isfinite(call["alpha"]) or (call["alpha"] == 0 and not call.is_finite())


def _masks_nonfinite_scores(call: Call) -> bool:
    has_odd_scale = call["scale"] is not None and not call["scale"] > 0
    return bool(call["is_causal"] and (has_odd_scale or not call.is_finite()))


def _blends_nonfinite_at_rounded_places(call: Call) -> bool:
    sizes = zip(call.first.shape[2:], call.results[0].shape[2:], strict=True)
    is_exact = all(math.log2(new / old).is_integer() for old, new in sizes)
    return not call.is_finite() and (call["align_corners"] or not is_exact)


def _has_power_out_of_range(call: Call) -> bool:
    dtype = call.results[0].dtype
    if dtype.is_floating_point or dtype == torch.bool:
        return False
    ends = [float(torch.as_tensor(call[name]).to(dtype)) for name in ("start", "end")]
    powers = torch.logspace(ends[0], ends[1], call["steps"], call["base"], dtype=torch.float64)
    return not _fits(powers, dtype)


def _convolves_nonfinite_with_padding(call: Call) -> bool:
    padding = call.given.get("padding", [call.given.get("pad")])
    is_transposed = call.given.get("transposed") or "transpose" in call.operator.stem
    has_padding = padding == "same" or (padding != "valid" and any(padding)) or is_transposed
    return bool(has_padding and not call["weight"].isfinite().all())


def _ignores_layout_of_volume(call: Call) -> bool:
    formats = map(suggest_memory_format, [call.first, call["weight"]])
    if call.first.dim() == 4 and call["weight"].dim() == 5:  # It has no batch.
        formats = map(suggest_memory_format, [call.first[None], call["weight"]])
    return torch.channels_last_3d in formats and call.results[0].is_contiguous()


def _has_repeats(call: Call) -> bool:
    return any(map(_has_repeats_in, call.tensors))


def _has_repeats_in(x: torch.Tensor) -> bool:
    return len(x.unique()) < x.numel()


def _is_odd_cell(call: Call) -> bool:
    rows = call["w_ih"].shape[:1]
    is_odd = call["w_hh"].shape[:1] != rows or not call["input"].is_floating_point()
    is_odd |= any(x.dim() != 2 for x in tensors_in([call["input"], call["hx"]]))
    return is_odd or any(bias.shape != rows for bias in tensors_in([call["b_ih"], call["b_hh"]]))


def _misreads_column(call: Call) -> bool:
    if call.first.dtype == torch.uint8:
        return 1 in (call.first.size(-1), call.results[0].size(-1))
    return call.operator.stem.endswith("_aa") and call.results[0].size(-1) == 1


def _wraps_without_being_row_major(call: Call) -> bool:
    x = call.first
    is_tall = x.dim() == 2 and x.size(0) > x.size(1) + 1
    return bool(call["wrap"] and is_tall and x.stride() != (x.size(1), 1))


def _has_window_past_input(call: Call) -> bool:
    factors = call.given.get("scales_h"), call.given.get("scales_w")
    sizes = zip(call.first.shape[2:], call.results[0].shape[2:], factors, strict=True)
    return any(factor and old != new > old * factor > 0 for old, new, factor in sizes)


def _is_at_pole(x: torch.Tensor) -> bool:
    return bool(((x < 0) & (x.double() == x.double().round())).any())


def _has_arbitrary_factors(call: Call) -> bool:
    """Rounding picks the pivots and reflections of matrices with ties or without full rank."""
    x = call.first.double()
    if not call.is_finite() or _has_repeats_in(x.abs()):
        return True
    return bool(x.numel() and (torch.linalg.cond(x) > 1e4).any())


def _complains(text: str) -> Callable[[Call], bool]:
    return lambda call: re.search(text, str(call.error)) is not None


_ANY = ".*"
_CONVOLUTIONS = "conv.*"
_ATTENTION = "scaled_dot_product_attention"
_TRIGAMMA = "(special_)?polygamma"

# What PyTorch's documentation or C++ leaves open, or on which eager's own kernels disagree.
_LEFT_OPEN = (
    Exclusion(
        "any position stands for the median of an expanded dimension",
        "(nan)?median",
        lambda call: (
            "dim" in call.given and call.first.dim() and call.first.stride(call["dim"]) == 0
        ),
    ),
    Exclusion("the order of the writes matters", _ANY, Call.depends_on_order),
    Exclusion(
        "the written elements share their memory",
        "(?!(fill|zero)$).*",
        lambda call: any(map(overlaps_itself, call.targets())),
    ),
    Exclusion(
        "the strides asked for overlap, or are negative",
        "as_strided_scatter|(new_)?empty_strided",
        _writes_overlapping_view,
    ),
    Exclusion("a float does not fit its new integer dtype", _ANY, _converts_out_of_range),
    Exclusion(
        "a float that is not finite becomes an int",
        "Int|IntImplicit|floor|ceil",
        lambda call: type(call.first) is float and not math.isfinite(call.first),
    ),
    Exclusion(
        "the signs of eigenvectors and singular vectors are arbitrary",
        "linalg_(eigh|svd)",
        lambda call: call.given.get("compute_v", call.given.get("compute_uv", True)),
    ),
    Exclusion(
        "a matrix has equal pivots, is nearly singular or is not finite",
        "(linalg_)?(solve|inv|inverse|det|logdet|slogdet|lu_factor|qr|eigvalsh|eigh|svd|svdvals)(_ex)?",
        _has_arbitrary_factors,
    ),
    Exclusion(
        "a Cholesky factor is left unfinished",
        "linalg_cholesky_ex",
        lambda call: call.results[1].any(),
    ),
    Exclusion("a factorial overflows 64 bits", "factorial", lambda call: call.first > 20),
    Exclusion(
        "an int is shifted by a negative count",
        "[lr]shift",
        lambda call: call.given.get("b", 0) < 0,
    ),
    Exclusion(
        "the stride of a size of 0 or 1 is read",
        "(sym_)?stride",
        lambda call: 1 in call.first.shape or not call.first.numel(),
    ),
    Exclusion(
        "elements that are assumed unique repeat",
        "isin",
        lambda call: call["assume_unique"] and _has_repeats(call),
    ),
    Exclusion(
        "any position stands for a row of NaNs",
        "nanmedian",
        lambda call: "dim" in call.given and call.first.isnan().all(call["dim"]).any(),
    ),
    Exclusion(
        "a mode is sought among NaNs, which have no order",
        "mode",
        lambda call: call.first.isnan().any(),
    ),
    Exclusion("a product may overflow on the way", "prod", _product_may_overflow),
    Exclusion(
        "alpha is infinite, or 0 beside an infinity or a NaN",
        "addmm|addmv|baddbmm|addbmm",
        _scales_nonfinite_product,
    ),
    Exclusion(
        "causal attention meets a NaN or an infinity, or a scale that is not positive",
        _ATTENTION,
        _masks_nonfinite_scores,
    ),
    Exclusion(
        "only the fused attention needs a mask of two dimensions",
        _ATTENTION,
        lambda call: (
            call["attn_mask"] is not None
            and call["attn_mask"].dim() < 2
            and isinstance(call.error, IndexError)
        ),
        Stage.REFUSED,
    ),
    Exclusion(
        "rounding decides whether a weight of 0 meets a NaN or an infinity",
        "upsample_.*(linear|cubic|lanczos).*",
        _blends_nonfinite_at_rounded_places,
    ),
    Exclusion("a power does not fit its integer dtype", "logspace", _has_power_out_of_range),
    Exclusion(
        "a weight that is not finite may meet the padding",
        _CONVOLUTIONS,
        _convolves_nonfinite_with_padding,
    ),
    Exclusion(
        "a convolution adds over 256 float32 terms, in an order of its own",
        _CONVOLUTIONS,
        lambda call: (
            call.first.dtype == torch.float32 and math.prod(call["weight"].shape[1:]) > 256
        ),
    ),
    Exclusion(
        "a kernel for volumes ignores channels-last", _CONVOLUTIONS, _ignores_layout_of_volume
    ),
    Exclusion(
        "the data decide whether an expanded tensor is written",
        "embedding_renorm",
        _complains("single memory location"),
        Stage.REFUSED,
    ),
    Exclusion(
        "only some kernels check the indices of empty slices",
        "index_(select|add|reduce|copy|fill)|embedding_renorm",
        lambda call: not call.first.numel() and _complains("out of")(call),
        Stage.REFUSED,
    ),
    Exclusion(
        "a view within the operator fails for these strides",
        "kron|isin|take_along_dim",
        _complains("view size is not compatible"),
        Stage.REFUSED,
    ),
)

# Calls that eager takes only because it lacks a check. Fuseline refuses them.
_UNCHECKED = (
    Exclusion(
        "a triangle and its right sides differ in dtype",
        "linalg_solve_triangular",
        lambda call: call.first.dtype != call["B"].dtype,
    ),
    Exclusion(
        "all samples are ignored, and there is no class",
        "nll_loss.*|cross_entropy_loss",
        lambda call: (
            call.first.dim()
            and not call.first.size(min(call.first.dim() - 1, 1))
            and call["target"].numel()
        ),
    ),
    Exclusion(
        "slices are added to a dimension of size 0",
        "index_add",
        lambda call: (
            call.first.dim() and not call.first.size(call["dim"]) and call["index"].numel()
        ),
    ),
    Exclusion(
        "only an empty tensor lets these arguments pass",
        _ANY,
        lambda call: call.has_empty_tensor() and call.results_if_not_empty() is None,
    ),
    Exclusion(
        "a result has a negative size",
        _ANY,
        lambda call: any(size < 0 for x in tensors_in(call.results) for size in x.shape),
    ),
    Exclusion("a count of frequencies is negative", "fft_rfftfreq", lambda call: call["n"] < 0),
    Exclusion(
        "an item is taken of several elements",
        "local_scalar_dense",
        lambda call: call.first.numel() != 1,
    ),
    Exclusion(
        "a shortcut for one element takes bools",
        "cumsum|cumprod|kthvalue|tensordot|inner",
        lambda call: call.results[0].numel() <= 1 and call.results[0].dtype == torch.bool,
    ),
    Exclusion(
        "a target has other sizes than its input",
        "binary_cross_entropy",
        lambda call: call.first.squeeze().shape != call["target"].squeeze().shape,
    ),
    Exclusion(
        "a cell's tensors only broadcast to their sizes",
        "(rnn_tanh|rnn_relu|gru|lstm)_cell",
        _is_odd_cell,
    ),
    Exclusion(
        "keys and values differ in length",
        _ATTENTION,
        lambda call: call["key"].size(-2) != call["value"].size(-2),
    ),
    Exclusion(
        "a convolution has no channels", _CONVOLUTIONS, lambda call: not call["weight"].numel()
    ),
    Exclusion(
        "a convolution's padding leaves no output",
        _CONVOLUTIONS,
        lambda call: 0 in call.results[0].shape[1:],
    ),
    Exclusion(
        "attention to empty values skips its checks",
        _ATTENTION,
        lambda call: not call["value"].numel(),
    ),
    Exclusion(
        "a draw of no numbers takes any dtype",
        "normal.*|randn.*",
        lambda call: not call.results[0].numel() and not call.results[0].is_floating_point(),
    ),
    Exclusion(
        "a convolution's dilation is 0",
        _CONVOLUTIONS,
        lambda call: 0 in call.given.get("dilation", []),
    ),
    Exclusion(
        "a norm's parameters are not vectors",
        "batch_norm|instance_norm",
        lambda call: call.first.numel() and any(x.dim() != 1 for x in call.tensors[1:]),
    ),
    Exclusion(
        "a bias has another dtype than the input",
        "linear|conv.*",
        lambda call: call["bias"] is not None and call["bias"].dtype != call.first.dtype,
    ),
    Exclusion(
        "a pool's output is empty",
        "(adaptive|fractional)_(avg|max)_pool.d|max_unpool.d",
        lambda call: 0 in call["output_size"],
    ),
)

# Where eager is wrong, or much less accurate than Fuseline.
_FAULTS_OF_EAGER = (
    Exclusion(
        "a factor puts a window past the input, where it is read",
        "upsample_.*_aa",
        _has_window_past_input,
    ),
    Exclusion(
        "an empty batch turns the running statistics into NaN",
        "instance_norm",
        lambda call: not call.first.size(0) and call["running_mean"] is not None,
    ),
    Exclusion(
        "a diagonal wraps as if the matrix were row-major",
        "fill_diagonal",
        _wraps_without_being_row_major,
        Stage.BEFORE,
    ),
    Exclusion(
        "the addend of an empty product is not broadcast",
        "addmv",
        lambda call: call.results[0].shape != call["mat"].shape[:1],
    ),
    Exclusion(
        "a single column is resampled with the wrong weights",
        "upsample_(bi|lanczos).*",
        _misreads_column,
    ),
    Exclusion(
        "the mean of no margins is not initialised",
        "multi(label)?_margin_loss.*",
        Call.has_empty_tensor,
    ),
    Exclusion(
        "an assertion within the operator fails",
        "upsample_.*",
        _complains("INTERNAL ASSERT"),
        Stage.REFUSED,
    ),
    Exclusion(
        "an empty tensor is shuffled to the wrong sizes",
        "pixel_(un)?shuffle",
        Call.has_empty_tensor,
    ),
    Exclusion(
        "trigamma has only nine digits in float64",
        _TRIGAMMA,
        lambda call: call["n"] == 1 and call["self"].dtype == torch.float64,
    ),
    Exclusion(
        "trigamma is finite at a pole",
        _TRIGAMMA,
        lambda call: call["n"] == 1 and _is_at_pole(call["self"]),
    ),
    Exclusion(
        "a copy to no device and no dtype crashes",
        "to",
        lambda call: (
            call.operator.name.endswith("prim_Device")
            and call["device"] is None
            and call["dtype"] is None
        ),
        Stage.BEFORE,
    ),
    Exclusion(
        "a row may be scaled twice, by what is no norm",
        "embedding_renorm",
        lambda call: call["max_norm"] < 0 or call["norm_type"] <= 0,
        Stage.BEFORE,
    ),
)

# What this harness cannot compare.
_OUT_OF_REACH = (
    Exclusion(
        "it draws random numbers only while it trains",
        _ANY,
        lambda call: call.has_drawn and not call.operator.is_random,
    ),
    Exclusion(
        "TorchScript does no arithmetic on bools",
        _ANY,
        lambda call: call.operator.takes_numbers and bool in map(type, call.arguments),
        Stage.BEFORE,
    ),
    Exclusion(
        "autograd would record the later calls", "tensor", lambda call: call["requires_grad"]
    ),
)

EXCLUSIONS = (*_LEFT_OPEN, *_UNCHECKED, *_FAULTS_OF_EAGER, *_OUT_OF_REACH)


@functools.cache
def exclusions_for(name: str, stage: Stage) -> list[Exclusion]:
    """Those for the operator `name`, which has no namespace and no underscores at its ends."""
    at_stage = [exclusion for exclusion in EXCLUSIONS if exclusion.stage == stage]
    return [exclusion for exclusion in at_stage if re.fullmatch(exclusion.operators, name)]
