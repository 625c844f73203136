// `interpolate`, a dimension at a time.

#include <cmath>

#include "ops/real.h"
#include "ops/table.h"

namespace fuseline::ops {
namespace {

enum class Mode : uint8_t { kNearest, kNearestExact, kLinear };

/// What becomes of one dimension.
struct Stretch {
  IntExpr size;
  std::optional<double> factor;
};

/// The distance in the input between neighbours in the output, as eager computes it in `dtype`.
Sym step_of(const Sym& x, int64_t dim, const Stretch& stretch, bool aligns_corners, DType dtype) {
  Tracer& tracer = x.tracer();
  if (!aligns_corners && stretch.factor.value_or(0) > 0)
    return tracer.literal(Scalar(1 / *stretch.factor).to(dtype));
  const int ends = aligns_corners ? 1 : 0;
  return tracer.size(x.size(dim) - ends).to(dtype) /
         larger(tracer.size(stretch.size - ends), 1).to(dtype);
}

Sym nearest(const Sym& x, int64_t dim, const Stretch& stretch, bool is_exact) {
  // With a power of two as the factor, no rounding can move an element.
  for (int64_t times = 1; times <= 16; times *= 2) {
    const auto factor = static_cast<double>(times);
    if (stretch.size == x.size(dim) * times && stretch.factor.value_or(factor) == factor)
      return times == 1 ? x : repeat_interleave(x, times, dim);
  }
  Tracer& tracer = x.tracer();
  const Sym index = tracer.iota(stretch.size).to(DType::kFloat32);
  const Sym place =
      (is_exact ? index + 0.5 : index) * step_of(x, dim, stretch, false, DType::kFloat32);
  return pick(x, dim, smaller(place.to(DType::kInt64), tracer.size(x.size(dim) - 1)));
}

Sym linear(const Sym& x, int64_t dim, const Stretch& stretch, bool aligns_corners) {
  if (decide_equal(stretch.size, x.size(dim))) return x;
  Tracer& tracer = x.tracer();
  const Sym index = tracer.iota(stretch.size).to(x.dtype());
  const Sym step = step_of(x, dim, stretch, aligns_corners, x.dtype());
  const Sym place =
      aligns_corners ? index * step : larger(fma(index + 0.5, step, step.like(-0.5)), 0);
  const Sym last = tracer.size(x.size(dim) - 1);
  const Sym below = smaller(place.to(DType::kInt64), last);
  Sym share = clamp(place - below.to(x.dtype()), 0, 1);
  for (int64_t later = dim + 1; later < x.rank(); ++later) share = share.unsqueeze(-1);
  return pick(x, dim, below) * (1 - share) + pick(x, dim, smaller(below + 1, last)) * share;
}

Sym resample(const Sym& x, const std::vector<Stretch>& stretches, Mode mode, bool aligns_corners) {
  require(x.rank() == std::ssize(stretches) + 2, "the input needs {} dimensions",
          stretches.size() + 2);
  if (!is_floating(x.dtype())) {
    require(x.dtype() == DType::kUInt8, "it is not defined for {}", name_of(x.dtype()));
    require<Unsupported>(mode != Mode::kLinear, "linear interpolation of uint8 is not supported");
  }
  Sym result = mode == Mode::kLinear ? x.widened() : x;
  for (int64_t dim = x.rank() - 1; dim >= 2; --dim) {
    const Stretch& stretch = stretches[dim - 2];
    require(decide_less(0, stretch.size) && decide_less(0, x.size(dim)),
            "the input's and the output's sizes must be positive");
    result = mode == Mode::kLinear ? linear(result, dim, stretch, aligns_corners)
                                   : nearest(result, dim, stretch, mode == Mode::kNearestExact);
  }
  return result.copy(x.dtype(), suggested_layout({x}, result.sizes()));
}

/// The form that takes the output's sizes, and a factor for each dimension at the end.
template <Mode mode, int count>
Sym to_sizes(Invocation& call, const Sym& x, const Shape& sizes) {
  require(sizes.size() == count, "it needs {} output sizes", count);
  std::vector<Stretch> stretches;
  for (int dim = 0; dim < count; ++dim) {
    const Arg& factor = call.arguments.end()[dim - count];
    stretches.push_back({sizes[dim]});
    if (!factor.is<None>()) stretches.back().factor = factor.number().real();
  }
  return resample(x, stretches, mode, mode == Mode::kLinear && call.arguments[2].integer() != 0);
}

/// The form that takes a list of sizes, or one of factors at the end.
template <Mode mode, int count>
Sym to_sizes_or_by_factors(Invocation& call, const Sym& x, const std::optional<Shape>& sizes) {
  const Arg& factors = call.arguments.back();
  require(sizes.has_value() == factors.is<None>(), "it needs either sizes or factors");
  require((sizes ? sizes->size() : factors.items().size()) == count && x.rank() == count + 2,
          "it needs {} sizes or factors, and an input of {} dimensions", count, count + 2);
  std::vector<Stretch> stretches;
  for (int dim = 0; dim < count; ++dim) {
    if (sizes) {
      stretches.push_back({(*sizes)[dim]});
      continue;
    }
    const double factor = factors.items()[dim].number().real();
    require(factor > 0 && factor <= INT32_MAX, "a factor must be positive, and at most {}",
            INT32_MAX);
    const IntExpr& size = x.sizes()[dim + 2];
    stretches.push_back({factor == std::floor(factor)
                             ? size * static_cast<int64_t>(factor)
                             : rounded(real_arithmetic(x.tracer(), ScalarOp::kMul, {size, factor}),
                                       Rounding::kDown),
                         factor});
  }
  return resample(x, stretches, mode, mode == Mode::kLinear && call.arguments[2].integer() != 0);
}

template <Mode mode, int count>
void add_mode(Table& table, std::string_view name) {
  constexpr std::string_view kFactors[] = {
      "float? scales=None", "float? scales_h=None, float? scales_w=None",
      "float? scales_d=None, float? scales_h=None, float? scales_w=None"};
  const std::string_view corners = mode == Mode::kLinear ? "bool align_corners, " : "";
  table.add(fmt::format("aten::{0}{1}d(Tensor self, SymInt[{1}] output_size, {2}{3}) -> Tensor",
                        name, count, corners, kFactors[count - 1]),
            to_sizes<mode, count>);
  table.add(fmt::format("aten::{}{}d.vec(Tensor input, SymInt[]? output_size, "
                        "{}float[]? scale_factors) -> Tensor",
                        name, count, corners),
            to_sizes_or_by_factors<mode, count>);
}

template <int count>
void add_for_dimensions(Table& table, std::string_view linear_name) {
  add_mode<Mode::kNearest, count>(table, "upsample_nearest");
  add_mode<Mode::kNearestExact, count>(table, "_upsample_nearest_exact");
  add_mode<Mode::kLinear, count>(table, linear_name);
}

}  // namespace

void add_resampling(Table& table) {
  add_for_dimensions<1>(table, "upsample_linear");
  add_for_dimensions<2>(table, "upsample_bilinear");
  add_for_dimensions<3>(table, "upsample_trilinear");
}

}  // namespace fuseline::ops
