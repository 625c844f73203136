// Element-wise operators that look at how a float is made up, or at how near two are.

#include <cmath>
#include <numbers>

#include "ops/compose.h"
#include "ops/families/checks.h"

namespace fuseline::ops {
namespace {

using enum ScalarOp;

DType integer_as_wide_as(DType dtype) {
  return is_half(dtype) ? DType::kInt16
                        : (dtype == DType::kFloat32 ? DType::kInt32 : DType::kInt64);
}

Sym nextafter(const Sym& x, const Sym& goal, const Invocation& call) {
  const Sym size = bit_cast(abs(x).to(call.promoted), integer_as_wide_as(call.promoted));
  const Sym sign = where(equal(x, 0), goal, x);
  const Sym grows = where(sign < 0, (goal < x), (goal > x));
  const Sym next = bit_cast(where(grows, size + 1, size - 1), call.promoted).widened();
  return where(isnan(x) | isnan(goal), NAN, where(equal(x, goal), goal, copysign(next, sign)));
}

/// The mantissa in `[0.5, 1)`, and the exponent.
Arg frexp(const Sym& x) {
  require(is_floating(x.dtype()), "it needs a floating-point dtype, not {}", name_of(x.dtype()));
  constexpr int kFractionBits = 52;
  constexpr int kBias = 1022;
  constexpr int kLift = 64;  // Makes a subnormal number normal.
  const Sym wide = x.to(DType::kFloat64);
  const Sym is_small = abs(wide) < 1;
  const Sym bits = bit_cast(where(is_small, wide * std::ldexp(1, kLift), wide), DType::kInt64);
  const Sym power = (binary(kShiftRight, bits, kFractionBits) & 0x7FF) - kBias;
  const Sym mantissa = bit_cast(bits - binary(kShiftLeft, power, kFractionBits), DType::kFloat64);
  const Sym is_regular = (abs(wide) > 0) & (abs(wide) < INFINITY);
  const Layout layout = elementwise_layout({x.layout()});
  return Arg::tuple(
      {where(is_regular, mantissa, wide).copy(x.dtype(), layout),
       where(is_regular, where(is_small, power - kLift, power), 0).copy(DType::kInt32, layout)});
}

Sym ldexp(const Sym& x, const Sym& exponent) {
  if (!is_floating(x.dtype()) || is_floating(exponent.dtype())) {
    const bool keeps_dtype = is_floating(x.dtype()) && x.dtype() != DType::kFloat32;
    const Arg two = keeps_dtype ? Arg(x.like(2)) : Arg(2.0);
    return aten("mul", x, call_aten(x.tracer(), "pow", {two, exponent}));
  }

  // An integer exponent, of which the low 32 bits count, scales exactly. The power comes in three
  // factors, since it may overflow where the result does not.
  require_kernel(exponent.dtype() != DType::kBool, exponent.dtype());
  const Sym whole = clamp(exponent.to(DType::kInt32).to(DType::kFloat64), -3000, 3000);
  const Sym third = trunc(whole / 3);
  const Sym power = pow(2, third);
  return (x.to(DType::kFloat64) * pow(2, whole - 2 * third) * power * power).to(x.dtype());
}

Sym isclose(const Sym& a, const Sym& b, double relative, double absolute, bool nan_is_equal) {
  require(a.dtype() == b.dtype(), "the tensors must have one dtype");
  require(relative >= 0 && absolute >= 0, "the tolerances cannot be negative");
  Sym is_same = aten("eq", a, b);
  if (nan_is_equal) is_same = is_same | (aten("isnan", a) & aten("isnan", b));
  if (relative == 0 && absolute == 0) return is_same;
  const DType dtype = is_floating(a.dtype()) ? a.dtype() : a.tracer().default_float;
  const Sym allowed = aten("add", aten("abs", aten("mul", b.to(dtype), relative)), absolute);
  const Sym distance = abs(aten("sub", a.to(dtype), b.to(dtype)).widened());
  return is_same | ((distance < INFINITY) & (distance <= allowed.widened()));
}

Arg float_power(const Invocation& call) {
  return call_aten(call.tracer, "pow", mapped(call.arguments, [](const Arg& operand) {
                     return operand.is<Sym>() ? Arg(operand.tensor().to(DType::kFloat64)) : operand;
                   }));
}

}  // namespace

void add_floats(Table& table) {
  table.pointwise("aten::nextafter(Tensor self, Tensor other) -> Tensor", kOnlyFloat, nextafter);
  table.add("aten::frexp.Tensor(Tensor self) -> (Tensor mantissa, Tensor exponent)", frexp);
  table.add("aten::ldexp.Tensor(Tensor self, Tensor other) -> Tensor", ldexp, kElementwise);
  table.add_in_place("aten::ldexp");
  table.add(
      "aten::float_power.Tensor_Tensor(Tensor self, Tensor exponent) -> Tensor "
      "aten::float_power.Tensor_Scalar(Tensor self, Scalar exponent) -> Tensor "
      "aten::float_power.Scalar(Scalar self, Tensor exponent) -> Tensor",
      float_power, kElementwise);
  table.add(
      "aten::isclose(Tensor self, Tensor other, float rtol=1e-05, float atol=1e-08, "
      "bool equal_nan=False) -> Tensor",
      isclose, kElementwise);

  table.pointwise("aten::heaviside(Tensor self, Tensor values) -> Tensor", kOneType,
                  [](const Sym& x, const Sym& at_zero) {
                    return where(equal(x, 0), at_zero, (x > 0).to(x.dtype()));
                  });
  table.pointwise(unary("angle"), kFloat, [](const Sym& x) {
    if (is_complex(x.dtype())) return atan2(imag_part(x), real_part(x));
    return where(isnan(x), x, where(x < 0, x.like(std::numbers::pi), 0));
  });
  table.pointwise(unary("isreal"), kAnyType, [](const Sym& x) { return equal(imag_part(x), 0); });
}

}  // namespace fuseline::ops
