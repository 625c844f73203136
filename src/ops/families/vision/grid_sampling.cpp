// `grid_sample`, which reads images at places from -1 to 1, and `affine_grid`, which makes those.

#include "ops/compose.h"
#include "ops/families/gradients/gradients.h"
#include "ops/families/indexing/selection.h"
#include "ops/families/layers/standardization.h"
#include "ops/families/vision/filters.h"

namespace fuseline::ops {
namespace {

// ATen's numbers for the two modes.
enum Interpolation : uint8_t { kByLinear, kByNearest, kByCubic };
enum Padding : uint8_t { kZeros, kBorder, kReflection };

/// Eager's kernels round each step to a 16-bit float. That moves a point by so much that it would
/// be another result to round only once.
struct HalfRounding {
  DType dtype;

  Sym operator()(const Sym& x) const { return x.to(dtype).widened(); }
};

std::vector<Sym> rounded_cubic_weights(const Sym& share, HalfRounding r) {
  if (!is_half(r.dtype)) return cubic_weights(share);
  const auto near = [&](const Sym& x) { return r(r(r(r(r(1.25 * x) - 2.25) * x) * x) + 1); };
  const auto far = [&](const Sym& x) { return r(r(r(r(r(r(-0.75 * x) + 3.75) * x) - 6) * x) + 3); };
  return {far(r(share + 1)), near(share), near(r(1 - share)), far(r(2 - share))};
}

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
  HalfRounding r;
  bool is_plane;

  /// Eager's kernel for planes rounds once here, and that for volumes twice.
  Sym in_elements(const Sym& place) const {
    if (aligns_corners) return r(r(place + 1) * (r(size - 1) / 2));
    if (is_plane && !is_half(r.dtype)) return fma(place + 1, size / 2, size.like(-0.5));
    return r(r(r(place + 1) * (r(size) / 2)) - 0.5);
  }

  /// A NaN goes to the start of a plane, and to the end of a volume.
  Sym clipped(const Sym& place) const {
    return is_plane ? smaller(larger(place, 0), size - 1) : larger(smaller(place, size - 1), 0);
  }

  double margin() const { return aligns_corners ? 0 : 0.5; }
  Sym period() const { return 2 * r(aligns_corners ? size - 1 : size); }

  /// How far `place` is into a period of reflection.
  Sym phase(const Sym& place) const {
    const Sym distance = abs(r(place + margin()));
    return r(distance - r(trunc(r(distance / period())) * period()));
  }

  Sym with_padding(const Sym& place) const {
    if (padding != kReflection) return padding == kBorder ? clipped(place) : place;
    return clipped(r(smaller(phase(place), r(period() - phase(place))) - margin()));
  }

  /// The derivatives of the weights of `taps`, by the grid's number.
  std::vector<Sym> slopes(const Sym& given, int64_t interpolation) const {
    Sym rate = period() / 4;
    if (interpolation == kByNearest) return {given.like(0)};
    if (interpolation == kByCubic)
      return mapped(cubic_slopes(given - floor(given)),
                    [&](const Sym& each) { return each * rate; });
    if (padding == kReflection)
      rate = where((given + margin() < 0) ^ (phase(given) > period() / 2), -rate, rate);
    const Sym place = with_padding(given);
    if (padding != kZeros) rate = where((place > 0) & (place < size - 1), rate, 0);
    return {-rate, rate};
  }

  Tap tap(const Sym& whole, const Sym& weight) const {
    const Sym inside = clipped(whole);
    return {inside.to(DType::kInt64),
            padding == kZeros ? equal(inside, whole) : size.tracer().literal(true), weight};
  }

