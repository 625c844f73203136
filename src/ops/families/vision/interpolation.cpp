// `interpolate`, a dimension at a time.

#include <algorithm>
#include <cmath>

#include "ops/compose.h"
#include "ops/families/axes.h"
#include "ops/families/checks.h"
#include "ops/families/gradients/gradients.h"
#include "ops/families/vision/filters.h"
#include "ops/real.h"

namespace fuseline::ops {
namespace {

using enum Filter;

/// The factor of `resize`, if it is a small power of two. Then no rounding can move an element.
std::optional<int64_t> repeats_of(const IntExpr& size, const Resize& resize) {
  for (int64_t times = 1; times <= 16; times *= 2) {
    const auto factor = static_cast<double>(times);
    if (resize.size == size * times && resize.factor.value_or(factor) == factor) return times;
  }
  return std::nullopt;
}

/// Whether eager takes its kernel that copies all channels of a place at once, and not its general
/// one. The two pick different elements. The answer is a tensor, so that it needs no guard.
Sym copies_channels(const Sym& x, const std::vector<Resize>& resizes) {
  constexpr int kMostFewChannels = 3;
  constexpr int kLargestHalfPerimeter = 128;
  Tracer& tracer = x.tracer();
  const bool is_channels_last =
      x.rank() > 3 && x.layout().dense_order() == Layout::channels_last(x.sizes()).dense_order();
  const Sym has_many =
      tracer.literal(is_channels_last) & (tracer.size(x.size(1)) > kMostFewChannels);
  if (x.rank() != 4) return has_many;
  return has_many | (tracer.size(resizes[0].size + resizes[1].size) <= kLargestHalfPerimeter);
}

/// For each output along `dim`, the position of the element of `x` that is nearest to it.
///
/// Where the bool `by_channels` holds, a place is computed in float32, and unless it `is_exact` a
/// size that stays or doubles overrules the factor. Elsewhere it is computed as `x` would be.
Sym nearest_places(const Sym& x, int64_t dim, const Resize& resize, bool is_exact,
                   const Sym& by_channels) {
  Tracer& tracer = x.tracer();
  const auto places_in = [&](DType dtype) {
    Sym step = step_of(x, dim, resize, dtype);
    for (const int times : {1, 2}) {
      if (is_exact || !resize.factor) break;
      const Sym is_multiple = equal(tracer.size(resize.size - x.size(dim) * times), 0);
      step = where(by_channels & is_multiple, 1.0 / times, step);
    }
    const Sym index = tracer.iota(resize.size).to(dtype);
    return ((is_exact ? index + 0.5 : index) * step).to(DType::kFloat32);
  };
  Sym place = places_in(DType::kFloat32);
  if (x.dtype() == DType::kFloat64) place = where(by_channels, place, places_in(x.dtype()));
  return smaller(place.to(DType::kInt64), tracer.size(x.size(dim) - 1));
}

Sym nearest(const Sym& x, int64_t dim, const Resize& resize, bool is_exact,
            const Sym& by_channels) {
  if (const std::optional<int64_t> times = repeats_of(x.size(dim), resize))
    return times == 1 ? x : repeat_interleave(x, *times, dim);
  return pick(x, dim, nearest_places(x, dim, resize, is_exact, by_channels));
}

struct Mode {
  Filter filter;
  bool antialiases = false;

