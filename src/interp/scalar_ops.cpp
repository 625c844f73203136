#include "interp/scalar_ops.h"

#include <cmath>

#include "fuseline/support/error.h"

namespace fuseline::interp {
namespace {

using enum ScalarOp;

template <class T>
Scalar compare_scalars(ScalarOp op, T a, T b) {
  switch (op) {
    case kEqual: return a == b;
    case kNotEqual: return a != b;
    case kLess: return a < b;
    default: return a <= b;
  }
}

/// Unlike `std::lgamma`, it writes no global variable.
double log_gamma(double x) {
  int sign = 0;
  return lgamma_r(x, &sign);
}

double on_reals(ScalarOp op, double a, double b, double c) {
  switch (op) {
    case kFma: return std::fma(a, b, c);
    case kAdd: return a + b;
    case kSub: return a - b;
    case kMul: return a * b;
    case kDiv: return a / b;
    case kRem: return std::fmod(a, b);
    case kMaximum: return a > b || std::isnan(a) ? a : b;
    case kMinimum: return a < b || std::isnan(a) ? a : b;
    case kLarger: return a > b ? a : b;
    case kSmaller: return a < b ? a : b;
    case kCopySign: return std::copysign(a, b);
    case kNeg: return -a;
    case kAbs: return std::abs(a);
    case kFloor: return std::floor(a);
    case kCeil: return std::ceil(a);
    case kTrunc: return std::trunc(a);
    case kRound: return std::nearbyint(a);
    case kSqrt: return std::sqrt(a);
    case kExp: return std::exp(a);
    case kExpm1: return std::expm1(a);
    case kLog: return std::log(a);
    case kLog2: return std::log2(a);
    case kLog10: return std::log10(a);
    case kLog1p: return std::log1p(a);
    case kSigmoid: return 1 / (1 + std::exp(-a));
    case kTanh: return std::tanh(a);
    case kErf: return std::erf(a);
    case kDecay:
      return a < least_decay(sizeof a == 8 ? DType::kFloat64 : DType::kFloat32) ? 0 : std::exp(a);
    case kErfc: return std::erfc(a);
    case kSin: return std::sin(a);
    case kCos: return std::cos(a);
    case kTan: return std::tan(a);
    case kLgamma: return log_gamma(a);
    case kLogAddExp:
      return a == b && std::isinf(a) ? a : std::max(a, b) + std::log1p(std::exp(-std::abs(a - b)));
    case kAtan2: return std::atan2(a, b);
    case kPow: return std::pow(a, b);
    default: fail<InternalError>("{} is not defined for floats", info(op).name);
  }
}

uint64_t integer_power(int64_t base, int64_t exponent) {
  if (exponent < 0 && base != 1 && base != -1) return 0;
  uint64_t result = 1;
  uint64_t square = base;
  for (uint64_t bits = exponent; bits != 0; bits >>= 1, square *= square) {
    if (bits & 1) result *= square;
  }
  return result;
}

/// Unsigned arithmetic wraps around, as PyTorch's integers do.
uint64_t on_integers(ScalarOp op, int width, int64_t a, int64_t b, int64_t c) {
  const uint64_t x = a;
  const uint64_t y = b;
  const bool shifts_out = b < 0 || b >= width;
  if ((op == kDiv || op == kRem) && b == 0) fail<ExecutionError>("{}", kZeroDivisionError);
  switch (op) {
    case kFma: return x * y + c;
    case kAdd: return x + y;
    case kSub: return x - y;
    case kMul: return x * y;
    case kDiv: return b == -1 ? -x : a / b;
    case kRem: return b == -1 ? 0 : a % b;
    case kMaximum:
    case kLarger: return std::max(a, b);
    case kMinimum:
    case kSmaller: return std::min(a, b);
    case kAnd: return x & y;
    case kOr: return x | y;
    case kXor: return x ^ y;
    case kShiftLeft: return shifts_out ? 0 : x << b;
    case kShiftRight: return a >> (shifts_out ? 63 : b);
    case kNeg: return -x;
    case kAbs: return a < 0 ? -x : x;
    case kPow: return integer_power(a, b);
    default: fail<InternalError>("{} is not defined for integers", info(op).name);
  }
}

}  // namespace

Scalar evaluate(ScalarOp op, DType dtype, const Scalar& a, const Scalar& b, const Scalar& c) {
  if (op == kCast) return a.to(dtype);
  if (op == kBitCast) {
    const uint64_t bits = a.bits();
    return Scalar::load(dtype, &bits);
  }
  if (op == kWhere) return a.integer() != 0 ? b : c;
  if (is_comparison(op)) {
    return is_floating(a.dtype()) ? compare_scalars(op, a.real(), b.real())
                                  : compare_scalars(op, a.integer(), b.integer());
  }
  if (is_floating(dtype)) return Scalar(on_reals(op, a.real(), b.real(), c.real())).to(dtype);
  const uint64_t bits = on_integers(op, 8 * size_of(dtype), a.integer(), b.integer(), c.integer());
  return Scalar(static_cast<int64_t>(bits)).to(dtype);
}

}  // namespace fuseline::interp