  std::vector<Tap> taps(const Sym& given, int64_t interpolation) const {
    const Sym place = interpolation == kByCubic ? given : with_padding(given);
    if (interpolation == kByNearest) return {tap(round(place), place.like(1))};
    const Sym below = floor(place);
    const Sym share = r(place - below);
    if (interpolation == kByLinear) return {tap(below, r(1 - share)), tap(below + 1, share)};
    std::vector<Tap> found;
    for (const Sym& weight : rounded_cubic_weights(share, r))
      found.push_back(tap(with_padding(r(below + Scalar(std::ssize(found) - 1))), weight));
    return found;
  }
};

/// The elements of the images under one tap of each dimension, for a result of `sizes`.
Selection elements_at(const Sym& x, const std::vector<Tap>& chosen, const Shape& sizes) {
  Layout start{sizes, Shape(sizes.size()), x.layout().offset};
  std::copy_n(x.layout().strides.begin(), 2, start.strides.begin());
  const auto indices = mapped(chosen, [&](const Tap& tap) { return tap.index.expand(sizes); });
  return {x, start, dims_between(2, x.rank()), indices, false};
}

/// At a place that is not finite, eager gives a plane NaN and a volume 0.
Sym weight_of(const Tap& tap, size_t dimensions) {
  return dimensions == 3 ? where(tap.is_inside, tap.weight, 0) : tap.weight;
}

/// The weighted sum over each choice of a tap for the dimensions after those `chosen`.
Sym blend(const Sym& x, const std::vector<std::vector<Tap>>& taps, const std::vector<Tap>& chosen,
          const Shape& sizes) {
  if (chosen.size() == taps.size()) {
    Sym value = elements_at(x, chosen, sizes).read().widened();
    for (const Tap& tap : chosen)
      value = tap.is_inside.literal() ? value : where(tap.is_inside, value, 0);
    return value;
  }
  const HalfRounding r{x.dtype()};
  std::optional<Sym> sum;
  for (const Tap& tap : taps[chosen.size()]) {
    std::vector<Tap> more = chosen;
    more.push_back(tap);
    const Sym term = r(scaled(blend(x, taps, more, sizes), weight_of(tap, taps.size())));
    sum = sum ? r(*sum + term) : term;
  }
  return sum.value_or(x);
}

/// The same sum of linear taps, corner by corner, which is how eager rounds it.
Sym blend_corners(const Sym& x, const std::vector<std::vector<Tap>>& taps, const Shape& sizes) {
  const HalfRounding r{x.dtype()};
  Sym sum = x.like(0).widened();
  for (int corner = 0; corner < 1 << taps.size(); ++corner) {
    std::vector<Tap> chosen;
    Sym weight = sum.like(1);
    for (size_t back = 0; back < taps.size(); ++back) {
      chosen.insert(chosen.begin(), taps[taps.size() - 1 - back][corner >> back & 1]);
      weight = r(weight * weight_of(chosen.front(), taps.size()));
    }
    sum = r(sum + r(blend(x, taps, chosen, sizes) * weight));
  }
  return sum;
}

/// The taps of each dimension. Each has its `slopes` too, which only gradients use.
struct Sampling {
  std::vector<std::vector<Tap>> taps;
  std::vector<std::vector<Sym>> slopes;
  Shape sizes;  ///< Of the result.
};

/// `rank` is that of the input, or 0 if it may be 4 or 5.
Sampling sampling_of(int64_t rank, const Sym& x, const Sym& grid, int64_t interpolation,
                     int64_t padding, bool aligns_corners) {
  const int64_t count = x.rank() - 2;
  require((count == 2 || count == 3) && (rank == 0 || x.rank() == rank) && grid.rank() == x.rank(),
          "the input and the grid must both have 4 dimensions for planes, or 5 for volumes");
  require(
      decide_equal({grid.size(0), grid.size(-1)}, {x.size(0), count}) && grid.dtype() == x.dtype(),
      "the grid must have the input's dtype and batch size, and {} numbers for each point", count);
  require(interpolation >= kByLinear && interpolation <= (count == 2 ? kByCubic : kByNearest) &&
              padding >= kZeros && padding <= kReflection,
          "there is no such mode");

  Sampling sampling{.sizes = sizes_between(x, 0, 2)};
  append(sampling.sizes, sizes_between(grid, 1, count + 1));
  for (int64_t dim = 2; dim < x.rank(); ++dim) {
    require(!decide_equal(x.size(dim), 0), "dimension {} must not be empty", dim);
    const Sym number = widened_float(slice_at(grid, -1, x.rank() - 1 - dim)).unsqueeze(1);
    const Axis axis{x.tracer().size(x.size(dim)).to(number.dtype()),
                    padding,
                    aligns_corners,
                    {x.dtype()},
                    count == 2};
    const Sym place = axis.in_elements(number);
    sampling.taps.push_back(axis.taps(place, interpolation));
    sampling.slopes.push_back(axis.slopes(place, interpolation));
  }
  return sampling;
}

template <int rank>
Sym grid_sample(const Sym& x, const Sym& grid, int64_t interpolation, int64_t padding,
                bool aligns_corners) {
  const auto [taps, slopes, sizes] =
      sampling_of(rank, x, grid, interpolation, padding, aligns_corners);
  const bool by_corners = interpolation == kByLinear && is_half(x.dtype());
  return (by_corners ? blend_corners(x, taps, sizes) : blend(x, taps, {}, sizes))
      .copy(x.dtype(), Layout::row_major(sizes));
}

/// The reverse of `blend`: adds `shares` to the elements of `total` that it would read.
void spread_shares(const Sym& total, const Sym& shares, const std::vector<std::vector<Tap>>& taps,
                   const std::vector<Tap>& chosen) {
  if (chosen.size() == taps.size())
    return elements_at(total, chosen, shares.sizes()).write(shares, ScalarOp::kAdd);
  for (const Tap& tap : taps[chosen.size()]) {
    std::vector<Tap> more = chosen;
    more.push_back(tap);
    spread_shares(total, where(tap.is_inside, shares * tap.weight, 0), taps, more);
  }
}

/// Eager gives the grid's gradient whatever the mask says.
template <int rank>
Arg grid_sample_backward(const Sym& grad, const Sym& x, const Sym& grid, int64_t interpolation,
                         int64_t padding, bool aligns_corners, const Dims& mask) {
  const Sampling sampling = sampling_of(rank, x, grid, interpolation, padding, aligns_corners);
  const Sym wide = incoming(grad, sampling.sizes);
  const auto of_input = [&] {
    const Sym total = wide.like(0).copy(wide.dtype(), Layout::row_major(x.sizes()));
    spread_shares(total, wide, sampling.taps, {});
    return total.to(x.dtype());
  };
  const auto of_grid = [&] {
    std::vector<Sym> parts;
    for (size_t axis = sampling.taps.size(); axis-- > 0;) {
      std::vector<std::vector<Tap>> taps = sampling.taps;
      for (size_t tap = 0; tap < taps[axis].size(); ++tap)
        taps[axis][tap].weight = sampling.slopes[axis][tap];
      parts.push_back(summed(wide * blend(x, taps, {}, sampling.sizes), {1}).unsqueeze(-1));
    }
    return concatenate(parts, rank - 1).copy(grid.dtype(), Layout::row_major(grid.sizes()));
  };
  require(mask.size() == 2, "the output mask needs 2 flags");
  return masked_gradients({mask[0], 1}, {of_input, of_grid});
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
  constexpr std::string_view kBackward =
      "aten::grid_sampler_{0}_backward(Tensor grad_output, Tensor input, Tensor grid, "
      "int interpolation_mode, int padding_mode, bool align_corners, bool[2] output_mask) -> "
      "(Tensor, Tensor)";
  table.add(for_each_name("2d", kBackward), grid_sample_backward<4>);
  table.add(for_each_name("3d", kBackward), grid_sample_backward<5>);
  table.add(
      "aten::affine_grid_generator(Tensor theta, SymInt[] size, bool align_corners) -> Tensor",
      affine_grid);
}

}  // namespace fuseline::ops
