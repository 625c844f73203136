// Distributions that are derived from the uniform and the normal one, and draws of positions.

#include <cmath>
#include <numbers>

#include "ops/compose.h"
#include "ops/families/checks.h"
#include "ops/families/creation/factories.h"

namespace fuseline::ops {
namespace {

using enum ScalarOp;

/// A draw of `name`, which is `rand` or `randn`, in the dtype that `x` is computed in.
Sym draw(std::string_view name, const Sym& x) {
  require(is_floating(x.dtype()), "it needs a floating-point dtype, not {}", name_of(x.dtype()));
  return call_aten(x.tracer(), name,
                   {as_argument(x.sizes()), as_argument(computation_dtype(x.dtype()))})
      .tensor();
}

/// An exponential draw that is never 0 or infinite, so that it can be a divisor.
Sym standard_exponential(const Sym& x) {
  const double half_a_step = x.dtype() == DType::kFloat64 ? 0x1p-54 : 0x1p-25;
  return -log1p(-larger(draw("rand", x), half_a_step));
}

Sym uniform_like(const Sym& x, double low, double high) {
  require(low <= high, "the lower bound is above the upper one");
  require(
      !is_floating(x.dtype()) || std::max({-low, high, high - low}) <= largest_finite(x.dtype()),
      "the bounds, and their distance, must be finite in {}", name_of(x.dtype()));
  // A 16-bit float is drawn as such, since rounding could reach the upper bound.
  return aten("rand_like", x).widened() * (high - low) + low;
}

Sym normal_like(const Sym& x, double mean, double deviation) {
  require(deviation >= 0, "the standard deviation is negative");
  return draw("randn", x) * deviation + mean;
}

Sym exponential(const Sym& x, double rate) {
  require(rate > 0, "the rate must be positive");
  return standard_exponential(x) / rate;
}

Sym log_normal(const Sym& x, double mean, double deviation) {
  require(deviation > 0, "the standard deviation must be positive");
  return exp(normal_like(x, mean, deviation));
}

Sym cauchy(const Sym& x, double median, double scale) {
  require(scale > 0, "sigma must be positive");
  return apply(kTan, {(draw("rand", x) - 0.5) * std::numbers::pi}) * scale + median;
}

Sym geometric(const Sym& x, double probability) {
  require(probability > 0 && probability < 1, "the probability must be between 0 and 1");
  require_kernel(x.dtype() != DType::kBool, x.dtype());
  return apply(kCeil, {standard_exponential(x.to(DType::kFloat64)) / -std::log1p(-probability)});
}

/// Declares `in_place`, which fills a tensor, and `functional`, which returns one like it.
template <auto distribution, class... Parameters>
void add_fill(Table& table, std::string_view in_place, std::string_view functional,
              std::string_view parameters) {
  constexpr std::string_view kSchema =
      "aten::{0}({1} self, {2}, *, Generator? generator=None) -> {1}";
  table.add(
      fmt::format(fmt::runtime(kSchema), in_place, "Tensor(a!)", parameters),
      [](const Sym& x, Parameters... given) { return write(x, distribution(x, given...)); },
      kRandom);
  table.add(
      fmt::format(fmt::runtime(kSchema), functional, "Tensor", parameters),
      [](const Sym& x, Parameters... given) {
        return distribution(x, given...).copy(x.dtype(), preserved_layout(x.layout()));
      },
      kRandom);
}

/// Normal numbers whose means or deviations are tensors.
Sym normal_around(Tracer& tracer, const Arg& mean, const Arg& deviation) {
  const DType dtype = (mean.is<Sym>() ? mean : deviation).tensor().dtype();
  const Sym centre = mean.as_tensor(tracer).to(computation_dtype(dtype));
  const Sym spread = deviation.as_tensor(tracer).to(centre.dtype());
  const Layout layout = Layout::row_major(broadcast_sizes(centre.sizes(), spread.sizes()));
  const Sym scale = within(spread, 0, INFINITY, "a standard deviation is negative");
  return (draw("randn", centre.expand(layout.sizes)) * scale + centre).copy(dtype, layout);
}

/// The order of random keys, which have so many bits that they hardly ever tie.
Sym randperm(Tracer& tracer, const IntExpr& count, FactoryOptions options) {
  const DType dtype = options.dtype.value_or(DType::kInt64);
  require(dtype != DType::kBool, "it is not defined for bool");
  const Sym keys = draw("rand", tracer.literal(0.0).expand({count}));
  return aten("argsort", keys).to(dtype);
}

Sym multinomial(const Sym& given, const IntExpr& count, bool replaces) {
  require(is_floating(given.dtype()) && (given.rank() == 1 || given.rank() == 2),
          "the weights must be a vector or a matrix of floats");
  require(decide_less(0, count) && decide_less(0, given.size(-1)),
          "it needs weights, and at least one sample");
  require(replaces || !decide_less(given.size(-1), count),
          "without replacement there are at most {} samples", given.size(-1).str());

  const Dims row{given.rank() - 1};
  const Sym weights = given.widened();
  const Sym most = reduce(kMaximum, weights, row);
  const Sym is_valid = (reduce(kMinimum, weights, row) >= 0) & (most > 0) & (most < INFINITY);
  const auto if_valid = [&](const Sym& places) {
    return checked(places, !is_valid, "the weights must be finite, not negative, and not all zero")
        .contiguous();
  };
  if (!replaces) {
    // The largest ratios of a weight to an exponential draw are a sample without replacement.
    const Sym speeds = weights / most / standard_exponential(weights);
    return if_valid(aten_results("topk", speeds, count)[1]);
  }

  const Sym sums = aten("cumsum", weights, -1, DType::kFloat64);
  const Sym total = sums.narrow(-1, sums.size(-1) - 1, 1);
  Shape sizes = weights.sizes();
  sizes.back() = count;
  const Sym points = (1 - draw("rand", total.expand(sizes))) * total;
  return if_valid(aten("searchsorted", sums, points));
}

}  // namespace

void add_distributions(Table& table) {
  add_fill<uniform_like, double, double>(table, "uniform_", "uniform",
                                         "float from=0., float to=1.");
  add_fill<normal_like, double, double>(table, "normal_", "normal_functional",
                                        "float mean=0., float std=1.");
  add_fill<exponential, double>(table, "exponential_", "exponential", "float lambd=1.");
  add_fill<log_normal, double, double>(table, "log_normal_", "log_normal",
                                       "float mean=1., float std=2.");
  add_fill<cauchy, double, double>(table, "cauchy_", "cauchy", "float median=0., float sigma=1.");
  add_fill<geometric, double>(table, "geometric_", "geometric", "float p");

  table.add(fmt::format("aten::normal.Tensor_float(Tensor mean, float std=1., {0} "
                        "aten::normal.float_Tensor(float mean, Tensor std, {0} "
                        "aten::normal.Tensor_Tensor(Tensor mean, Tensor std, {0}",
                        "*, Generator? generator=None) -> Tensor"),
            normal_around, kRandom);
  table.add(
      "aten::normal.float_float(float mean, float std, SymInt[] size, *, Generator? "
      "generator=None, "
      "ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None) -> "
      "Tensor",
      [](Tracer& tracer, double mean, double deviation, const Shape& sizes, const Arg&,
         FactoryOptions options) {
        const Sym like = tracer.literal(Scalar(0).to(options.dtype.value_or(tracer.default_float)));
        return normal_like(like.expand(sizes), mean, deviation).to(like.dtype());
      },
      kRandom);

  table.add(of_integers(factory("randperm", "SymInt n")), randperm, kRandom);
  table.add(
      "aten::multinomial(Tensor self, SymInt num_samples, bool replacement=False, *, "
      "Generator? generator=None) -> Tensor",
      multinomial, kRandom);
}

}  // namespace fuseline::ops
