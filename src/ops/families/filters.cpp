#include "ops/families/filters.h"

#include <cmath>
#include <numbers>

#include "ops/families/axes.h"

namespace fuseline::ops {
namespace {

using enum ScalarOp;

/// Eager's choice where it does not antialias.
constexpr double kKeysSlope = -0.75;

/// Keys's cubic up to a distance of 1, and from there to 2, where `slope` is its slope at 1.
Sym near_cubic(const Sym& x, double slope) { return ((slope + 2) * x - (slope + 3)) * x * x + 1; }
Sym far_cubic(const Sym& x, double slope) {
  return ((slope * x - 5 * slope) * x + 8 * slope) * x - 4 * slope;
}

int radius_of(Filter filter) {
  return filter == Filter::kLinear ? 1 : (filter == Filter::kCubic ? 2 : 3);
}

/// The filter of antialiasing, whose cubic is that of the Python Imaging Library.
Sym weight_at(const Sym& distance, Filter filter) {
  const auto sinc = [](const Sym& x) {
    const Sym angle = x * std::numbers::pi;
    return where(equal(x, 0), 1, apply(kSin, {angle}) / angle);
  };
  const auto within_radius = [&] {
    if (filter == Filter::kLinear) return 1 - distance;
    if (filter == Filter::kLanczos) return sinc(distance) * sinc(distance / 3);
    return where(distance < 1, near_cubic(distance, -0.5), far_cubic(distance, -0.5));
  };
  return where(distance < radius_of(filter), within_radius(), 0);
}

/// Eager resamples bytes in fixed point, with as many bits as the largest weight leaves of 16.
DType weight_dtype(const Sym& x) { return is_floating(x.dtype()) ? x.dtype() : DType::kFloat64; }

/// For each output, the sum of the elements at `places` times `weights`. Both are `[outputs,
/// taps]`.
Sym mix(const Sym& x, int64_t dim, const Sym& places, const Sym& weights) {
  const Sym picked = pick(x, dim, places);
  const auto spread = [&](const Sym& factors) {
    return lying_along(factors, dim + 1, picked.rank());
  };
  if (is_floating(x.dtype())) return summed(picked * spread(weights), {dim + 1});

  constexpr int kMostBits = 22;
  const Sym one = x.tracer().literal(1);
  const Sym scales = binary(kShiftLeft, one, x.tracer().iota(kMostBits) + 1).to(weights.dtype());
  const Sym largest = reduce(kLarger, weights, {0, 1}).drop({0, 1});
  const Sym bits = summed((0.5 + largest * scales < 1 << 15).to(DType::kInt64), {0});
  const Sym exact = weights * binary(kShiftLeft, one, bits).to(weights.dtype());
  const Sym whole = (exact + copysign(0.5, exact)).to(DType::kInt32);
  const Sym sum = summed(picked.to(DType::kInt32) * spread(whole), {dim + 1});
  const Sym half = binary(kShiftLeft, one, bits - 1).to(DType::kInt32);
  return clamp(binary(kShiftRight, sum + half, bits.to(DType::kInt32)), 0, UINT8_MAX).to(x.dtype());
}

/// `mix` for bytes, where the weights of taps that meet at a border are added before they are
/// rounded.
Sym mix_bytes(const Sym& x, int64_t dim, const std::vector<Sym>& taps,
              const std::vector<Sym>& shares) {
  const auto side_by_side = [](const std::vector<Sym>& columns) {
    return concatenate(mapped(columns, [](const Sym& column) { return column.unsqueeze(1); }), 1);
  };
  const Sym places = taps[0].unsqueeze(1) + x.tracer().iota(std::ssize(taps));
  const Sym meets = equal(places.unsqueeze(2), side_by_side(taps).unsqueeze(1));
  return mix(x, dim, smaller(places, x.tracer().size(x.size(dim) - 1)),
             summed(where(meets, side_by_side(shares).unsqueeze(1), 0), {2}));
}

}  // namespace

Sym step_of(const Sym& x, int64_t dim, const Stretch& stretch, DType dtype) {
  Tracer& tracer = x.tracer();
  if (!stretch.aligns_corners && stretch.factor.value_or(0) > 0)
    return tracer.literal(Scalar(1 / *stretch.factor).to(dtype));
  const int ends = stretch.aligns_corners ? 1 : 0;
  const Sym gaps = tracer.size(stretch.size - ends).to(dtype);
  return where(equal(gaps, 0), 0, tracer.size(x.size(dim) - ends).to(dtype) / gaps);
}

std::vector<Sym> cubic_weights(const Sym& share) {
  const Sym rest = 1 - share;
  return {far_cubic(share + 1, kKeysSlope), near_cubic(share, kKeysSlope),
          near_cubic(rest, kKeysSlope), far_cubic(rest + 1, kKeysSlope)};
}

std::vector<Sym> cubic_slopes(const Sym& share) {
  const auto near = [](const Sym& x) {
    return (3 * (kKeysSlope + 2) * x - 2 * (kKeysSlope + 3)) * x;
  };
  const auto far = [](const Sym& x) { return ((3 * x - 10) * x + 8) * kKeysSlope; };
  return {far(share + 1), near(share), -near(1 - share), -far(2 - share)};
}

Sym filtered(const Sym& x, int64_t dim, const Stretch& stretch, Filter filter) {
  const bool is_linear = filter == Filter::kLinear;
  if ((is_linear || !is_floating(x.dtype())) && decide_equal(stretch.size, x.size(dim))) return x;
  Tracer& tracer = x.tracer();
  const DType dtype = weight_dtype(x);
  const Sym index = tracer.iota(stretch.size).to(dtype);
  const Sym step = step_of(x, dim, stretch, dtype);
  Sym place = stretch.aligns_corners ? index * step : fma(index + 0.5, step, step.like(-0.5));
  if (is_linear) place = larger(place, 0);
  const Sym last = tracer.size(x.size(dim) - 1);
  const Sym below = smaller(floor(place).to(DType::kInt64), last);
  const Sym share = clamp(place - below.to(dtype), 0, 1);

  std::vector<Sym> taps{below, smaller(below + 1, last)};
  if (!is_linear)
    taps = {larger(below - 1, 0), larger(below, 0), taps[1], smaller(below + 2, last)};
  const std::vector<Sym> weights = is_linear ? std::vector{1 - share, share} : cubic_weights(share);
  if (!is_floating(x.dtype())) return mix_bytes(x, dim, taps, weights);

  const auto term = [&](size_t tap) {
    return pick(x, dim, taps[tap]) * lying_along(weights[tap], dim, x.rank());
  };
  Sym sum = term(0);
  for (size_t tap = 1; tap < taps.size(); ++tap) sum = sum + term(tap);
  return sum;
}

Sym antialiased(const Sym& x, int64_t dim, const Stretch& stretch, Filter filter) {
  if (decide_equal(stretch.size, x.size(dim))) return x;
  Tracer& tracer = x.tracer();
  const DType dtype = weight_dtype(x);
  const Sym step = step_of(x, dim, stretch, dtype);
  const Sym widening = larger(step, 1);
  const Sym support = widening * radius_of(filter);
  const Sym centre = step * (tracer.iota(stretch.size).to(dtype).unsqueeze(1) + 0.5);
  const auto edge = [](const Sym& place) {
    return (place.to(DType::kFloat64) + 0.5).to(DType::kInt64);
  };
  const int64_t size = pin(x.size(dim));
  const Sym first = larger(edge(centre - support), 0);
  const Sym end = smaller(edge(centre + support), Scalar(size));

  const int ends = stretch.aligns_corners ? 1 : 0;
  const double shrinkage =
      !stretch.aligns_corners && stretch.factor.value_or(0) > 0
          ? 1 / *stretch.factor
          : static_cast<double>(size - ends) /
                static_cast<double>(std::max<int64_t>(pin(stretch.size) - ends, 1));
  const double most_taps = 2 * std::ceil(std::max(shrinkage, 1.0) * radius_of(filter)) + 1;
  const Sym places =
      first + tracer.iota(static_cast<int64_t>(std::min(most_taps, static_cast<double>(size))));
  const Sym distance = abs((places.to(dtype) - centre + 0.5) * (1 / widening));
  const Sym weights = where(places < end, weight_at(distance, filter), 0);
  const Sym total = reduce(kAdd, weights, {1});
  return mix(x, dim, smaller(places, end - 1), where(equal(total, 0), weights, weights / total));
}

}  // namespace fuseline::ops
