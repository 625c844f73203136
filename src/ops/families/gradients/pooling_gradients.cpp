// The gradients of pools. A maximum's goes to its index. For an average, each element of the input
// gathers from the windows that hold it, a dimension at a time, which needs no scatter.

#include "ops/compose.h"
#include "ops/families/gradients/gradients.h"

namespace fuseline::ops {
namespace {

/// The first of the last `count` dimensions of `x`, in which alone `grad` may differ from it.
int64_t first_pooled(const Sym& grad, const Sym& x, int64_t count) {
  const int64_t first = x.rank() - count;
  require(first == 1 || first == 2, "the input needs {} or {} dimensions", count + 1, count + 2);
  require(grad.rank() == x.rank() && is_floating(x.dtype()) && grad.dtype() == x.dtype() &&
              decide_equal(Shape(grad.sizes().begin(), grad.sizes().begin() + first),
                           Shape(x.sizes().begin(), x.sizes().begin() + first)),
          "the gradient {} does not suit the input {}", grad.str(), x.str());
  return first;
}

Sym laid_out_like_input(const Sym& x, int64_t first, const Sym& result) {
  return result.copy(x.dtype(),
                     first == 2 ? suggested_layout({x}, x.sizes()) : Layout::row_major(x.sizes()));
}

/// The indices are the last argument.
template <int count>
Sym to_indices(Invocation& call, const Sym& grad, const Sym& x) {
  const int64_t first = first_pooled(grad, x, count);
  const Sym& indices = call.arguments.back().tensor();
  require(indices.dtype() == DType::kInt64, "the indices must be int64");
  const auto area = [&](const Sym& of) {
    return product({of.sizes().begin() + first, of.sizes().end()});
  };
  Shape flat(grad.sizes().begin(), grad.sizes().begin() + first);
  flat.push_back(area(grad));
  const Sym values = incoming(grad, indices.sizes()).reshape(flat);
  return laid_out_like_input(
      x, first, scattered(values, first, indices.reshape(flat), area(x)).reshape(x.sizes()));
}

/// For each position along `dim`, the sum of `shares` over the windows from `first` to `last`,
/// which are vectors. There are at most `most` of them, and some may not exist.
Sym from_windows(const Sym& shares, int64_t dim, const Sym& first, const Sym& last, int64_t most) {
  Tracer& tracer = shares.tracer();
  const Sym final_window = tracer.size(shares.size(dim) - 1);
  const Sym window = first.unsqueeze(1) + tracer.iota(most);
  const Sym holds = window <= smaller(last, final_window).unsqueeze(1);
  const Sym picked = pick(shares, dim, smaller(window, final_window));
  return summed(where(lying_along(holds, dim + 1, picked.rank()), picked, 0), {dim + 1});
}

template <int count>
Sym average_pool_gradient(const Sym& grad, const Sym& x, const Dims& kernel,
                          const Dims& given_stride, const Dims& padding, bool rounds_up,
                          bool counts_padding, std::optional<int64_t> divisor) {
  const int64_t first = first_pooled(grad, x, count);
  const Sym forward = aten(fmt::format("avg_pool{}d", count), x, kernel, given_stride, padding,
                           rounds_up, counts_padding, divisor);
  Tracer& tracer = x.tracer();
  Sym shares = incoming(grad, forward.sizes());
  if (divisor) shares = shares / Scalar(*divisor);
  for (int64_t dim = x.rank() - 1; dim >= first; --dim) {
    const auto of = [&](const Dims& given) {
      return per_dimension(given, count, "", 0)[dim - first];
    };
    const int64_t taps = of(kernel);
    const int64_t stride = of(given_stride.empty() ? kernel : given_stride);
    if (!divisor) {
      const int64_t margin = counts_padding ? of(padding) : 0;
      const Sym start = tracer.iota(grad.size(dim)) * Scalar(stride) - Scalar(of(padding));
      const Sym length = smaller(start + Scalar(taps), tracer.size(x.size(dim) + margin)) -
                         larger(start, Scalar(-margin));
      shares = shares / lying_along(length.to(shares.dtype()), dim, x.rank());
    }
    const Sym place = tracer.iota(x.size(dim)) + Scalar(of(padding));
    shares = from_windows(shares, dim, larger(place - Scalar(taps - stride), 0) / Scalar(stride),
                          place / Scalar(stride), (taps + stride - 1) / stride);
  }
  return laid_out_like_input(x, first, shares);
}

template <int count>
Sym adaptive_average_pool_gradient(const Sym& grad, const Sym& x) {
  const int64_t first = first_pooled(grad, x, count);
  Tracer& tracer = x.tracer();
  Sym shares = grad.widened();
  for (int64_t dim = x.rank() - 1; dim >= first; --dim) {
    const int64_t windows = pin(grad.size(dim));
    const int64_t size = pin(x.size(dim));
    require(windows > 0 && size > 0, "dimension {} must not be empty", dim);

    // Window `w` starts at `w * size / windows`, rounded down, and ends where the next would
    // start, rounded up. The windows that hold an element follow from it in the same way.
    const auto parts = [&](int64_t number, int64_t whole) {
      const Sym scaled = tracer.iota(number) * Scalar(whole);
      return std::pair(scaled / Scalar(number), (scaled + Scalar(whole - 1)) / Scalar(number));
    };
    const auto [start, stop] = parts(windows, size);
    const auto [earliest, latest] = parts(size, windows);
    shares = shares / lying_along((stop - start + 1).to(shares.dtype()), dim, x.rank());
    shares = from_windows(shares, dim, earliest, latest,
                          size % windows == 0 ? 1 : (windows + size - 1) / size + 1);
  }
  return laid_out_like_input(x, first, shares);
}

template <int count>
void add_pool_gradients_in(Table& table) {
  const auto schema = [](const std::string& name, const std::string& rest) {
    return for_each_name(
        std::to_string(count),
        "aten::" + name + "_backward(Tensor grad_output, Tensor self" + rest + ") -> Tensor");
  };
  const std::string window = ", int[{0}] kernel_size, int[{0}] stride, int[{0}] padding, ";
  table.add(schema("max_pool{0}d_with_indices",
                   window + "int[{0}] dilation, bool ceil_mode, Tensor indices") +
                schema("adaptive_max_pool{0}d", ", Tensor indices") +
                schema("fractional_max_pool{0}d",
                       ", int[{0}] kernel_size, int[{0}] output_size, Tensor indices"),
            to_indices<count>);
  table.add(schema("avg_pool{0}d",
                   window + "bool ceil_mode, bool count_include_pad, int? divisor_override"),
            average_pool_gradient<count>);
  table.add(schema("_adaptive_avg_pool{0}d", ""), adaptive_average_pool_gradient<count>);
}

}  // namespace

void add_pooling_gradients(Table& table) {
  add_pool_gradients_in<2>(table);
  add_pool_gradients_in<3>(table);
}

}  // namespace fuseline::ops
