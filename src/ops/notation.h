#pragma once

// Arithmetic on `Sym`, so that an operator's body reads like its formula. A number takes the dtype
// of the tensor beside it.

#include "ops/sym.h"

namespace fuseline::ops {

/// A tensor or a number, as the operand of a formula.
class Operand {
 public:
  Operand(const Sym& tensor) : tensor_(&tensor) {}
  Operand(double number) : number_(number) {}
  Operand(int number) : number_(number) {}
  Operand(const Scalar& number) : number_(number) {}

  /// As a tensor; `partner` must be one if this is not.
  Sym beside(const Operand& partner) const {
    return tensor_ ? *tensor_ : partner.tensor_->like(number_);
  }

 private:
  const Sym* tensor_ = nullptr;
  Scalar number_;
};

Sym binary(ScalarOp op, const Operand& a, const Operand& b);
Sym where(const Sym& condition, const Operand& a, const Operand& b);

#define FUSELINE_UNARY(name, op) \
  inline Sym name(const Sym& x) { return apply(ScalarOp::op, {x}); }
#define FUSELINE_BINARY(name, op) \
  inline Sym name(const Operand& a, const Operand& b) { return binary(ScalarOp::op, a, b); }

FUSELINE_BINARY(operator+, kAdd)
FUSELINE_BINARY(operator-, kSub)
FUSELINE_BINARY(operator*, kMul)
FUSELINE_BINARY(operator/, kDiv)
FUSELINE_BINARY(operator%, kRem)
FUSELINE_BINARY(operator&, kAnd)
FUSELINE_BINARY(operator|, kOr)
FUSELINE_BINARY(operator^, kXor)
FUSELINE_BINARY(operator<, kLess)
FUSELINE_BINARY(operator<=, kLessEqual)
FUSELINE_BINARY(equal, kEqual)
FUSELINE_BINARY(differ, kNotEqual)
FUSELINE_BINARY(maximum, kMaximum)
FUSELINE_BINARY(minimum, kMinimum)
FUSELINE_BINARY(larger, kLarger)
FUSELINE_BINARY(smaller, kSmaller)
FUSELINE_BINARY(copysign, kCopySign)
FUSELINE_BINARY(atan2, kAtan2)
FUSELINE_BINARY(pow, kPow)
FUSELINE_UNARY(operator-, kNeg)
FUSELINE_UNARY(abs, kAbs)
FUSELINE_UNARY(floor, kFloor)
FUSELINE_UNARY(trunc, kTrunc)
FUSELINE_UNARY(round, kRound)
FUSELINE_UNARY(sqrt, kSqrt)
FUSELINE_UNARY(exp, kExp)
FUSELINE_UNARY(expm1, kExpm1)
FUSELINE_UNARY(log, kLog)
FUSELINE_UNARY(log1p, kLog1p)
FUSELINE_UNARY(sigmoid, kSigmoid)
FUSELINE_UNARY(tanh, kTanh)
FUSELINE_UNARY(erf, kErf)

#undef FUSELINE_UNARY
#undef FUSELINE_BINARY

inline Sym operator>(const Operand& a, const Operand& b) { return b < a; }
inline Sym operator>=(const Operand& a, const Operand& b) { return b <= a; }
inline Sym operator!(const Sym& x) { return equal(x, 0); }
inline Sym isnan(const Sym& x) { return differ(x, x); }
inline Sym fma(const Sym& a, const Sym& b, const Sym& c) {
  return apply(ScalarOp::kFma, {a, b, c});
}

/// `x` within `[low, high]`, and NaN if it is NaN.
inline Sym clamp(const Sym& x, const Operand& low, const Operand& high) {
  return smaller(high, larger(low, x));
}

/// Whether `x` is known to be `value` everywhere.
inline bool is_literal(const Sym& x, double value) {
  return x.literal() && x.literal()->real() == value && x.literal()->imag() == 0;
}

inline Sym scaled(const Sym& x, const Sym& factor) {
  return is_literal(factor, 1) ? x : x * factor;
}

/// A scalar operation as an operator's whole body.
template <ScalarOp op>
Sym unary_body(const Sym& x) {
  return apply(op, {x});
}

template <ScalarOp op>
Sym binary_body(const Sym& a, const Sym& b) {
  return apply(op, {a, b});
}

}  // namespace fuseline::ops
