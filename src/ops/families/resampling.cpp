// `interpolate`, a dimension at a time.

#include <algorithm>
#include <cmath>

#include "ops/compose.h"
#include "ops/families/axes.h"
#include "ops/families/filters.h"
#include "ops/real.h"

namespace fuseline::ops {
namespace {

using enum Filter;

Sym nearest(const Sym& x, int64_t dim, const Stretch& stretch, bool is_exact) {
  // With a power of two as the factor, no rounding can move an element.
  for (int64_t times = 1; times <= 16; times *= 2) {
    const auto factor = static_cast<double>(times);
    if (stretch.size == x.size(dim) * times && stretch.factor.value_or(factor) == factor)
      return times == 1 ? x : repeat_interleave(x, times, dim);
  }
  Tracer& tracer = x.tracer();
  const Sym index = tracer.iota(stretch.size).to(DType::kFloat32);
  const Sym place = (is_exact ? index + 0.5 : index) * step_of(x, dim, stretch, DType::kFloat32);
  return pick(x, dim, smaller(place.to(DType::kInt64), tracer.size(x.size(dim) - 1)));
}

struct Mode {
  Filter filter;
  bool antialiases = false;

  constexpr bool blends() const { return filter >= kLinear; }
};

/// The forms that blend have `align_corners` as their third argument.
Sym resample(const Invocation& call, const Sym& x, std::vector<Stretch> stretches, Mode mode) {
  require(x.rank() == std::ssize(stretches) + 2, "the input needs {} dimensions",
          stretches.size() + 2);
  require(
      is_floating(x.dtype()) || (x.dtype() == DType::kUInt8 && (!mode.blends() || x.rank() == 4)),
      "it is not defined for {}", name_of(x.dtype()));
  Sym result = mode.blends() ? x.widened() : x;
  // The pass along the rows must gather, so it comes where there are the fewest of those. Bytes are
  // rounded after each pass, and keep eager's order.
  Dims order = dims_between(2, x.rank());
  const bool shrinks = estimate(stretches[0].size) < estimate(x.size(2));
  if (!shrinks || !is_floating(x.dtype())) std::ranges::reverse(order);
  for (const int64_t dim : order) {
    Stretch& stretch = stretches[dim - 2];
    require(decide_less(0, stretch.size) && decide_less(0, x.size(dim)),
            "the input's and the output's sizes must be positive");
    stretch.aligns_corners = mode.blends() && call.arguments[2].integer() != 0;
    result = mode.blends()
                 ? (mode.antialiases ? antialiased : filtered)(result, dim, stretch, mode.filter)
                 : nearest(result, dim, stretch, mode.filter == kNearestExact);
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
  return resample(call, x, stretches, mode);
}

Stretch by_factor(const Sym& x, int64_t dim, const Arg& given) {
  const double factor = given.number().real();
  require(factor > 0 && factor <= INT32_MAX, "a factor must be positive, and at most {}",
          INT32_MAX);
  const IntExpr size = x.size(dim);
  return {
      factor == std::floor(factor)
          ? size * static_cast<int64_t>(factor)
          : rounded(real_arithmetic(x.tracer(), ScalarOp::kMul, {size, factor}), Rounding::kDown),
      factor};
}

/// The form that takes a list of sizes, or one of factors at the end.
template <Mode mode, int count>
Sym to_sizes_or_by_factors(Invocation& call, const Sym& x, const std::optional<Shape>& sizes) {
  const Arg& factors = call.arguments.back();
  require(sizes.has_value() == factors.is<None>(), "it needs either sizes or factors");
  require((sizes ? sizes->size() : factors.items().size()) == count && x.rank() == count + 2,
          "it needs {} sizes or factors, and an input of {} dimensions", count, count + 2);
  std::vector<Stretch> stretches;
  for (int dim = 0; dim < count; ++dim)
    stretches.push_back(sizes ? Stretch{(*sizes)[dim]}
                              : by_factor(x, dim + 2, factors.items()[dim]));
  return resample(call, x, stretches, mode);
}

/// `interpolate` as TorchScript from old releases has it. That follows a factor only if it is told
/// not to recompute it from the sizes.
Sym interpolate(const Sym& x, const Arg& size, const Arg& factor, const std::string& mode,
                std::optional<bool> aligns_corners, std::optional<bool> recomputes) {
  const int64_t count = x.rank() - 2;
  require(count > 0 && size.is<None>() != factor.is<None>(),
          "it needs an input of at least three dimensions, and either sizes or factors");
  const Arg& given = factor.is<None>() ? size : factor;
  const std::vector<Arg> each = given.is_sequence() ? given.items() : std::vector(count, given);
  require(std::ssize(each) == count, "it needs {} sizes or factors", count);

  std::vector<Arg> sizes = each;
  std::vector<Arg> factors(count);
  for (int64_t dim = 0; dim < count && !factor.is<None>(); ++dim) {
    sizes[dim] = by_factor(x, dim + 2, each[dim]).size;
    if (!recomputes.value_or(true)) factors[dim] = each[dim];
  }

  std::vector<Arg> arguments{x, Arg::list(sizes)};
  const bool blends = mode != "nearest" && mode != "nearest-exact" && mode != "area";
  require(blends || !aligns_corners, "the mode '{}' cannot align corners", mode);
  if (mode == "area")
    return call_aten(x.tracer(), fmt::format("adaptive_avg_pool{}d", count), arguments).tensor();
  if (blends) arguments.emplace_back(aligns_corners.value_or(false));
  append(arguments, factors);
  const std::string name = mode == "nearest-exact" ? "_upsample_nearest_exact" : "upsample_" + mode;
  return call_aten(x.tracer(), fmt::format("{}{}d", name, count), arguments).tensor();
}

void add_old_forms(Table& table) {
  // Each takes one size or a list, and some also one factor or a list.
  const auto schemas = [](std::string_view name, std::string_view factor, bool lists_factors,
                          std::string_view rest) {
    const auto form = [&](std::string_view overload, std::string_view sizes,
                          std::string_view factors) {
      return fmt::format(
          "aten::{}{}(Tensor input, int{}? size=None, {}{}? scale_factor=None{}) -> Tensor ", name,
          overload, sizes, factor, factors, rest);
    };
    const std::string text = form("", "", "") + form(".size_list", "[]", "");
    return lists_factors
               ? text + form(".scale_list", "", "[]") + form(".size_list_scale_list", "[]", "[]")
               : text;
  };
  const std::string mode = ", str mode='nearest', bool? align_corners=None";
  table.add(schemas("__interpolate", "float", true,
                    mode + ", bool? recompute_scale_factor=None, bool antialias=False"),
            interpolate);
  table.add(
      schemas("__upsample", "int", false, mode),
      [](const Sym& x, const Arg& size, const Arg& factor, const std::string& name,
         std::optional<bool> aligns) { return interpolate(x, size, factor, name, aligns, {}); });
  table.add(schemas("__upsample_nearest", "int", false, ""),
            [](const Sym& x, const Arg& size, const Arg& factor) {
              return interpolate(x, size, factor, "nearest", {}, {});
            });
  table.add(schemas("__upsample_bilinear", "int", true, ""),
            [](const Sym& x, const Arg& size, const Arg& factor) {
              return interpolate(x, size, factor, "bilinear", true, {});
            });
}

template <Mode mode, int count>
void add_mode(Table& table, std::string_view name) {
  constexpr std::string_view kFactors[] = {
      "float? scales=None", "float? scales_h=None, float? scales_w=None",
      "float? scales_d=None, float? scales_h=None, float? scales_w=None"};
  const std::string_view corners = mode.blends() ? "bool align_corners, " : "";
  table.add(fmt::format("aten::{}(Tensor self, SymInt[{}] output_size, {}{}) -> Tensor", name,
                        count, corners, kFactors[count - 1]),
            to_sizes<mode, count>);
  table.add(fmt::format("aten::{}.vec(Tensor input, SymInt[]? output_size, "
                        "{}float[]? scale_factors) -> Tensor",
                        name, corners),
            to_sizes_or_by_factors<mode, count>);
}

template <int count>
void add_for_dimensions(Table& table, std::string_view linear_name) {
  add_mode<Mode{kNearest}, count>(table, fmt::format("upsample_nearest{}d", count));
  add_mode<Mode{kNearestExact}, count>(table, fmt::format("_upsample_nearest_exact{}d", count));
  add_mode<Mode{kLinear}, count>(table, linear_name);
}

}  // namespace

void add_resampling(Table& table) {
  add_for_dimensions<1>(table, "upsample_linear1d");
  add_for_dimensions<2>(table, "upsample_bilinear2d");
  add_for_dimensions<3>(table, "upsample_trilinear3d");
  add_mode<Mode{kCubic}, 2>(table, "upsample_bicubic2d");
  add_mode<Mode{kLinear, true}, 2>(table, "_upsample_bilinear2d_aa");
  add_mode<Mode{kCubic, true}, 2>(table, "_upsample_bicubic2d_aa");
  add_mode<Mode{kLanczos, true}, 2>(table, "_upsample_lanczos2d_aa");
  add_old_forms(table);
}

}  // namespace fuseline::ops
