// Pooling is a reduction over a view of the padded input, with further dimensions for the taps,
// which are the elements of a window.

#include <cmath>
#include <numeric>

#include "ops/compose.h"
#include "ops/families/axes.h"
#include "ops/families/checks.h"
#include "ops/families/vision/pooling.h"

namespace fuseline::ops {
namespace {

using enum ScalarOp;

/// `result`, whose leading sizes are those of the pooled `x`, with the strides that eager gives it.
Sym laid_out_like(const Sym& x, int64_t count, const Sym& result, DType dtype) {
  require(x.dtype() != DType::kBool, "it is not defined for bool");
  // Eager treats a 1-d signal as an image of one row.
  const Sym image = count == 1 ? x.unsqueeze(-2) : x;
  const bool is_channels_last =
      x.rank() == count + 2 && !suggested_layout({image}, Shape(image.rank(), 2)).is_row_major();
  return result.copy(dtype, is_channels_last ? Layout::channels_last(result.sizes())
                                             : Layout::row_major(result.sizes()));
}

/// `op` over the dimensions of `windows` from `rank` on.
Sym reduce_taps(ScalarOp op, const Sym& windows, int64_t rank) {
  Dims taps(windows.rank() - rank);
  std::iota(taps.begin(), taps.end(), rank);
  return reduce(op, windows, taps).drop(taps);
}

/// Where windows lie along one dimension.
struct WindowAxis {
  int64_t dim;
  int64_t taps;
  int64_t stride;
  int64_t padding;
  int64_t dilation;
  IntExpr outputs;
  int64_t overhang;  ///< How far the last window may reach past the input.
};

std::vector<WindowAxis> window_axes(const Sym& x, int64_t count, const Dims& kernel,
                                    const Dims& stride, const Dims& padding, const Dims& dilation,
                                    bool rounds_up) {
  std::vector<WindowAxis> axes;
  for (const int64_t dim : spatial_dims(x, count)) {
    const auto of = [&](const Dims& given, std::string_view what, int64_t least) {
      return per_dimension(given, count, what, least)[dim - (x.rank() - count)];
    };
    WindowAxis axis{dim, of(kernel, "kernel size", 1),
                    of(stride.empty() ? kernel : stride, "stride", 1), of(padding, "padding", 0),
                    of(dilation, "dilation", 1)};
    require(axis.padding <= axis.taps / 2, "the padding must be at most half the kernel size");

    // Rounding up adds a window only if that starts before the padding at the end.
    const int64_t reach = (axis.taps - 1) * axis.dilation + 1;
    axis.overhang = rounds_up ? std::min(axis.padding + axis.stride, reach) - 1 : axis.padding;
    const IntExpr slack = x.size(dim) + axis.padding + axis.overhang - reach;
    require(!decide_less(slack, 0), "the kernel is larger than the padded input");
    axis.outputs = floor_div(slack, axis.stride) + 1;
    if (slack.is_constant())
      axis.overhang = std::max<int64_t>(axis.overhang - slack.constant_term() % axis.stride, 0);
    axes.push_back(axis);
  }
  return axes;
}

Sym windows_of(Sym x, const std::vector<WindowAxis>& axes, const Scalar& fill) {
  for (const WindowAxis& axis : axes)
    x = padded(x, axis.dim, axis.padding, axis.overhang, x.like(fill));
  Layout layout = x.layout();
  for (const WindowAxis& axis : axes) {
    layout.sizes.emplace_back(axis.taps);
    layout.strides.push_back(layout.strides[axis.dim] * axis.dilation);
    layout.sizes[axis.dim] = axis.outputs;
    layout.strides[axis.dim] *= axis.stride;
  }
  return x.view(layout);
}

/// The position of each element of `x` within its last `count` dimensions.
Sym flat_positions(const Sym& x, int64_t count) {
  Shape sizes = x.sizes();
  std::fill(sizes.begin(), sizes.end() - count, 1);
  return x.tracer().iota(product(sizes)).view(Layout::row_major(sizes));
}

/// The greatest value of each window and its place: that of the last NaN, or else the first.
Arg greatest(const Sym& x, int64_t count, const Sym& windows, const Sym& places) {
  const Sym value = reduce_taps(kMaximum, windows, x.rank());
  const Sym first = reduce_taps(
      kMinimum, where(equal(windows, extended(value, windows.rank())), places, Scalar(INT64_MAX)),
      x.rank());
  const Sym last_nan = reduce_taps(kMaximum, where(isnan(windows), places, 0), x.rank());
  return Arg::tuple({laid_out_like(x, count, value, x.dtype()),
                     laid_out_like(x, count, where(isnan(value), last_nan, first), DType::kInt64)});
}

/// The index that eager gives a window whose taps all miss the input: that of its first tap with no
/// negative coordinate, as if the input went on.
Sym first_places(const Sym& x, const std::vector<WindowAxis>& axes) {
  Tracer& tracer = x.tracer();
  Sym places = tracer.literal(0);
  for (const WindowAxis& axis : axes) {
    const Sym start = tracer.iota(axis.outputs) * Scalar(axis.stride) - Scalar(axis.padding);
    const Sym first = where(start < 0, aten("remainder", start, axis.dilation), start);
    places = places * tracer.size(x.size(axis.dim)) + lying_along(first, axis.dim, x.rank());
  }
  return places;
}

template <int count>
Arg max_pool(const Sym& x, const Dims& kernel, const Dims& stride, const Dims& padding,
             const Dims& dilation, bool rounds_up) {
  const auto axes = window_axes(x, count, kernel, stride, padding, dilation, rounds_up);
  const Sym wide = x.widened();
  const Arg found = greatest(x, count, windows_of(wide, axes, Scalar::lowest(wide.dtype())),
                             windows_of(flat_positions(x, count), axes, INT64_MAX));
  if (any_of(axes, [](const WindowAxis& axis) { return axis.padding > 0 && axis.dilation > 1; })) {
    const Sym places = found.items()[1].tensor();
    found.items()[1] = where(equal(places, Scalar(INT64_MAX)), first_places(x, axes), places)
                           .copy(DType::kInt64, places.layout());
  }
  return found;
}

template <int count>
Sym average_pool(Invocation& call, const Sym& x, const Dims& kernel, const Dims& stride,
                 const Dims& padding, bool rounds_up, bool counts_padding) {
  const auto axes = window_axes(x, count, kernel, stride, padding, {1}, rounds_up);
  require_kernel(
      x.dtype() == DType::kInt64 || (is_floating(x.dtype()) && (count < 3 || !is_half(x.dtype()))),
      x.dtype());
  for (const WindowAxis& axis : axes) {
    require(count < 3 || !decide_less(x.size(axis.dim), axis.taps),
            "the kernel is larger than the volume");
  }
  const Sym sum = reduce_taps(kAdd, windows_of(x.widened(), axes, 0), x.rank());

  Tracer& tracer = call.tracer;
  int64_t whole = 1;
  std::optional<Sym> clipped;
  for (const WindowAxis& axis : axes) {
    const int64_t margin = counts_padding ? axis.padding : 0;
    if (std::max(axis.padding, axis.overhang) <= margin) {
      whole *= axis.taps;
      continue;
    }
    const Sym start = tracer.iota(axis.outputs) * Scalar(axis.stride) - Scalar(axis.padding);
    const Sym length = smaller(start + Scalar(axis.taps), tracer.size(x.size(axis.dim) + margin)) -
                       larger(start, Scalar(-margin));
    const Sym factor = lying_along(length, axis.dim, x.rank());
    clipped = clipped ? *clipped * factor : factor;
  }
  Sym divisor = clipped ? *clipped * Scalar(whole) : tracer.literal(whole);
  if (count > 1 && !call.arguments.back().is<None>()) {
    require(!decide_equal(call.arguments.back().integer(), 0), "the divisor must not be zero");
    divisor = call.arguments.back().as_tensor(tracer);
  }
  return laid_out_like(x, count, sum / divisor.to(sum.dtype()), x.dtype());
}

/// Windows that divide each dimension into a given number of parts, as evenly as can be.
struct AdaptiveWindows {
  Sym windows;  ///< One that is shorter than the others repeats its last element.
  Sym is_new;   ///< False for those repeats.
  Sym sizes;
};

AdaptiveWindows adaptive_windows(const Sym& x, const Dims& dims, const Shape& outputs) {
  Tracer& tracer = x.tracer();
  const int64_t rank = x.rank() + std::ssize(dims);
  AdaptiveWindows parts{x, tracer.literal(true), tracer.literal(1)};
  for (const int64_t dim : dims) {
    const int64_t count = pin(outputs[dim - dims[0]]);
    require(count >= 0, "an output size must not be negative");
    const IntExpr size = count == 1 ? x.size(dim) : pin(x.size(dim));
    const int64_t last = parts.windows.rank();

    if (count == 0 || floor_mod(size, count) == 0) {
      const IntExpr taps = count == 0 ? 1 : floor_div(size, count);
      Layout layout = parts.windows.layout();
      layout.sizes.push_back(taps);
      layout.strides.push_back(layout.strides[dim]);
      layout.sizes[dim] = count;
      layout.strides[dim] *= taps;
      parts.windows = parts.windows.view(layout);
      parts.sizes = parts.sizes * tracer.size(taps);
      continue;
    }

    const int64_t length = size.constant_term();
    const int64_t taps = (length + 2 * count - std::gcd(length, count) - 1) / count;
    const Sym scaled = tracer.iota(count) * Scalar(length);
    const Sym start = scaled / Scalar(count);
    const Sym end = (scaled + Scalar(length + count - 1)) / Scalar(count);
    const Sym place = start.unsqueeze(1) + tracer.iota(taps);
    Dims order(last + 1);
    std::iota(order.begin(), order.end(), 0);
    std::rotate(order.begin() + dim + 1, order.begin() + dim + 2, order.end());
    parts.windows = pick(parts.windows, dim, smaller(place, end.unsqueeze(1) - 1)).permute(order);
    parts.is_new =
        parts.is_new & (lying_along(start, dim, rank) + lying_along(tracer.iota(taps), last, rank) <
                        lying_along(end, dim, rank));
    parts.sizes = parts.sizes * lying_along(end - start, dim, x.rank());
  }
  return parts;
}

template <int count>
Sym adaptive_average_pool(const Sym& x, const Arg& sizes_given) {
  const Shape outputs = exactly(sizes_given, count, "output size");
  require(is_floating(x.dtype()), "it needs a floating-point tensor, not {}", name_of(x.dtype()));
  const Dims dims = spatial_dims(x, count, count == 3 && x.rank() == 5);
  Sym sum = x.widened();
  Sym divisor = x.tracer().literal(1);
  const auto add_up = [&](const Dims& along, const Shape& parts) {
    const auto [windows, is_new, sizes] = adaptive_windows(sum, along, parts);
    sum = reduce_taps(kAdd, is_new.literal() ? windows : where(is_new, windows, 0), x.rank());
    divisor = divisor * sizes;
  };

  // Uneven windows are gathered. One dimension at a time, only the last gathers single elements.
  const auto is_even = [&](int64_t dim) {
    const IntExpr& parts = outputs[dim - dims[0]];
    return !decide_less(0, parts) || floor_mod(x.size(dim), parts) == 0;
  };
  if (all_of(dims, is_even)) {
    add_up(dims, outputs);
  } else {
    for (const int64_t dim : dims) add_up({dim}, {outputs[dim - dims[0]]});
  }
  const Sym mean = laid_out_like(x, count, sum / divisor.to(sum.dtype()), x.dtype());
  return count == 3 ? mean.contiguous() : mean;
}

/// For one output eager takes a mean, which also accepts empty images and, but in 1-d, any rank.
template <int count>
Sym adaptive_average_or_mean(const Sym& x, const Arg& outputs) {
  const bool has_rank = count > 1 ? x.rank() >= count : x.rank() == 2 || x.rank() == 3;
  if (exactly(outputs, count, "output size") != Shape(count, 1) || !has_rank ||
      !is_floating(x.dtype()))
    return adaptive_average_pool<count>(x, outputs);
  Dims dims(count);
  std::iota(dims.begin(), dims.end(), x.rank() - count);
  const Sym sum = reduce(kAdd, x.widened(), dims);
  const Sym size = x.tracer().size(product({x.sizes().end() - count, x.sizes().end()}));
  return (sum / size.to(sum.dtype())).to(x.dtype());
}

template <int count>
Arg adaptive_max_pool(const Sym& x, const Arg& sizes_given) {
  const Shape outputs = exactly(sizes_given, count, "output size");
  const Dims dims = spatial_dims(x, count, x.rank() == count + 2);
  require_kernel(is_floating(x.dtype()), x.dtype());
  const Arg found = greatest(x, count, adaptive_windows(x.widened(), dims, outputs).windows,
                             adaptive_windows(flat_positions(x, count), dims, outputs).windows);
  for (Arg& result : found.items()) {
    if (count == 3) result = result.tensor().contiguous();
  }
  return found;
}

template <int count>
void add_pools_in(Table& table) {
  const auto schema = [](const std::string& pattern) {
    return for_each_name(std::to_string(count), pattern);
  };
  const std::string window =
      "(Tensor self, int[{0}] kernel_size, int[{0}] stride=[], int[{0}] padding=0, ";
  const std::string dilated = window + "int[{0}] dilation=1, bool ceil_mode=False) -> ";
  table.add(schema("aten::max_pool{0}d_with_indices" + dilated + "(Tensor, Tensor)"),
            max_pool<count>);
  table.add(
      schema("aten::max_pool{0}d" + dilated + "Tensor"),
      [](const Sym& x, const Dims& kernel, const Dims& stride, const Dims& padding,
         const Dims& dilation, bool rounds_up) {
        require_kernel(count > 1 || is_floating(x.dtype()), x.dtype());
        const Sym result =
            max_pool<count>(x, kernel, stride, padding, dilation, rounds_up).items()[0].tensor();
        return count == 1 ? result.contiguous() : result;
      });
  table.add(
      schema("aten::avg_pool{0}d" + window + "bool ceil_mode=False, bool count_include_pad=True" +
             (count > 1 ? ", int? divisor_override=None" : "") + ") -> Tensor"),
      average_pool<count>);

  const auto adaptive = [&](const std::string& name, const std::string& size,
                            const std::string& results) {
    return schema("aten::" + name + "_pool{0}d(Tensor self, " + size + "[{0}] output_size) -> " +
                  results);
  };
  table.add(adaptive("adaptive_avg", count == 1 ? "int" : "SymInt", "Tensor"),
            adaptive_average_or_mean<count>);
  if (count > 1)
    table.add(adaptive("_adaptive_avg", "SymInt", "Tensor"), adaptive_average_pool<count>);
  table.add(adaptive("adaptive_max", "int", "(Tensor, Tensor)"), adaptive_max_pool<count>);
}

}  // namespace

Dims spatial_dims(const Sym& x, int64_t count, bool needs_channels) {
  require(x.rank() == count + 1 || x.rank() == count + 2, "the input needs {} or {} dimensions",
          count + 1, count + 2);
  const int64_t first = x.rank() - count;
  for (int64_t dim = first - int64_t{needs_channels}; dim < x.rank(); ++dim)
    require(!decide_equal(x.size(dim), 0), "dimension {} must not be empty", dim);
  return dims_between(first, x.rank());
}

void add_pooling(Table& table) {
  add_pools_in<1>(table);
  add_pools_in<2>(table);
  add_pools_in<3>(table);
}

}  // namespace fuseline::ops
