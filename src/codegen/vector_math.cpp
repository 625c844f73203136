// Transcendental functions as straight-line vector code, written once for float32 and float64.
// Each reduces its argument to a small range and evaluates a polynomial there.

#include <llvm/IR/IntrinsicsX86.h>

#include <cmath>
#include <numbers>

#include "codegen/polynomials.h"
#include "codegen/vec.h"
#include "fuseline/support/error.h"

namespace fuseline::codegen {
namespace {

using std::numbers::log2e;
using std::numbers::pi;
constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// A constant as a sum of doubles.
struct Constant {
  double parts[3];
};

constexpr Constant kLn2{{0x1.62e42fefa39efp-1, 0x1.abc9e3b39803fp-56}};
constexpr Constant kLog2E{{0x1.71547652b82fep+0, 0x1.777d0ffda0d24p-56}};
constexpr Constant kLog10E{{0x1.bcb7b1526e50ep-2, 0x1.95355baaafad3p-57}};
constexpr Constant kTwoThirds{{0x1.5555555555555p-1, 0x1.5555555555555p-55}};
constexpr Constant kHalfPi{{0x1.921fb54442d18p+0, 0x1.1a62633145c07p-54, -0x1.f1976b7ed8fbcp-110}};

bool is_double(const Vec& x) { return x.width() == 64; }
double by_width(const Vec& x, double float32, double float64) {
  return is_double(x) ? float64 : float32;
}
int fraction_bits(const Vec& x) { return is_double(x) ? 52 : 23; }
int exponent_bias(const Vec& x) { return is_double(x) ? 1023 : 127; }

/// One of the numbers of `x`'s type that add up to `constant`, largest first.
double part(const Vec& x, const Constant& constant, int index) {
  if (is_double(x)) return constant.parts[index];
  double rest = constant.parts[0];
  for (int earlier = 0; earlier < index; ++earlier) rest -= static_cast<float>(rest);
  return static_cast<float>(index == 2 ? rest + constant.parts[1] : rest);
}

Vec evaluate(const Polynomial& polynomial, const Vec& x) {
  const auto& coefficients = is_double(x) ? polynomial.float64 : polynomial.float32;
  Vec result = x.like(coefficients.end()[-1]);
  for (auto next = std::rbegin(coefficients) + 1; next != std::rend(coefficients); ++next) {
    result = fma(result, x, *next);
  }
  return result;
}

/// A whole number `n` near `x * factor`, and `x - n * constant`.
struct Reduced {
  Vec n;
  Vec rest;
  Vec tag;  ///< An integer whose low bits are those of `n + offset`.
};

/// Adding 1.5 times the first power of two without a fraction rounds to a whole number.
double rounding_shift(const Vec& x) { return std::ldexp(1.5, fraction_bits(x)); }

Reduced reduce(const Vec& x, double factor, const Constant& constant, int parts, int offset) {
  const double shift = rounding_shift(x) + offset;
  const Vec shifted = fma(x, factor, shift);
  Reduced result{shifted - shift, x, shifted.bits()};
  for (int index = 0; index < parts; ++index)
    result.rest = fma(result.n, -part(x, constant, index), result.rest);
  return result;
}

Vec power_of_two(const Vec& biased_exponent) {
  return (biased_exponent << fraction_bits(biased_exponent)).as_float();
}

/// `x * 2^n` by AVX-512's instruction for it, a register at a time.
Vec scale_natively(const Vec& x, const Vec& n) {
  Builder& builder = *x.builder;
  const int lanes = lanes_of(x.value);
  const int native = 512 / x.width();
  if (lanes > native) {
    const auto half = [&](int first) {
      return scale_natively(x.with(builder.slice(x.value, first, lanes / 2)),
                            x.with(builder.slice(n.value, first, lanes / 2)))
          .value;
    };
    llvm::Value* low = half(0);
    return x.with(builder.concatenate(low, half(lanes / 2)));
  }
  constexpr int kCurrentRounding = 4;
  return x.with(builder.CreateIntrinsic(
      is_double(x) ? llvm::Intrinsic::x86_avx512_mask_scalef_pd_512
                   : llvm::Intrinsic::x86_avx512_mask_scalef_ps_512,
      {},
      {x.value, n.value, x.value, llvm::Constant::getAllOnesValue(builder.getIntNTy(native)),
       builder.getInt32(kCurrentRounding)}));
}

Vec exp_near_zero(const Vec& r) { return fma(fma(evaluate(polynomials::kExp, r), r, 1), r, 1); }
Vec expm1_near_zero(const Vec& r) { return fma(r * r, evaluate(polynomials::kExp, r), r); }

/// `e^(x + correction)`, for a correction that is tiny beside 1.
Vec exp(const Vec& x, const std::optional<Vec>& correction = std::nullopt) {
  // Results that round to zero are kept from the arithmetic: underflow is slow on some processors.
  const Vec vanishes = x < by_width(x, -104, -746);
  const Vec bounded = at_most(x, by_width(x, 89, 710));
  const bool is_native = x.builder->target.has_vector_ldexp && lanes_of(x.value) * x.width() >= 512;
  const auto [n, rest, tag] = reduce(is_native ? bounded : select(vanishes, 0, bounded), log2e,
                                     kLn2, 2, 2 * exponent_bias(x));
  const Vec mantissa = select(vanishes, 0, exp_near_zero(correction ? rest + *correction : rest));
  if (is_native) return scale_natively(mantissa, select(vanishes, 0, n));

  // Two factors reach the denormals and infinity, which one could not.
  const Vec half = tag >> 1;
  return mantissa * power_of_two(half) * power_of_two(tag - half);
}

Vec expm1(const Vec& x) {
  // Halved, so that the largest results do not overflow on the way.
  const Vec bounded = at_most(at_least(x, -40), by_width(x, 89, 710));
  const auto [n, rest, tag] = reduce(bounded, log2e, kLn2, 2, exponent_bias(x) - 1);
  const Vec scale = power_of_two(tag);
  return select(abs(x) < 0x1p-60, x, fma(scale, expm1_near_zero(rest), scale - 0.5) * 2);
}

Vec decay(const Vec& x) {
  const double least = least_decay(is_double(x) ? DType::kFloat64 : DType::kFloat32);
  const Vec bounded = at_least(x, least);
  const double shift = rounding_shift(x) + exponent_bias(x);
  const Vec shifted = fma(bounded, log2e, shift);
  const Vec rest = fma(bounded, log2e, shift - shifted);
  const Vec mantissa = fma(rest, evaluate(polynomials::kExp2, rest), 1);
  return select(x < least, 0, mantissa * power_of_two(shifted.bits()));
}

/// `E / (E + 2)` with `E = e^(2|x|) - 1`. Saturation hides the error of a one-part reduction.
Vec tanh(const Vec& x) {
  const Vec size = at_most(abs(x), by_width(x, 10, 20));
  const auto [n, rest, tag] = reduce(size + size, log2e, kLn2, 1, exponent_bias(x));
  const Vec scale = power_of_two(tag);
  const Vec grown = fma(scale, expm1_near_zero(rest), scale - 1);
  return copysign(grown / (grown + 2), x);
}

/// `1 / (1 + e^-x)`, with both halved. At the upper bound, the power of two is infinity.
Vec sigmoid(const Vec& x) {
  const Vec bounded = at_most(at_least(-x, -40), by_width(x, 89.5, 710.5));
  const auto [n, rest, tag] = reduce(bounded, log2e, kLn2, 2, exponent_bias(x) - 1);
  return 0.5 / fma(exp_near_zero(rest), power_of_two(tag), 0.5);
}

/// `1 - 2^(x P(x))`, which is accurate near 0 as `expm1` is, so one polynomial serves all.
Vec erf(const Vec& x) {
  const Vec size = at_most(abs(x), by_width(x, 4, 6));
  const Vec slope = evaluate(polynomials::kErf, size);
  const double shift = rounding_shift(x) + exponent_bias(x);
  const Vec shifted = fma(size, slope, shift);
  const Vec rest = fma(size, slope, shift - shifted);
  const Vec scale = power_of_two(shifted.bits());
  return copysign(fma(scale * rest, evaluate(polynomials::kExp2, rest), scale - 1), x);
}

/// A positive, finite `x` as `2^exponent * (1 + fraction)`, with the last between √½ and √2.
struct FloatParts {
  Vec exponent;
  Vec fraction;
};

FloatParts take_apart(const Vec& x) {
  const int bits = fraction_bits(x);
  const Vec is_denormal = x < std::ldexp(1, 1 - exponent_bias(x));
  const Vec normal = select(is_denormal, x * std::ldexp(1, bits), x).bits();
  const Vec exponent = (normal - x.like(std::numbers::sqrt2 / 2).bits()) >> bits;
  Builder& builder = *x.builder;
  llvm::Value* small =
      builder.CreateTrunc(exponent.value, builder.type_of(DType::kInt32, lanes_of(x.value)));
  const Vec whole = x.with(builder.CreateSIToFP(small, x.value->getType()));
  return {select(is_denormal, whole - bits, whole), (normal - (exponent << bits)).as_float() - 1};
}

/// `result` where `x` is positive and finite, and the logarithm's special values elsewhere.
Vec with_log_limits(const Vec& x, const Vec& result) {
  const Vec special = select(x == 0, -kInfinity, select(x < 0, NAN, x));
  return select((x > 0) & (x < kInfinity), result, special);
}

/// With `s = f / (2 + f)`, the logarithm of `1 + f` is `2 atanh(s)`, and `2 s` is `f - s f`.
Vec log(const Vec& x) {
  const auto [exponent, f] = take_apart(x);
  const Vec s = f / (f + 2);
  const Vec z = s * s;
  const Vec near = fma(s, fma(z, evaluate(polynomials::kLog, z), -f), f);
  return with_log_limits(x, fma(exponent, part(x, kLn2, 0), near));
}

Vec log1p(const Vec& x) {
  const Vec sum = x + 1;
  const Vec lost = select((sum > 0) & (sum < kInfinity), (x - (sum - 1)) / sum, 0);
  return select(sum == 1, x, log(sum) + lost);
}

/// A number of twice the precision, as a sum whose low part is tiny beside its high part.
struct Pair {
  Vec high;
  Vec low;