  constexpr bool blends() const { return filter >= kLinear; }
};

bool has_kernel(const Sym& x, Mode mode) {
  if (x.dtype() == DType::kUInt8) return !mode.blends() || x.rank() == 4;
  return is_floating(x.dtype()) && !(mode.antialiases && is_half(x.dtype()));
}

Sym resample_along(const Sym& x, int64_t dim, const Resize& resize, Mode mode) {
  constexpr int64_t kManyChannels = 16;
  const auto filter = mode.antialiases ? antialiased : filtered;
  if (is_floating(x.dtype()) || x.rank() != 4 || dim != 3 || resize.size == x.size(dim) ||
      estimate(x.layout().strides[dim]) >= kManyChannels)
    return filter(x, dim, resize, mode.filter);

  // No instruction gathers bytes. In the transposed image, the filter reads whole rows.
  const Layout wanted = suggested_layout({x}, ending_in(x, 1, {resize.size}));
  const bool is_planar = x.layout().strides[dim] == 1;
  const Sym turned = x.permute(is_planar ? Dims{0, 1, 3, 2} : Dims{0, 3, 1, 2}).contiguous();
  return filter(turned, is_planar ? 2 : 1, resize, mode.filter)
      .permute(is_planar ? Dims{0, 1, 3, 2} : Dims{0, 2, 3, 1})
      .copy(x.dtype(), wanted);
}

/// The forms that blend have `align_corners` as their third argument.
Sym resample(const Invocation& call, const Sym& x, std::vector<Resize> resizes, Mode mode) {
  require(x.rank() == std::ssize(resizes) + 2, "the input needs {} dimensions", resizes.size() + 2);
  require(!decide_equal(x.size(1), 0), "the input needs at least one channel");
  Sym result = mode.blends() ? x.widened() : x;
  // The pass along the rows must gather, so it comes where there are the fewest of those. Bytes are
  // rounded after each pass, and keep eager's order.
  Dims order = dims_between(2, x.rank());
  const bool shrinks = estimate(resizes[0].size) < estimate(x.size(2));
  if (!shrinks || !is_floating(x.dtype())) std::ranges::reverse(order);
  for (const int64_t dim : order) {
    Resize& resize = resizes[dim - 2];
    require(decide_less(0, resize.size) && decide_less(0, x.size(dim)),
            "the input's and the output's sizes must be positive");
    // Antialiasing looks at the dtype only where it changes a size.
    require_kernel(
        has_kernel(x, mode) || (mode.antialiases && decide_equal(resize.size, x.size(dim))),
        x.dtype());
    resize.aligns_corners = mode.blends() && call.arguments[2].integer() != 0;
    result = mode.blends() ? resample_along(result, dim, resize, mode)
                           : nearest(result, dim, resize, mode.filter == kNearestExact,
                                     copies_channels(x, resizes));
  }
  return result.copy(x.dtype(), suggested_layout({x}, result.sizes()));
}

/// The output's sizes, each with its factor from the end of the call's arguments.
std::vector<Resize> resizes_of(const Invocation& call, const Shape& sizes, int count) {
  require(std::ssize(sizes) == count, "it needs {} output sizes", count);
  std::vector<Resize> resizes;
  for (int dim = 0; dim < count; ++dim) {
    const Arg& factor = call.arguments.end()[dim - count];
    resizes.push_back({sizes[dim]});
    if (!factor.is<None>()) resizes.back().factor = factor.number().real();
  }
  return resizes;
}

template <Mode mode, int count>
Sym to_sizes(Invocation& call, const Sym& x, const Shape& sizes) {
  return resample(call, x, resizes_of(call, sizes, count), mode);
}

/// Whichever kernel eager took on the way forward, it goes back by the places of the one that
/// copies channels.
template <Mode mode, int count>
Sym nearest_gradient(Invocation& call, const Sym& grad, const Shape& sizes, const Shape& input) {
  const std::vector<Resize> resizes = resizes_of(call, sizes, count);
  require(input.size() == count + 2, "it needs {} input sizes", count + 2);
  Shape expected{input[0], input[1]};
  append(expected, sizes);
  Sym result = incoming(grad, expected);

  const Sym x = call.tracer.literal(Scalar(0).to(DType::kFloat32)).expand(input);
  for (int64_t dim = 2; dim < x.rank(); ++dim) {
    const Resize& resize = resizes[dim - 2];
    require(decide_less(0, resize.size) && decide_less(0, input[dim]),
            "the input's and the output's sizes must be positive");
    if (const std::optional<int64_t> times = repeats_of(input[dim], resize)) {
      result = summed(aten("unflatten", result, dim, Shape{input[dim], *times}), {dim + 1});
      continue;
    }
    const Sym places =
        nearest_places(x, dim, resize, mode.filter == kNearestExact, call.tracer.literal(true));
    result = scattered(result, dim, lying_along(places, dim, x.rank()), input[dim]);
  }
  return result.copy(grad.dtype(), suggested_layout({grad}, input));
}

Resize by_factor(const Sym& x, int64_t dim, const Arg& given) {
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
  std::vector<Resize> resizes;
  for (int dim = 0; dim < count; ++dim)
    resizes.push_back(sizes ? Resize{(*sizes)[dim]} : by_factor(x, dim + 2, factors.items()[dim]));
  return resample(call, x, resizes, mode);
}

/// `interpolate` as TorchScript from old releases has it. That follows a factor only if it is told
/// not to recompute it from the sizes.
Sym interpolate(const Sym& x, const Arg& size, const Arg& factor, const std::string& mode,
                std::optional<bool> aligns_corners, std::optional<bool> recomputes,
                bool antialiases) {
  require(!antialiases, "this form of interpolate cannot antialias");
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
  table.add(schemas("__upsample", "int", false, mode),
            [](const Sym& x, const Arg& size, const Arg& factor, const std::string& name,
               std::optional<bool> aligns) {
              return interpolate(x, size, factor, name, aligns, {}, false);
            });
  table.add(schemas("__upsample_nearest", "int", false, ""),
            [](const Sym& x, const Arg& size, const Arg& factor) {
              return interpolate(x, size, factor, "nearest", {}, {}, false);
            });
  table.add(schemas("__upsample_bilinear", "int", true, ""),
            [](const Sym& x, const Arg& size, const Arg& factor) {
              return interpolate(x, size, factor, "bilinear", true, {}, false);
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
  if constexpr (!mode.blends()) {
    table.add(fmt::format("aten::{}_backward(Tensor grad_output, SymInt[{}] output_size, "
                          "SymInt[{}] input_size, {}) -> Tensor",
                          name, count, count + 2, kFactors[count - 1]),
              nearest_gradient<mode, count>);
  }
}

template <int count>
void add_resamplings_in(Table& table, std::string_view linear_name) {
  add_mode<Mode{kNearest}, count>(table, fmt::format("upsample_nearest{}d", count));
  add_mode<Mode{kNearestExact}, count>(table, fmt::format("_upsample_nearest_exact{}d", count));
  add_mode<Mode{kLinear}, count>(table, linear_name);
}

}  // namespace

void add_interpolation(Table& table) {
  add_resamplings_in<1>(table, "upsample_linear1d");
  add_resamplings_in<2>(table, "upsample_bilinear2d");
  add_resamplings_in<3>(table, "upsample_trilinear3d");
  add_mode<Mode{kCubic}, 2>(table, "upsample_bicubic2d");
  add_mode<Mode{kLinear, true}, 2>(table, "_upsample_bilinear2d_aa");
  add_mode<Mode{kCubic, true}, 2>(table, "_upsample_bicubic2d_aa");
  add_mode<Mode{kLanczos, true}, 2>(table, "_upsample_lanczos2d_aa");
  add_old_forms(table);
}

}  // namespace fuseline::ops
