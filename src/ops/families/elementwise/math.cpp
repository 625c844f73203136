// Exponentials, logarithms, and trigonometric and hyperbolic functions.

#include <cmath>
#include <numbers>

#include "ops/families/checks.h"
#include "ops/families/elementwise/special.h"

namespace fuseline::ops {
namespace {

using enum ScalarOp;
using std::numbers::ln2;
using std::numbers::pi;

/// From here on, `e^-x` is lost beside `e^x`, and 1 beside `x * x`, even in float64.
constexpr double kLargeExponent = 20;
constexpr double kLargeNumber = 0x1p28;

/// `e^x / 2` for a large `x`, without overflow on the way. The subtraction is exact.
Sym half_exp(const Sym& x) { return exp(x - 16) * (std::exp(16.0) / 2); }

Sym sinh(const Sym& x) {
  if (is_complex(x.dtype())) return times_i(apply(kSin, {times_i(-x)}));
  const Sym size = abs(x);
  const Sym grown = expm1(size);
  return copysign(where(size > kLargeExponent, half_exp(size), (grown + grown / (grown + 1)) * 0.5),
                  x);
}

Sym cosh(const Sym& x) {
  if (is_complex(x.dtype())) return apply(kCos, {times_i(x)});
  const Sym size = abs(x);
  const Sym grown = exp(size);
  return where(size > kLargeExponent, half_exp(size), (grown + 1 / grown) * 0.5);
}

Sym asinh(const Sym& x) {
  const Sym size = abs(x);
  const Sym large = size > kLargeNumber;
  const Sym square = x * x;
  const Sym logarithm = log1p(where(large, size - 1, size + square / (1 + sqrt(1 + square))));
  return copysign(where(large, logarithm + ln2, logarithm), x);
}

Sym acosh(const Sym& x) {
  const Sym large = x > kLargeNumber;
  const Sym above = x - 1;
  const Sym logarithm = log1p(where(large, above, above + sqrt(above * (x + 1))));
  return where(x < 1, NAN, where(large, logarithm + ln2, logarithm));
}

Sym atanh(const Sym& x) { return copysign(log1p(2 * abs(x) / (1 - abs(x))) * 0.5, x); }

/// The other leg of a right triangle whose hypotenuse is 1.
Sym other_leg(const Sym& x) { return sqrt((1 - x) * (1 + x)); }

Sym logit(const Sym& x, std::optional<double> eps, const Invocation& call) {
  if (eps) fitting(x.tracer().literal(*eps), call.promoted);
  Sym p = x;
  if (eps && *eps >= 0) {
    // The bounds have the result's dtype, so in a 16-bit float the upper one may be 1.
    const Scalar low = Scalar(*eps).to(call.promoted);
    const Scalar high = Scalar(1 - low.real()).to(call.promoted);
    p = where(x < low, low, smaller(high, x));
  }
  return log(p / (1 - p));
}

}  // namespace

void add_math(Table& table) {
  table.pointwise(unary("sqrt"), kFloat, unary_body<kSqrt>);
  table.pointwise(unary("rsqrt"), kFloat, [](const Sym& x) { return 1 / sqrt(x); });
  table.pointwise(unary("exp"), kFloat, unary_body<kExp>);
  table.pointwise(unary("exp2 special_exp2"), kFloat, [](const Sym& x) { return pow(2, x); });
  table.pointwise(unary("expm1 special_expm1"), kFloat, unary_body<kExpm1>);
  table.pointwise(unary("log"), kFloat, unary_body<kLog>);
  table.pointwise(unary("log2"), kFloat, unary_body<kLog2>);
  table.pointwise(unary("log10"), kFloat, unary_body<kLog10>);
  table.pointwise(unary("log1p special_log1p"), kFloat, unary_body<kLog1p>);
  table.pointwise(unary("erf special_erf"), kFloat, unary_body<kErf>);
  table.pointwise(unary("erfc special_erfc"), kFloat, unary_body<kErfc>);

  table.pointwise(unary("sin"), kFloat, unary_body<kSin>);
  table.pointwise(unary("cos"), kFloat, unary_body<kCos>);
  table.pointwise(unary("tan"), kFloat, unary_body<kTan>);
  table.pointwise(unary("asin arcsin"), kFloat,
                  [](const Sym& x) { return atan2(x, other_leg(x)); });
  table.pointwise(unary("acos arccos"), kFloat,
                  [](const Sym& x) { return atan2(other_leg(x), x); });
  table.pointwise(unary("atan arctan"), kFloat, [](const Sym& x) { return atan2(x, 1); });
  table.pointwise(for_each_name("atan2 arctan2", "aten::{0}(Tensor self, Tensor other) -> Tensor"),
                  kFloat, binary_body<kAtan2>);
  table.pointwise(unary("deg2rad"), kFloat, [](const Sym& x) { return x * (pi / 180); });
  table.pointwise(unary("rad2deg"), kFloat, [](const Sym& x) { return x * (180 / pi); });

  table.pointwise(unary("sinh"), kFloat, sinh);
  table.pointwise(unary("cosh"), kFloat, cosh);
  table.pointwise(unary("tanh"), kFloat, unary_body<kTanh>);
  table.pointwise(unary("asinh arcsinh"), kFloat, asinh);
  table.pointwise(unary("acosh arccosh"), kFloat, acosh);
  table.pointwise(unary("atanh arctanh"), kFloat, atanh);

  table.pointwise("aten::hypot(Tensor self, Tensor other) -> Tensor", kOnlyFloat,
                  [](const Sym& a, const Sym& b) { return hypot(a, b); });
  table.pointwise("aten::logaddexp(Tensor self, Tensor other) -> Tensor", kOnlyFloat,
                  binary_body<kLogAddExp>);
  table.pointwise(
      for_each_name("logit special_logit", "aten::{0}(Tensor self, float? eps=None) -> Tensor"),
      kFloat, logit);
  table.pointwise(
      "aten::xlogy.Tensor(Tensor self, Tensor other) -> Tensor "
      "aten::xlogy.Scalar_Other(Tensor self, Scalar other) -> Tensor "
      "aten::xlogy.Scalar_Self(Scalar self, Tensor other) -> Tensor " +
          special_of_two("xlogy"),
      kFloat,
      [](const Sym& x, const Sym& y) { return where(equal(x, 0) & !isnan(y), 0, x * log(y)); });
}

}  // namespace fuseline::ops
