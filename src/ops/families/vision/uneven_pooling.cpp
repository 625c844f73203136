// Pooling whose places come from tensors: windows at random steps, and the reverse of a maximum.

#include "ops/compose.h"
#include "ops/families/axes.h"
#include "ops/families/checks.h"
#include "ops/families/vision/pooling.h"

namespace fuseline::ops {
namespace {

/// Puts each maximum back at its place, among zeros.
template <int count>
Sym max_unpool(const Sym& x, const Sym& places, const Shape& image) {
  spatial_dims(x, count);
  require_kernel(is_floating(x.dtype()), x.dtype());
  require(places.dtype() == DType::kInt64 && decide_equal(places.sizes(), x.sizes()),
          "it needs an int64 index for each element");
  require(image.size() == count, "it needs {} output sizes", count);
  const Shape sizes = ending_in(x, count, image);
  check_sizes(sizes);
  const Shape flat = ending_in(x, count, {product(sizes_between(x, x.rank() - count, x.rank()))});
  const Sym zeros = x.like(0).expand(ending_in(x, count, {product(image)}));
  const Sym result =
      aten("scatter", zeros, -1, places.reshape(flat), x.reshape(flat)).reshape(sizes);
  return count == 2 ? result.copy(x.dtype(), suggested_layout({x}, sizes)) : result;
}

/// Where windows start along a dimension with `slack` to spare, as `[batch, channels, windows]`.
/// Eager computes this in the dtype of the samples.
Sym uneven_starts(const Sym& sample, int64_t slack, int64_t windows) {
  const Sym window = sample.tracer().iota(windows);
  const Eager step = Eager{sample.like(slack)} / sample.like(std::max<int64_t>(windows - 1, 1));
  const Eager shift{sample.unsqueeze(-1)};
  const Sym start = ((shift + window.to(sample.dtype())) * step).to(DType::kInt64) -
                    (shift * step).to(DType::kInt64);
  return where(equal(window, Scalar(windows - 1)), Scalar(slack), start);
}

/// `samples` has a number in `[0, 1)` for each image, channel and pooled dimension.
template <int count>
Arg fractional_max_pool(const Sym& given, const Arg& kernel_size, const Arg& output_size,
                        const Sym& samples) {
  const Dims kernel = pin(exactly(kernel_size, count, "kernel size"));
  const Dims outputs = pin(exactly(output_size, count, "output size"));
  spatial_dims(given, count);
  const Sym x = given.rank() == count + 2 ? given : given.unsqueeze(0);
  require(is_floating(x.dtype()) && samples.dtype() == x.dtype() && samples.rank() == 3 &&
              !decide_less(samples.size(0), x.size(0)) &&
              decide_equal(sizes_between(samples, 1, 3), {x.size(1), count}),
          "it needs {} samples of the input's floating-point dtype for each image and channel",
          count);

  // The places have a dimension of windows, and later one of taps, for each pooled dimension.
  Tracer& tracer = x.tracer();
  const int64_t rank = 2 + 2 * count;
  Sym places = tracer.literal(0);
  for (int64_t dim = 0; dim < count; ++dim) {
    const int64_t size = pin(x.size(dim + 2));
    const int64_t taps = per_dimension(kernel, count, "kernel size", 1)[dim];
    const int64_t windows = per_dimension(outputs, count, "output size", 0)[dim];
    require(windows + taps - 1 <= size - (count == 3), "the kernel is too large for the input");
    const Sym sample = slice_at(samples.narrow(0, 0, x.size(0)), 2, count == 2 ? 1 - dim : dim);
    Sym start = uneven_starts(sample, size - taps, windows);
    for (int64_t earlier = 0; earlier < dim; ++earlier) start = start.unsqueeze(2);
    places = places * Scalar(size) + lying_along(start, dim + 2, rank) +
             lying_along(tracer.iota(taps), 2 + count + dim, rank);
  }

  const Shape sizes = ending_in(given, count, sizes_between(places, 2, 2 + count));
  const IntExpr taps = product(sizes_between(places, 2 + count, rank));
  const Shape by_window{product(sizes), 1, taps};
  const Sym plane = x.reshape(ending_in(x, count, {product(sizes_between(x, 2, x.rank()))}));
  const Sym flat = places.reshape(ending_in(x, count, {product(sizes_between(places, 2, rank))}));
  const std::vector<Sym> found = aten_results(
      "adaptive_max_pool1d", aten("gather", plane, 2, flat).reshape(by_window), Dims{1});
  return Arg::tuple({found[0].reshape(sizes),
                     aten("gather", flat.reshape(by_window), 2, found[1]).reshape(sizes)});
}

}  // namespace

void add_uneven_pooling(Table& table) {
  table.add("aten::max_unpool2d(Tensor self, Tensor indices, SymInt[2] output_size) -> Tensor",
            max_unpool<2>);
  table.add(
      "aten::max_unpool3d(Tensor self, Tensor indices, SymInt[3] output_size, int[3] stride, "
      "int[3] padding) -> Tensor",
      [](const Sym& x, const Sym& places, const Shape& image, const Arg& stride,
         const Arg& padding) {
        // The output's size makes these two needless, but they must be valid.
        per_dimension(pin(exactly(stride, 3, "stride")), 3, "stride", 1);
        exactly(padding, 3, "padding");
        return max_unpool<3>(x, places, image);
      });
  constexpr std::string_view kFractional =
      "aten::fractional_max_pool{0}d(Tensor self, int[{0}] kernel_size, int[{0}] output_size, "
      "Tensor random_samples) -> (Tensor, Tensor)";
  table.add(for_each_name("2", kFractional), fractional_max_pool<2>);
  table.add(for_each_name("3", kFractional), fractional_max_pool<3>);
}

}  // namespace fuseline::ops
