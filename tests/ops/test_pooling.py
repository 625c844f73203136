"""Pooling and interpolation against eager."""

import pytest
import torch
import torch.nn.functional as F

import fuseline
from support import INF, NAN, assert_same, cases, check, function_of, sample


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@cases("""
    F.max_pool2d(x, 2), F.max_pool2d(x, 3, 2, 1), F.max_pool2d(x[0], (2, 3), 1, (1, 0), 2)
    F.max_pool2d(x, 3, 2, ceil_mode=True), F.max_pool2d(x, 2, 4, 1, ceil_mode=True)
    F.max_pool2d(x, 3, 2, 1, return_indices=True), F.max_pool1d(x[0], 3, 2, 1)
    F.max_pool3d(x[None], 2, 2, 1, return_indices=True)
    F.avg_pool2d(x, 2), F.avg_pool2d(x, 3, 1, 1), F.avg_pool2d(x, 3, 2, 1, True, False)
    F.avg_pool2d(x, 4, 3, 1, True), F.avg_pool2d(x, 2, divisor_override=3)
    F.avg_pool1d(x[0], 4, 3, 2, True), F.avg_pool3d(x, (2, 3, 1))
    F.adaptive_avg_pool2d(x, 1), F.adaptive_avg_pool2d(x, (5, 3)), F.adaptive_avg_pool2d(x, 13)
    F.adaptive_avg_pool1d(x[0], 4), F.adaptive_avg_pool3d(x, (2, 4, 11))
    F.adaptive_max_pool2d(x, (4, 7), return_indices=True), F.adaptive_max_pool1d(x[0], 1)
    F.interpolate(x, scale_factor=2), F.interpolate(x, (7, 30)), F.interpolate(x, scale_factor=1.7)
    F.interpolate(x, (13, 4), mode="nearest-exact"), F.interpolate(x[0], scale_factor=3)
    F.interpolate(x, scale_factor=2, mode="bilinear"), F.interpolate(x[0], 5, mode="linear")
    F.interpolate(x, (1, 17), mode="bilinear", align_corners=True)
    F.interpolate(x[None], scale_factor=1.5, mode="trilinear")
""")
def test_against_eager(line, memory_format):
    check(function_of(line, "x"), sample(2, 19, 10, 11).to(memory_format=memory_format))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.int64])
def test_other_dtypes(dtype):
    body = function_of("F.max_pool2d(x, 3, 2, 1), F.avg_pool2d(x, 3, 2, 1, True, False)", "x")
    check(body, sample(2, 5, 8, 9, dtype=dtype))


@cases("""
    F.max_pool2d(x, 3, 2, 1)
    F.max_pool2d(x.neg(), (2, 5), 1, (1, 2), (3, 1))
    F.avg_pool2d(x, 3, 1, 1, count_include_pad=False)
    F.avg_pool2d(x, 4, 3, 0, ceil_mode=True)
""")
def test_padding_is_not_copied_if_the_channels_are_innermost(line, each_isa):
    body, x = function_of(line, "x"), sample(2, 37, 9, 11).to(memory_format=torch.channels_last)
    x[0, :, 0, 0], x[1, :, -1, -1] = NAN, INF
    check(body, x)
    assert fuseline.compile(body, (x,)).stats.arena_bytes < x.nbytes / 4


def test_one_output_is_a_mean():
    check(
        function_of("F.adaptive_avg_pool2d(x, 1), F.adaptive_avg_pool1d(x[0, 0, ..., :0], 1)", "x"),
        sample(2, 3, 2, 4, 5),
    )


def test_long_rows_interpolate_where_eager_does():
    check(
        function_of('F.interpolate(x, scale_factor=(1, 1.5), mode="bilinear")', "x"),
        sample(1, 1, 2, 400),
    )


NEAREST = [
    ((1, 2, 13), 2.05),
    ((1, 2, 4, 5), (1.2, 1.7)),
    ((1, 3, 13, 70), (2.05, 1.01)),  # Too large for eager's kernel that copies channels.
    ((1, 4, 13, 70), (2.05, 1.01)),  # Unless they are many, and last.
    ((1, 4, 4, 13, 45), (1.2, 2.05, 1.1)),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.uint8])
@pytest.mark.parametrize("sizes, factors", NEAREST)
def test_nearest_picks_the_elements_of_eagers_kernel(sizes, factors, dtype):
    def body(*images):
        modes = "nearest", "nearest-exact"
        return [F.interpolate(x, None, factors, mode) for x in images for mode in modes]

    x = torch.randint(256, sizes).to(dtype)
    check(body, x, x.movedim(1, -1).contiguous().movedim(-1, 1))


@pytest.mark.parametrize("sizes, factors", NEAREST[:3])
def test_nearest_has_eagers_gradient_under_torch_compile(sizes, factors):
    def body(x):
        return F.interpolate(x, scale_factor=factors)

    torch.compiler.reset()
    x, outcomes = sample(*sizes).requires_grad_(), []
    for run in torch.compile(body, backend="fuseline", options={"strict": True}), body:
        with torch.enable_grad():
            y = run(x)
        outcomes.append((y, torch.autograd.grad(y, x, torch.arange(y.numel()).view_as(y) % 7.0)))
    assert_same(*outcomes)


def test_lines_with_the_channels_innermost():
    line = "F.avg_pool1d(x, 2), F.max_pool1d(x, 2), F.max_pool1d(x, 2, return_indices=True)"
    check(function_of(line + ", F.adaptive_avg_pool1d(x, 3)", "x"), sample(2, 8, 5).mT)


def test_nans_infinities_and_ties():
    x = sample(1, 2, 8, 8).round()
    x[0, 0, :3, :3] = -INF
    x[0, 1, 2, 2:4] = NAN
    check(function_of("F.max_pool2d(x, 3, 2, 1, return_indices=True)", "x"), x)


def test_an_open_size_that_stays_is_copied():
    def body(x):
        return F.interpolate(x, 4, mode="linear")

    graph = fuseline.capture(body, (sample(1, 2, 3),))
    graph.inputs[0].type = "Float(1, 2, n)"
    x = sample(1, 2, 4)
    x[..., 2] = NAN
    assert_same(fuseline.compile(graph)(x), body(x))


def test_the_old_interpolate_of_scripts_refuses_to_antialias():
    graph = fuseline.parse("""
        graph(%x : Tensor):
          %size : int = prim::Constant[value=2]()
          %none : NoneType = prim::Constant()
          %mode : str = prim::Constant[value="bilinear"]()
          %yes : bool = prim::Constant[value=1]()
          %y : Tensor = aten::__interpolate(%x, %size, %none, %mode, %none, %none, %yes)
          return (%y)""")
    with pytest.raises(fuseline.InvalidProgram, match="cannot antialias"):
        fuseline.compile(graph)(sample(1, 1, 6, 6))
