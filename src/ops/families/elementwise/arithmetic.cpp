// Arithmetic, rounding and bit operations.

#include <cmath>

#include "ops/table.h"

namespace fuseline::ops {
namespace {

using enum ScalarOp;

/// `a + scale * b`.
Sym add_scaled(const Sym& a, const Sym& b, const Sym& scale) {
  if (is_literal(scale, 1)) return a + b;
  return is_floating(a.dtype()) ? fma(b, scale, a) : a + b * scale;
}

Sym subtract(const Sym& a, const Sym& b, const Coefficient& alpha) {
  return is_literal(alpha, 1) ? a - b : add_scaled(a, b, -alpha);
}

/// Whether a truncating division's `rest` shows that the quotient was rounded up.
Sym was_rounded_up(const Sym& rest, const Sym& divisor) {
  return differ(rest, 0) & differ(rest < 0, divisor < 0);
}

Sym remainder(const Sym& a, const Sym& b) {
  const Sym rest = a % b;
  return where(was_rounded_up(rest, b), rest + b, rest);
}

/// Python's `//`. For floats, the floor of the rounded quotient would be 10 for `1 // 0.1`.
Sym floor_divide(const Sym& a, const Sym& b) {
  const Sym rest = a % b;
  const Sym excess = was_rounded_up(rest, b).to(a.dtype());
  const Sym quotient = a / b;
  if (!is_floating(a.dtype())) return quotient - excess;

  const Sym nearly = (a - rest) / b - excess;
  const Sym below = floor(nearly);
  const Sym whole = where(nearly - below > 0.5, below + 1, below);
  return where(equal(b, 0), quotient, where(equal(nearly, 0), copysign(0, quotient), whole));
}

Sym divide(const Sym& a, const Sym& b, const std::optional<std::string>& mode,
           const Invocation& call) {
  if (!mode) {
    const DType dtype = is_inexact(a.dtype()) ? a.dtype() : a.tracer().default_float;
    return (a.to(dtype).widened() / b.to(dtype).widened()).to(dtype);
  }
  require(a.dtype() != DType::kBool, "it is not defined for bool");
  if (*mode == "floor") return floor_divide(a, b);
  require(*mode == "trunc", "the rounding mode must be None, 'trunc' or 'floor'");
  if (!is_floating(a.dtype())) return a / b;
  // Unless it divides by one number, eager rounds the quotient to a 16-bit float first.
  return trunc(b.layout().numel() == 1 ? a / b : (a / b).to(call.promoted).widened());
}

Sym multiply_out(const Sym& x, int64_t exponent) {
  if (exponent == 1) return x;
  if (exponent % 2 == 1) return multiply_out(x, exponent - 1) * x;
  const Sym half = multiply_out(x, exponent / 2);
  return half * half;
}

Sym power_of_number(const Sym& x, const Sym& exponent) {
  if (!exponent.literal() || exponent.literal()->imag() != 0) return pow(x, exponent);
  const double n = exponent.literal()->real();
  if (n == 0) return x.like(1);
  if (n == 0.5) return sqrt(x);
  if (n == -0.5) return 1 / sqrt(x);
  if (n != std::trunc(n) || std::abs(n) > 64) return pow(x, exponent);

  // Products stay within 4 ULP up to this power. For more, float32 borrows float64's precision.
  constexpr int kMostExact = 6;
  const bool is_short = n <= kMostExact && n >= -2;
  if (!is_short && (x.dtype() == DType::kFloat64 || is_complex(x.dtype()))) return pow(x, exponent);
  const Sym base = is_short || !is_floating(x.dtype()) ? x : x.to(DType::kFloat64);
  const Sym power = multiply_out(base, static_cast<int64_t>(std::abs(n)));
  return (n < 0 ? 1 / power : power).to(x.dtype());
}

/// Starts from the nearer end, so that weights of 0 and 1 give the ends exactly.
Sym lerp(const Sym& start, const Sym& end, const Coefficient& weight) {
  const Sym near_start = abs(weight) < 0.5;
  return fma(where(near_start, weight, weight - 1), end - start, where(near_start, start, end));
}

template <ScalarOp op>
Sym round_floats(const Sym& x) {
  return is_floating(x.dtype()) ? apply(op, {x}) : x;
}

Sym round_to_decimals(const Sym& x, int64_t decimals) {
  const double scale = std::pow(10.0, std::abs(decimals));
  return decimals < 0 ? round(x / scale) * scale : round(x * scale) / scale;
}

std::string with_alpha(std::string_view names) {
  return for_each_name(names,
                       "aten::{0}.Tensor(Tensor self, Tensor other, *, Scalar alpha=1) -> Tensor "
                       "aten::{0}.Scalar(Tensor self, Scalar other, Scalar alpha=1) -> Tensor");
}

std::string bitwise(std::string_view name, std::string_view method) {
  return with_tensor_or_scalar(name) + with_tensor_or_scalar(method) +
         for_each_name(name, "aten::{0}.Scalar_Tensor(Scalar self, Tensor other) -> Tensor");
}

std::string shift(std::string_view name, std::string_view method) {
  return with_tensor_or_scalar(method) +
         for_each_name(name,
                       "aten::{0}.Tensor(Tensor self, Tensor other) -> Tensor "
                       "aten::{0}.Tensor_Scalar(Tensor self, Scalar other) -> Tensor "
                       "aten::{0}.Scalar_Tensor(Scalar self, Tensor other) -> Tensor");
}

void add_bitwise(Table& table) {
  table.pointwise(bitwise("bitwise_and", "__and__"), kOnlyIntegral, binary_body<kAnd>);
  table.pointwise(bitwise("bitwise_or", "__or__"), kOnlyIntegral, binary_body<kOr>);
  table.pointwise(bitwise("bitwise_xor", "__xor__"), kOnlyIntegral, binary_body<kXor>);
  table.pointwise(unary("bitwise_not"), kOnlyIntegral, [](const Sym& x) { return x ^ -1; });
  table.pointwise(shift("bitwise_left_shift", "__lshift__"), kOnlyIntegral | kNotBool,
                  binary_body<kShiftLeft>);
  table.pointwise(shift("bitwise_right_shift", "__rshift__"), kOnlyIntegral | kNotBool,
                  binary_body<kShiftRight>);
}

}  // namespace

void add_arithmetic(Table& table) {
  table.pointwise(
      with_alpha("add"), kAlpha,
      [](const Sym& a, const Sym& b, const Coefficient& alpha) { return add_scaled(a, b, alpha); });
  table.pointwise(with_alpha("sub subtract"), kNoBoolOperand | kAlpha, subtract);
  table.pointwise(
      with_alpha("rsub"), kNoBoolOperand | kAlpha | kReversed,
      [](const Sym& a, const Sym& b, const Coefficient& alpha) { return subtract(b, a, alpha); });
  table.pointwise(with_tensor_or_scalar("mul multiply"), kWideScalar, scaled);
  table.pointwise(with_tensor_or_scalar("div divide true_divide"), kFloat | kWideScalar,
                  binary_body<kDiv>);
  table.pointwise(
      for_each_name(
          "div divide",
          "aten::{0}.Tensor_mode(Tensor self, Tensor other, *, str? rounding_mode) -> Tensor "
          "aten::{0}.Scalar_mode(Tensor self, Scalar other, *, str? rounding_mode) -> Tensor"),
      kWideScalar, divide);
  table.pointwise(
      "aten::floor_divide(Tensor self, Tensor other) -> Tensor "
      "aten::floor_divide.Scalar(Tensor self, Scalar other) -> Tensor",
      kNotBool | kWideScalar, floor_divide);
  table.pointwise(with_tensor_or_scalar("remainder") +
                      "aten::remainder.Scalar_Tensor(Scalar self, Tensor other) -> Tensor",
                  kNotBool, remainder);
  table.pointwise(with_tensor_or_scalar("fmod"), kNotBool, binary_body<kRem>);

  table.pointwise("aten::pow.Tensor_Tensor(Tensor self, Tensor exponent) -> Tensor", kNotBool,
                  binary_body<kPow>);
  table.pointwise("aten::pow.Scalar(Scalar self, Tensor exponent) -> Tensor", kNotBool | kRowMajor,
                  binary_body<kPow>);
  table.pointwise("aten::pow.Tensor_Scalar(Tensor self, Scalar exponent) -> Tensor",
                  kChecked | kExponent, power_of_number);
  table.pointwise(unary("square"), kAnyType, [](const Sym& x) {
    return x.dtype() == DType::kBool ? x.to(DType::kInt64) : x * x;
  });
  table.pointwise(unary("reciprocal"), kFloat, [](const Sym& x) { return 1 / x; });
  table.pointwise(unary("neg negative"), kNotBool, unary_body<kNeg>);
  table.pointwise(unary("abs absolute"), kNotBool, unary_body<kAbs>);
  table.pointwise(unary("sign sgn"), kAnyType, [](const Sym& x) {
    if (is_complex(x.dtype()))
      return where(equal(x, 0), 0, make_complex(real_part(x) / abs(x), imag_part(x) / abs(x)));
    return x.dtype() == DType::kBool ? x : (x > 0).to(x.dtype()) - (x < 0).to(x.dtype());
  });
  table.pointwise(with_tensor_or_scalar("copysign"), kFloat, binary_body<kCopySign>);

  table.pointwise(unary("floor"), kNotBool, round_floats<kFloor>);
  table.pointwise(unary("ceil"), kNotBool, round_floats<kCeil>);
  table.pointwise(unary("trunc fix"), kNotBool, round_floats<kTrunc>);
  table.pointwise(unary("round"), kNotBool, round_floats<kRound>);
  table.pointwise("aten::round.decimals(Tensor self, *, int decimals) -> Tensor", kOnlyFloat,
                  round_to_decimals);
  table.pointwise(unary("frac"), kOnlyFloat, [](const Sym& x) { return x - trunc(x); });

  table.pointwise("aten::lerp.Scalar(Tensor self, Tensor end, Scalar weight) -> Tensor",
                  kOnlyFloat | kOneType, lerp);
  table.pointwise("aten::lerp.Tensor(Tensor self, Tensor end, Tensor weight) -> Tensor",
                  kOnlyFloat | kOneType, [](const Sym& start, const Sym& end, const Sym& weight) {
                    return lerp(start, end, {weight});
                  });
  table.pointwise(
      "aten::addcmul(Tensor self, Tensor tensor1, Tensor tensor2, *, Scalar value=1) -> Tensor",
      kNotBool, [](const Sym& x, const Sym& a, const Sym& b, const Coefficient& value) {
        return x + value * a * b;
      });
  table.pointwise(
      "aten::addcdiv(Tensor self, Tensor tensor1, Tensor tensor2, *, Scalar value=1) -> Tensor",
      kFloatQuotient, [](const Sym& x, const Sym& a, const Sym& b, const Coefficient& value) {
        return x + value * a / b;
      });
  add_bitwise(table);
}

}  // namespace fuseline::ops
