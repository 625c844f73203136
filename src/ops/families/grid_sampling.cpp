// `grid_sample`, which reads images at places from -1 to 1, and `affine_grid`, which makes those.

#include "ops/compose.h"
#include "ops/families/axes.h"
#include "ops/families/filters.h"
#include "ops/families/selection.h"
#include "ops/families/standardization.h"

namespace fuseline::ops {
namespace {

// ATen's numbers for the two modes.
enum Interpolation : uint8_t { kLinear, kNearest, kCubic };
enum Padding : uint8_t { kZeros, kBorder, kReflection };

/// An element along one dimension, for each point of the grid.
struct Tap {
  Sym index;  ///< Always within the image.
  Sym is_inside;
  Sym weight;
};

/// One dimension of the image.
struct Axis {
  Sym size;  ///< As a float.
  int64_t padding;
  bool aligns_corners;

  /// Eager's kernel for planes rounds once here, and that for volumes twice.
  Sym in_elements(const Sym& place, bool is_plane) const {
    if (aligns_corners) return (place + 1) * ((size - 1) / 2);
    return is_plane ? fma(place + 1, size / 2, size.like(-0.5)) : (place + 1) * (size / 2) - 0.5;
  }

  Sym clipped(const Sym& place) const { return smaller(larger(place, 0), size - 1); }

  Sym with_padding(const Sym& place) const {
    if (padding != kReflection) return padding == kBorder ? clipped(place) : place;
    const double margin = aligns_corners ? 0 : 0.5;
    const Sym period = 2 * (aligns_corners ? size - 1 : size);
    const Sym distance = abs(place + margin);
    const Sym rest = distance - trunc(distance / period) * period;
    return clipped(smaller(rest, period - rest) - margin);
  }

  Tap tap(const Sym& whole, const Sym& weight) const {
    const Sym inside = clipped(whole);
    return {inside.to(DType::kInt64),
            padding == kZeros ? equal(inside, whole) : size.tracer().literal(true), weight};
  }

  std::vector<Tap> taps(const Sym& given, int64_t interpolation) const {
    const Sym place = interpolation == kCubic ? given : with_padding(given);
    if (interpolation == kNearest) return {tap(round(place), place.like(1))};
    const Sym below = floor(place);
    const Sym share = place - below;
    if (interpolation == kLinear) return {tap(below, 1 - share), tap(below + 1, share)};
    std::vector<Tap> found;
    for (const Sym& weight : cubic_weights(share))
      found.push_back(tap(with_padding(below + Scalar(std::ssize(found) - 1)), weight));
    return found;
  }
};

/// The weighted sum over each choice of a tap for the dimensions after those `chosen`.
Sym blend(const Sym& x, const std::vector<std::vector<Tap>>& taps, const std::vector<Tap>& chosen,
          const Shape& sizes) {
  if (chosen.size() == taps.size()) {
    Layout start{sizes, Shape(sizes.size()), x.layout().offset};
    std::copy_n(x.layout().strides.begin(), 2, start.strides.begin());
    const auto indices = mapped(chosen, [&](const Tap& tap) { return tap.index.expand(sizes); });
    Sym value = Selection(x, start, dims_between(2, x.rank()), indices, false).read().widened();
    for (const Tap& tap : chosen)
      value = tap.is_inside.literal() ? value : where(tap.is_inside, value, 0);
    return value;
  }
  std::optional<Sym> sum;
  for (const Tap& tap : taps[chosen.size()]) {
    std::vector<Tap> more = chosen;
    more.push_back(tap);
    const Sym term = scaled(blend(x, taps, more, sizes), tap.weight);
    sum = sum ? *sum + term : term;
  }
  return sum.value_or(x);
}

/// `rank` is that of the input, or 0 if it may be 4 or 5.
template <int rank>
Sym grid_sample(const Sym& x, const Sym& grid, int64_t interpolation, int64_t padding,
                bool aligns_corners) {
  const int64_t count = x.rank() - 2;
  require((count == 2 || count == 3) && (rank == 0 || x.rank() == rank) && grid.rank() == x.rank(),
          "the input and the grid must both have 4 dimensions for planes, or 5 for volumes");
  require(decide_equal({grid.size(0), grid.size(-1)}, {x.size(0), count}) && grid.dtype() == x.dtype(),
          "the grid must have the input's dtype and batch size, and {} numbers for each point", count);
  require(interpolation >= kLinear && interpolation <= (count == 2 ? kCubic : kNearest) &&
              padding >= kZeros && padding <= kReflection,
          "there is no such mode");

  std::vector<std::vector<Tap>> taps;
  for (int64_t dim = 2; dim < x.rank(); ++dim) {
    require(!decide_equal(x.size(dim), 0), "dimension {} must not be empty", dim);
    const Sym place = widened_float(slice_at(grid, -1, x.rank() - 1 - dim)).unsqueeze(1);
    const Axis axis{x.tracer().size(x.size(dim)).to(place.dtype()), padding, aligns_corners};
    taps.push_back(axis.taps(axis.in_elements(place, count == 2), interpolation));
  }
  Shape sizes = sizes_between(x, 0, 2);
  append(sizes, sizes_between(grid, 1, count + 1));
  return blend(x, taps, {}, sizes).copy(x.dtype(), Layout::row_major(sizes));
}

Sym affine_grid(const Sym& theta, const Shape& sizes, bool aligns_corners) {
  const int64_t count = std::ssize(sizes) - 2;
  require((count == 2 || count == 3) && decide_equal(theta.sizes(), {sizes[0], count, count + 1}),
          "it needs the sizes of a batch of planes or volumes, and a matrix for each");

  // A column of the matrices, as `[batch, 1..., numbers of a point]`.
  const auto column = [&](int64_t index) {
    Sym entries = widened_float(slice_at(theta, 2, index));
    while (entries.rank() < count + 2) entries = entries.unsqueeze(1);
    return entries;
  };
  Sym grid = column(count).like(0);
  for (int64_t index = 0; index < count; ++index) {
    const IntExpr& size = sizes[count + 1 - index];
    const double end = decide_less(1, size) ? 1 : 0;
    Eager steps{call_aten(theta.tracer(), "linspace", {-end, end, size, as_argument(theta.dtype())})
                    .tensor()};
    if (!aligns_corners) steps = steps * (size - 1) / size;
    grid = fma(lying_along(steps.widened(), count - index, count + 2), column(index), grid);
  }
  return (grid + column(count)).to(theta.dtype()).contiguous();
}

}  // namespace

void add_grid_sampling(Table& table) {
  constexpr std::string_view kSampler =
      "aten::{0}(Tensor input, Tensor grid, int interpolation_mode, int padding_mode, "
      "bool align_corners) -> Tensor";
  table.add(for_each_name("grid_sampler", kSampler), grid_sample<0>);
  table.add(for_each_name("grid_sampler_2d", kSampler), grid_sample<4>);
  table.add(for_each_name("grid_sampler_3d", kSampler), grid_sample<5>);
  table.add("aten::affine_grid_generator(Tensor theta, SymInt[] size, bool align_corners) -> Tensor",
            affine_grid);
}

}  // namespace fuseline::ops
