"""Small programs of the kinds that tensor compilers have got wrong. Eager PyTorch is right.

A trap is a function and one maker of arguments per call. All calls go to the same compiled
program. Values, dtypes, strides, signs of zero, errors, writes and aliasing must all agree.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, tensor
from torch.utils._pytree import tree_leaves

from support import INF, NAN, sharing

Maker = Callable[[], tuple[Any, ...]]
TRAPS: dict[str, tuple[Callable[..., Any], tuple[Maker, ...]]] = {}


def trap(name: str, function: Callable[..., Any], *calls: Maker) -> None:
    TRAPS[name] = (function, calls)


def same(got: Tensor, want: Tensor) -> None:
    tolerance = {"rtol": 1e-4, "atol": 1e-5} if want.dtype == torch.float32 else {}
    torch.testing.assert_close(got, want, equal_nan=True, **tolerance)
    if want.numel() > 0:
        assert got.squeeze().stride() == want.squeeze().stride(), "strides differ"
    if want.is_floating_point():
        zeros = (want == 0) & (got == 0)
        assert torch.equal(got[zeros].signbit(), want[zeros].signbit()), (
            "the sign of a zero differs"
        )


def check(name: str, compile_: Callable[..., Any]) -> None:
    function, calls = TRAPS[name]
    compiled = compile_(function)
    for make in calls:
        torch.manual_seed(0)
        theirs = make()
        torch.manual_seed(0)
        ours = make()
        try:
            want = tree_leaves(function(*theirs))
        except (RuntimeError, IndexError):
            try:
                compiled(*ours)
            except (RuntimeError, IndexError):
                continue
            raise AssertionError("eager PyTorch raises an error here") from None
        got = tree_leaves(compiled(*ours))
        ours_in, theirs_in = ([a for a in args if isinstance(a, Tensor)] for args in (ours, theirs))
        for a, b in zip(got + ours_in, want + theirs_in, strict=True):
            same(a, b)
        assert sharing(got, ours_in) == sharing(want, theirs_in), "outputs share memory differently"


def windows() -> tuple[Tensor, Tensor]:
    line = torch.randn(12)
    return line[:7], line[3:10]


def bump_between(x: Tensor) -> Tensor:
    first = x.exp()
    x[1:].mul_(3)
    return first - x.exp()


def twins(x: Tensor) -> tuple[Tensor, Tensor]:
    a, b = x + 1, x + 1
    a.view(-1)[::2].zero_()
    return a, b


def randn(*shape: int) -> Maker:
    return lambda: (torch.randn(shape),)


def ints(*values: list[int], dtype: torch.dtype = torch.int64) -> Maker:
    return lambda: tuple(tensor(v, dtype=dtype) for v in values)


# Aliasing and mutation
trap("identity_arithmetic_copies", lambda x: (x + 0, x * 1, x / 1), randn(9))
trap("views_stay_views", lambda x: (x, x.t(), x[1]), randn(3, 5))
trap(
    "inputs_overlap_on_second_call",
    lambda a, b: a.mul_(2) + b,
    lambda: (torch.randn(7), torch.randn(7)),
    windows,
)
trap("write_between_equal_calls", bump_between, randn(6))
trap("equal_calls_one_written", twins, randn(2, 5))
trap("unused_write_survives", lambda x: (x.sub_(4), x.sum())[1], randn(5))
trap("overwritten_by_own_reverse", lambda x: x.copy_(x.flip(0)), randn(70_001))
trap(
    "repeated_index_reads_old_rows",
    lambda x, i: x.index_put_((i,), x[i] * 2),
    lambda: (torch.randn(3, 40), tensor([1, 1])),
)
# Integers
trap(
    "narrow_sum_wraps_before_widening",
    lambda x: (x + x).to(torch.int16),
    ints([200, 128, 3], dtype=torch.uint8),
)
trap(
    "zero_divisor_is_an_error",
    lambda a, b: a % b,
    ints([5, 6, 7], [2, 3, 4]),
    ints([5, 6, 7], [2, 0, 4]),
)
trap(
    "negative_division",
    lambda a, b: (a // b, a % b, torch.fmod(a, b)),
    ints([-7, 7, -7, 0, 9], [2, -2, -2, 5, 4]),
)
trap(
    "idle_lanes_do_not_win",
    lambda x: (x.min(), x.argmin(), (-x).max()),
    ints(list(range(40, 3, -1)), dtype=torch.int8),
)
# NaN, infinity, signed zero
trap("times_zero_keeps_nan", lambda x: (x * 0, x - x), lambda: (tensor([NAN, INF, -2.0, 3.0]),))
trap(
    "zero_constants_differ", lambda x: (1 / (x * 0.0), 1 / (x * -0.0)), lambda: (torch.rand(5) + 1,)
)
trap(
    "nan_wins_extremes",
    lambda x: (x.argmax(), x.amin(), x.relu(), x.clamp(0, 1)),
    lambda: (tensor([2.0, NAN] + [1.0] * 19),),
)
trap(
    "fully_masked_softmax_row",
    lambda x: x.softmax(-1),
    lambda: (tensor([[-INF] * 11, [-INF] * 10 + [80.0]]),),
)
trap(
    "math_at_the_ends",
    lambda x: (x.exp(), x.log(), x.tanh(), x.sigmoid(), x.asinh(), x.sin(), x.erf(), x.log1p()),
    lambda: (tensor([0.0, -0.0, 1e-42, -1.0, 88.5, 89.0, -104.0, 3e22, -3e22, INF, -INF, NAN]),),
)
trap(
    "float_floor_division",
    lambda a, b: a // b,
    lambda: (tensor([1.0, -1.0, 6.0]), tensor([0.1, 0.1, 0.3])),
)
# Types
trap(
    "one_and_one_point_zero",
    lambda x: (x + 1, x + 1.0, x + True),
    ints([1, 2, 3], dtype=torch.int32),
)
trap(
    "zero_dim_promotes_weakly",
    lambda x, s: x * s,
    lambda: (torch.randn(5), tensor(2.0, dtype=torch.float64)),
)
trap("float_to_bool", lambda x: x.bool(), lambda: (tensor([0.0, -0.0, 0.25, NAN, -INF]),))
trap(
    "half_overflows_like_half",
    lambda x: x.half().square().float(),
    lambda: (tensor([300.0, 1.001, -7.0]),),
)
# Empty and zero-dimensional tensors
trap("statistics_of_nothing", lambda x: (*torch.var_mean(x), x.sum(), x.prod()), randn(0), randn(4))
trap("scan_of_a_scalar", lambda x: x.cumsum(0) + x.sum(0), randn())
# Layout
trap("flat_position_after_transpose", lambda x: x.tan_().t().argmin(), randn(5, 7))
trap(
    "offsets_and_strides",
    lambda x: x[:, 1] + 1,
    randn(4, 5, 6),
    lambda: (torch.randn(3, 4, 5, 6)[2],),
    lambda: (torch.randn(6, 5, 4).permute(2, 1, 0),),
    lambda: (torch.randn(1, 5, 1).expand(4, 5, 6),),
)
# Reductions
trap("long_mean", lambda x: x.mean(), lambda: (torch.rand(40_000_003) + 1,))
trap(
    "variance_far_from_zero",
    lambda x: (x.var(), x.std()),
    lambda: (torch.randn(4099) + 1e5,),
    lambda: (torch.randn(4099) * 1e30,),
)
# Indexing
trap(
    "index_out_of_range",
    lambda x, i: x[i],
    lambda: (torch.randn(4, 3), tensor([-1, 2])),
    lambda: (torch.randn(4, 3), tensor([4, 2])),
)
trap(
    "embedding_does_not_wrap",
    lambda w, i: F.embedding(i, w),
    lambda: (torch.randn(4, 3), tensor([1])),
    lambda: (torch.randn(4, 3), tensor([-1])),
)
# Arguments that change
trap(
    "python_float_changes",
    lambda x, top: x.clamp(max=top),
    *[lambda top=top: (torch.randn(9), top) for top in (0.5, -0.25, 0.125, 0.5)],
)
trap(
    "sizes_change",
    lambda x: x.t().flatten().repeat_interleave(2).flip(0),
    *[randn(n, 3) for n in (2, 5, 1, 0, 9, 33)],
)
# Random numbers: only what must hold for any draw
trap(
    "one_draw_is_broadcast",
    lambda x: (torch.rand(5) * x).diff(dim=0).abs().amax(),
    lambda: (torch.ones(6, 5),),
)
trap("two_draws_differ", lambda x: (torch.rand_like(x) == torch.rand_like(x)).all(), randn(64))
