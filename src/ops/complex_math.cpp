#include "ops/complex_math.h"

#include <cmath>
#include <numbers>

#include "ops/compose.h"

namespace fuseline::ops {
namespace {

Sym part_of(const Sym& x, int64_t index) {
  return x.stored().narrow(-1, index, 1).drop({x.rank()});
}

Parts multiply_parts(const Parts& a, const Parts& b) {
  return {a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real};
}

/// Smith's method, which divides by the larger part of `b` first so that nothing overflows.
Parts divide_parts(const Parts& a, const Parts& b) {
  const Sym is_wide = abs(b.real) >= abs(b.imag);
  const Sym large = where(is_wide, b.real, b.imag);
  const Sym small = where(is_wide, b.imag, b.real);
  const Sym ratio = where(equal(large, 0), small, small / large);
  const Sym scale = 1 / where(equal(large, 0), abs(large), large + small * ratio);
  const Sym first = where(is_wide, a.real, a.imag);
  const Sym second = where(is_wide, a.imag, a.real);
  const Sym imag = (second - first * ratio) * scale;
  return {(first + second * ratio) * scale, where(is_wide, imag, -imag)};
}

/// A product in which a zero `factor` wins over an infinite `size`.
Sym scaled_unless_zero(const Sym& size, const Sym& factor) {
  return where(equal(factor, 0), factor, size * factor);
}

Parts exponential(const Parts& z) {
  const Sym size = exp(z.real);
  return {size * apply(ScalarOp::kCos, {z.imag}),
          scaled_unless_zero(size, apply(ScalarOp::kSin, {z.imag}))};
}

Parts logarithm(const Parts& z, double base = std::numbers::e) {
  const double scale = 1 / std::log(base);
  return {log(hypot(z.real, z.imag)) * scale, atan2(z.imag, z.real) * scale};
}

Parts square_root(const Parts& z) {
  const Sym large = sqrt(abs(z.real) * 0.5 + hypot(z.real, z.imag) * 0.5);
  const Sym small = where(equal(z.imag, 0), 0, abs(z.imag) / (large * 2));
  const Sym is_steep = equal(abs(z.imag), INFINITY);
  return {where(is_steep, INFINITY, where(z.real < 0, small, large)),
          where(is_steep, z.imag, copysign(where(z.real < 0, large, small), z.imag))};
}

/// The sine of an angle whose real part has this sine and this cosine.
Parts sine(const Sym& sin, const Sym& cos, const Sym& imag) {
  return {scaled_unless_zero(aten("cosh", imag), sin), cos * aten("sinh", imag)};
}

/// Kahan's formula, in which nothing cancels.
Parts hyperbolic_tangent(const Parts& z) {
  constexpr double kSaturated = 22;
  const Sym tan = apply(ScalarOp::kTan, {z.imag});
  const Sym sinh = aten("sinh", clamp(z.real, -kSaturated, kSaturated));
  const Sym beta = 1 + tan * tan;
  const Sym divisor = 1 + beta * sinh * sinh;
  return {beta * sqrt(1 + sinh * sinh) * sinh / divisor, tan / divisor};
}

}  // namespace

Sym real_part(const Sym& x) {
  if (!is_complex(x.dtype())) return x;
  if (const std::optional<Scalar>& known = x.literal())
    return x.tracer().literal(known->to(real_dtype(x.dtype()))).expand(x.sizes());
  return part_of(x, 0);
}

Sym imag_part(const Sym& x) {
  if (!is_complex(x.dtype())) return x.like(0).expand(x.sizes());
  if (const std::optional<Scalar>& known = x.literal())
    return x.tracer().literal(Scalar(known->imag()).to(real_dtype(x.dtype()))).expand(x.sizes());
  return x.is_conjugate() ? -part_of(x, 1) : part_of(x, 1);
}

Sym make_complex(const Sym& real, const Sym& imag) {
  const Shape sizes = broadcast_sizes(real.sizes(), imag.sizes());
  if (sizes.empty()) return make_complex(real, imag, {});
  return make_complex(
      real, imag, elementwise_layout({real.expand(sizes).layout(), imag.expand(sizes).layout()}));
}

Sym make_complex(const Sym& real, const Sym& imag, const Layout& layout) {
  const DType dtype = complex_dtype(real.dtype());
  const auto as_column = [&](const Sym& part) { return part.expand(layout.sizes).unsqueeze(-1); };
  return real.tracer()
      .emit({.kind = Primitive::Kind::kCat, .dims = {layout.rank()}},
            {as_column(real), as_column(imag)}, real.dtype(), stored_layout(dtype, layout))
      .seen_as(dtype);
}

Sym times_i(const Sym& x) { return make_complex(-imag_part(x), real_part(x)); }

Sym hypot(const Sym& a, const Sym& b) {
  // Scaling by a power of two is exact, and brings the squares into range.
  const bool is_double = a.dtype() == DType::kFloat64;
  const double limit = is_double ? 0x1p450 : 0x1p45;
  const double step = is_double ? 0x1p600 : 0x1p90;
  const Sym longer = larger(abs(a), abs(b));
  const auto scale = [&](double down) {
    return where(longer > limit, a.like(down), where(longer < 1 / limit, a.like(1 / down), 1));
  };
  const Sym x = a * scale(1 / step);
  const Sym y = b * scale(1 / step);
  return where(equal(abs(a), INFINITY) | equal(abs(b), INFINITY), INFINITY,
               sqrt(fma(x, x, y * y)) * scale(step));
}

Parts apply_to_parts(ScalarOp op, const std::vector<Parts>& operands) {
  using enum ScalarOp;
  const Parts& a = operands.front();
  const Parts& b = operands.back();
  const auto sin = [&] { return apply(kSin, {a.real}); };
  const auto cos = [&] { return apply(kCos, {a.real}); };
  switch (op) {
    case kAdd: return {a.real + b.real, a.imag + b.imag};
    case kSub: return {a.real - b.real, a.imag - b.imag};
    case kNeg: return {-a.real, -a.imag};
    case kMul: return multiply_parts(a, b);
    case kFma: return apply_to_parts(kAdd, {multiply_parts(a, operands[1]), b});
    case kDiv: return divide_parts(a, b);
    case kSqrt: return square_root(a);
    case kExp: return exponential(a);
    case kLog: return logarithm(a);
    case kLog2: return logarithm(a, 2);
    case kLog10: return logarithm(a, 10);
    case kSin: return sine(sin(), cos(), a.imag);
    case kCos: return sine(cos(), -sin(), a.imag);
    case kTanh: return hyperbolic_tangent(a);
    case kTan: {
      const Parts turned = hyperbolic_tangent({-a.imag, a.real});
      return {turned.imag, -turned.real};
    }
    case kSigmoid: {
      const Parts decay = exponential({-a.real, -a.imag});
      return divide_parts({a.real.like(1), a.real.like(0)}, {decay.real + 1, decay.imag});
    }
    default: fail<Unsupported>("Fuseline lacks {} for complex numbers", info(op).name);
  }
}

}  // namespace fuseline::ops