  static Pair of(const Vec& like, const Constant& constant) {
    return {like.like(part(like, constant, 0)), like.like(part(like, constant, 1))};
  }

  Pair times(const Pair& other) const {
    const Vec product = high * other.high;
    return {product, fma(high, other.low, fma(low, other.high, fma(high, other.high, -product)))};
  }

  /// `other` must be the smaller, unless this is zero.
  Pair plus(const Pair& other) const {
    const Vec sum = high + other.high;
    return {sum, (high - sum) + other.high + (low + other.low)};
  }
};

Pair precise_log(const Vec& x) {
  const auto [exponent, f] = take_apart(x);
  const Vec zero = x.like(0);
  const Vec divisor = f + 2;
  const Vec quotient = f / divisor;
  const Pair s{quotient, fma(-quotient, f - (divisor - 2), fma(-quotient, divisor, f)) / divisor};
  const Pair z = s.times(s);
  const Pair series =
      Pair::of(x, kTwoThirds).plus({z.high * evaluate(polynomials::kLogTail, z.high), zero});
  const Pair near = Pair{s.high * 2, s.low * 2}.plus(z.times(s).times(series));
  return Pair::of(x, kLn2).times({exponent, zero}).plus(near);
}

/// Exact where the logarithm is a whole number.
Vec log_to_base(const Vec& x, const Constant& factor) {
  const Pair result = precise_log(x).times(Pair::of(x, factor));
  return with_log_limits(x, result.high + result.low);
}

Vec pow(const Vec& x, const Vec& y) {
  const Vec base = abs(x);
  const Pair logarithm = precise_log(base);
  const Pair exponent =
      Pair{with_log_limits(base, logarithm.high), logarithm.low}.times({y, y.like(0)});
  const Vec size = exp(exponent.high, select(abs(exponent.high) < 1000, exponent.low, 0));

  const auto is_whole = [](const Vec& value) {
    return value.call(llvm::Intrinsic::trunc) == value;
  };
  const Vec magnitude = select((base == 1) | (y == 0), 1, size);
  const Vec result = select(is_whole(y) & !is_whole(y * 0.5), copysign(magnitude, x), magnitude);
  return select((x < 0) & (x > -kInfinity) & !is_whole(y), NAN, result);
}

Vec trigonometric(ScalarOp op, const Vec& x) {
  const auto [n, r, quadrant] = reduce(x, 2 / pi, kHalfPi, 3, op == ScalarOp::kCos ? 1 : 0);
  const Vec z = r * r;
  const Vec sine = fma(z * r, evaluate(polynomials::kSin, z), r);
  const Vec cosine = fma(z, evaluate(polynomials::kCos, z), 1);
  const Vec is_odd = (quadrant & 1) != 0;
  Vec result = select(is_odd, cosine, sine);
  result = op == ScalarOp::kTan ? result / select(is_odd, -sine, cosine)
                                : select((quadrant & 2) != 0, -result, result);
  if (op != ScalarOp::kCos) result = select(x == 0, x, result);

  // Three parts of π/2 are too few for huge arguments, which go to the C library.
  Builder& builder = *x.builder;
  const Vec is_huge = abs(x) > by_width(x, 3e4, 1e9);
  llvm::Value* answer = builder.allocate(x.value->getType());
  builder.CreateStore(result.value, answer);
  builder.rarely(builder.any(is_huge.value), [&] {
    builder.CreateStore(select(is_huge, call_library(info(op).name, {x}), result).value, answer);
  });
  return x.with(builder.CreateLoad(x.value->getType(), answer));
}

Vec atan2(const Vec& y, const Vec& x) {
  const Vec is_steep = abs(y) > abs(x);
  const Vec longer = select(is_steep, abs(y), abs(x));
  const Vec shorter = select(is_steep, abs(x), abs(y));
  const Vec t = select(shorter == longer, select(longer == 0, longer, 1), shorter / longer);
  const Vec z = t * t;
  Vec angle = fma(z * t, evaluate(polynomials::kAtan, z), t);
  angle = select(is_steep, part(x, kHalfPi, 0) - (angle - part(x, kHalfPi, 1)), angle);
  angle = select(x.bits() < 0, 2 * part(x, kHalfPi, 0) - (angle - 2 * part(x, kHalfPi, 1)), angle);
  return copysign(angle, y);
}

Vec logaddexp(const Vec& a, const Vec& b) {
  const Vec sum = select(a < b, b, a) + log1p(exp(-abs(a - b)));
  return select((a == b) & (abs(a) == INFINITY), a, sum);
}

}  // namespace

Vec apply_math(ScalarOp op, const std::vector<Vec>& operands) {
  using enum ScalarOp;
  const Vec& x = operands[0];
  switch (op) {
    case kExp: return exp(x);
    case kExpm1: return expm1(x);
    case kDecay: return decay(x);
    case kLog: return log(x);
    case kLog2: return log_to_base(x, kLog2E);
    case kLog10: return log_to_base(x, kLog10E);
    case kLog1p: return log1p(x);
    case kSigmoid: return sigmoid(x);
    case kTanh: return tanh(x);
    case kErf: return erf(x);
    case kErfc: return call_library("erfc", operands);
    case kSin:
    case kCos:
    case kTan: return trigonometric(op, x);
    case kLgamma: return call_library("lgamma", operands);
    case kLogAddExp: return logaddexp(x, operands[1]);
    case kAtan2: return atan2(x, operands[1]);
    case kPow: return pow(x, operands[1]);
    default: fail<InternalError>("{} is not a math function", info(op).name);
  }
}

}  // namespace fuseline::codegen
