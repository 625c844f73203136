#include "ops/families/vision/filters.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "ops/families/axes.h"

namespace fuseline::ops {
namespace {

using enum ScalarOp;

/// Eager's choice where it does not antialias.
constexpr double kKeysSlope = -0.75;

/// Keys's cubic up to a distance of 1, and from there to 2, where `slope` is its slope at 1.
Sym near_cubic(const Sym& x, double slope) {
  return fma(fma(x, x.like(slope + 2), x.like(-slope - 3)) * x, x, x.like(1));
}

Sym far_cubic(const Sym& x, double slope) {
  Sym sum = x.like(slope);
  for (const double factor : {-5, 8, -4}) sum = fma(sum, x, x.like(factor * slope));
  return sum;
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

/// The most elements that an antialiasing filter covers, and one for the rounding of its ends.
int64_t count_taps(const IntExpr& size, const Resize& resize, Filter filter) {
  const int64_t width = int64_t{2} * radius_of(filter);
  const int ends = resize.aligns_corners ? 1 : 0;
  const double covered =
      !resize.aligns_corners && resize.factor.value_or(0) > 0
          ? std::ceil(static_cast<double>(width) / resize.factor.value_or(1))
          : static_cast<double>(pin(ceil_div((size - ends) * width, max(resize.size - ends, 1))));
  const auto count =
      static_cast<int64_t>(std::clamp<double>(covered, static_cast<double>(width), INT32_MAX)) + 1;
  return decide_less(size, count) ? pin(size) : count;
}

DType weight_dtype(const Sym& x) { return is_floating(x.dtype()) ? x.dtype() : DType::kFloat64; }

/// For each output, the sum of the elements at `places` times `weights`, in the dtype of those.
/// Both hold a vector for each tap.
Sym weighted_sum(const Sym& x, int64_t dim, const std::vector<Sym>& places,
                 const std::vector<Sym>& weights) {
  const auto term = [&](size_t tap) {
    return pick(x, dim, places[tap]).to(weights[tap].dtype()) *
           lying_along(weights[tap], dim, x.rank());
  };
  Sym sum = term(0);
  for (size_t tap = 1; tap < places.size(); ++tap) sum = sum + term(tap);
  return sum;
}

/// The weighted sum, for places and weights as `[taps, outputs]`. A reduction would gather even
/// where whole rows are read, so it is left to the widest filters.
Sym weighted_sum(const Sym& x, int64_t dim, const Sym& places, const Sym& weights) {
  constexpr int64_t kMostUnrolledTaps = 24;
  const int64_t count = pin(places.size(0));
  if (count > kMostUnrolledTaps) {
    const Sym spread = lying_along(weights, dim + 1, x.rank() + 1);
    return summed(pick(x, dim, places).to(weights.dtype()) * spread, {dim});
  }

  // Picking keeps the weights in a table, and so the sum that normalised them out of this kernel.
  const Dims taps = dims_between(0, count);
  return weighted_sum(
      x, dim, mapped(taps, [&](int64_t tap) { return slice_at(places, 0, tap); }),
      mapped(taps, [&](int64_t tap) { return pick(weights, 0, x.tracer().literal(tap)); }));
}

/// Eager resamples bytes in fixed point, with as many bits as the largest weight leaves of 16.
Sym mix(const Sym& x, int64_t dim, const Sym& places, const Sym& weights) {
  if (is_floating(x.dtype())) return weighted_sum(x, dim, places, weights);
  constexpr int kMostBits = 22;
  const Sym one = x.tracer().literal(1);
  const Sym scales = binary(kShiftLeft, one, x.tracer().iota(kMostBits) + 1).to(weights.dtype());
  const Sym largest = reduce(kLarger, weights, {0, 1}).drop({0, 1});
  const Sym bits = summed((0.5 + largest * scales < 1 << 15).to(DType::kInt64), {0});
  const Sym exact = weights * binary(kShiftLeft, one, bits).to(weights.dtype());
  const Sym whole = (exact + copysign(0.5, exact)).to(DType::kInt32);
  const Sym sum = weighted_sum(x, dim, places, whole);
  const Sym half = binary(kShiftLeft, one, bits - 1).to(DType::kInt32);
  return clamp(binary(kShiftRight, sum + half, bits.to(DType::kInt32)), 0, UINT8_MAX).to(x.dtype());
}

/// `mix` for bytes, where the weights of taps that meet at a border are added before they are
/// rounded.
Sym mix_bytes(const Sym& x, int64_t dim, const std::vector<Sym>& taps,
              const std::vector<Sym>& shares) {
  const auto stacked = [](const std::vector<Sym>& rows) {
    return concatenate(mapped(rows, [](const Sym& row) { return row.unsqueeze(0); }), 0);
  };
  const Sym places = x.tracer().iota(std::ssize(taps)).unsqueeze(1) + taps[0];
  const Sym meets = equal(places.unsqueeze(1), stacked(taps));
  return mix(x, dim, smaller(places, x.tracer().size(x.size(dim) - 1)),
             summed(where(meets, stacked(shares), 0), {1}));
}

}  // namespace

Sym step_of(const Sym& x, int64_t dim, const Resize& resize, DType dtype) {
  Tracer& tracer = x.tracer();
  if (!resize.aligns_corners && resize.factor.value_or(0) > 0)
    return tracer.literal(Scalar(1 / *resize.factor).to(dtype));
  const int ends = resize.aligns_corners ? 1 : 0;
  const Sym gaps = tracer.size(resize.size - ends).to(dtype);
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

Sym filtered(const Sym& x, int64_t dim, const Resize& resize, Filter filter) {
  const bool is_linear = filter == Filter::kLinear;
  if ((is_linear || !is_floating(x.dtype())) && decide_equal(resize.size, x.size(dim))) return x;
  Tracer& tracer = x.tracer();
  const DType dtype = weight_dtype(x);
  const Sym index = tracer.iota(resize.size).to(dtype);
  const Sym step = step_of(x, dim, resize, dtype);
  Sym place = resize.aligns_corners ? index * step : fma(index + 0.5, step, step.like(-0.5));
  if (is_linear) place = larger(place, 0);
  const Sym last = tracer.size(x.size(dim) - 1);
  const Sym below = smaller(floor(place).to(DType::kInt64), last);
  const Sym share = clamp(place - below.to(dtype), 0, 1);

  std::vector<Sym> taps{below, smaller(below + 1, last)};
  if (!is_linear)
    taps = {larger(below - 1, 0), larger(below, 0), taps[1], smaller(below + 2, last)};
  const std::vector<Sym> weights = is_linear ? std::vector{1 - share, share} : cubic_weights(share);
  return is_floating(x.dtype()) ? weighted_sum(x, dim, taps, weights)
                                : mix_bytes(x, dim, taps, weights);
}

Sym antialiased(const Sym& x, int64_t dim, const Resize& resize, Filter filter) {
  if (decide_equal(resize.size, x.size(dim))) return x;
  Tracer& tracer = x.tracer();
  const DType dtype = weight_dtype(x);
  const Sym step = step_of(x, dim, resize, dtype);
  const Sym widening = larger(step, 1);
  const Sym support = widening * radius_of(filter);
  const Sym centre = step * (tracer.iota(resize.size).to(dtype) + 0.5);
  const auto edge = [](const Sym& place) {
    return (place.to(DType::kFloat64) + 0.5).to(DType::kInt64);
  };
  const Sym first = larger(edge(centre - support), 0);
  const Sym end = smaller(edge(centre + support), tracer.size(x.size(dim)));
  const Sym places = first + tracer.iota(count_taps(x.size(dim), resize, filter)).unsqueeze(1);
  const Sym inside = smaller(places, end - 1);
  const Sym weight = weight_at(abs((inside.to(dtype) - centre + 0.5) * (1 / widening)), filter);

  // The taps past the end repeat the last element. Floats share its weight among them, since 0
  // times an infinity would be NaN.
  const Sym repeats = first + tracer.size(places.size(0) + 1) - end;
  const Sym weights =
      is_floating(x.dtype())
          ? where(places < end - 1, weight, where(first < end, weight / repeats.to(dtype), 0))
          : where(places < end, weight, 0);
  const Sym total = reduce(kAdd, weights, {0});
  const Sym result = mix(x, dim, inside, where(equal(total, 0), weights, weights / total));

  // A factor that is too small for the output's size puts the last windows past the input.
  const bool suits_factor =
      resize.size.is_constant() && x.size(dim).is_constant() &&
      static_cast<double>(pin(resize.size)) <=
          static_cast<double>(pin(x.size(dim))) * resize.factor.value_or(INFINITY);
  if (!resize.factor || suits_factor) return result;
  return where(lying_along(first < end, dim, x.rank()), result, 0);
}

}  // namespace fuseline::ops
