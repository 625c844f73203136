// The scalar operations on vectors, but for the transcendental ones. LLVM leaves some cases
// undefined (a wide shift, a zero divisor, a float out of range); none of those is ever emitted.

#include "codegen/vec.h"

namespace fuseline::codegen {
namespace {

using enum ScalarOp;
namespace intrinsic = llvm::Intrinsic;

llvm::Type* retyped(const Vec& x, DType dtype) {
  return x.builder->type_of(dtype, lanes_of(x.value));
}

Vec resize(const Vec& x, DType to, bool is_signed) {
  return x.with(x.builder->CreateIntCast(x.value, retyped(x, to), is_signed));
}

Vec widen_half(const Vec& x, DType from) {
  if (from == DType::kBFloat16) return (resize(x, DType::kInt32, false) << 16).as_float();
  Builder& builder = *x.builder;
  llvm::Value* half =
      builder.CreateBitCast(x.value, x.value->getType()->getWithNewType(builder.getHalfTy()));
  return x.with(builder.CreateFPExt(half, retyped(x, DType::kFloat32)));
}

Vec narrow_to_half(const Vec& x, DType to) {
  Builder& builder = *x.builder;
  if (to == DType::kFloat16) {
    return x
        .with(
            builder.CreateFPTrunc(x.value, x.value->getType()->getWithNewType(builder.getHalfTy())))
        .bits();
  }
  const Vec rounded = (x.bits() + 0x7FFF + ((x.bits() >> 16) & 1)) >> 16;
  return resize(select(x != x, 0x7FC0, rounded), to, true);
}

Vec float_to_integer(const Vec& x, DType to) {
  const bool is_wide = to == DType::kInt64 || to == DType::kUInt8;
  const double limit = is_wide ? 0x1p63 : 0x1p31;
  const Vec inside = select(abs(x) < limit, x, -limit);
  return resize(x.with(x.builder->CreateFPToSI(
                    inside.value, retyped(x, is_wide ? DType::kInt64 : DType::kInt32))),
                to, true);
}

Vec less(const Vec& a, const Vec& b, DType dtype) {
  return is_unsigned(dtype) ? a.with(a.builder->CreateICmpULT(a.value, b.value)) : a < b;
}

Vec divide_integers(ScalarOp op, DType dtype, const Vec& a, const Vec& b) {
  Builder& builder = *a.builder;
  if (is_unsigned(dtype)) {
    llvm::Value* divisor = select(b == 0, 1, b).value;
    return a.with(op == kDiv ? builder.CreateUDiv(a.value, divisor)
                             : builder.CreateURem(a.value, divisor));
  }
  const Vec divisor = select((b == 0) | (b == -1), 1, b);
  return op == kDiv ? select(b == -1, -a, a / divisor)
                    : a.with(builder.CreateSRem(a.value, divisor.value));
}

Vec shift(ScalarOp op, DType dtype, const Vec& a, const Vec& b) {
  const Vec is_inside = less(b, b.like(a.width()), DType::kUInt8);
  const Vec count = select(is_inside, b, a.width() - 1);
  if (op == kShiftRight && !is_unsigned(dtype)) return a >> count;
  return select(is_inside,
                op == kShiftLeft ? a << count : a.with(a.builder->CreateLShr(a.value, count.value)),
                0);
}

/// Squares and multiplies, from the exponent's lowest bit up.
Vec integer_power(DType dtype, const Vec& base, const Vec& exponent) {
  Builder& builder = *base.builder;
  llvm::BasicBlock* before = builder.GetInsertBlock();
  llvm::BasicBlock* top = builder.new_block();
  llvm::BasicBlock* after = builder.new_block();
  builder.CreateBr(top);
  builder.SetInsertPoint(top);
  const auto carried = [&](const Vec& initial) {
    llvm::PHINode* phi = builder.CreatePHI(initial.value->getType(), 2);
    phi->addIncoming(initial.value, before);
    return base.with(phi);
  };
  const auto carry = [&](const Vec& phi, const Vec& next) {
    llvm::cast<llvm::PHINode>(phi.value)->addIncoming(next.value, top);
    return next;
  };

  const Vec result = carried(base.like(1));
  const Vec square = carried(base);
  const Vec bits = carried(exponent);
  const Vec power = carry(result, select((bits & 1) != 0, result * square, result));
  carry(square, square * square);
  const Vec left = carry(bits, bits.with(builder.CreateLShr(bits.value, 1)));
  builder.CreateCondBr(builder.any((left != 0).value), top, after);
  builder.SetInsertPoint(after);
  return is_unsigned(dtype) ? power : select((exponent < 0) & (base != 1) & (base != -1), 0, power);
}

}  // namespace

Vec convert(const Vec& x, DType from, DType to) {
  if (from == to) return x;
  if (is_half(from)) return convert(widen_half(x, from), DType::kFloat32, to);
  if (is_half(to)) return narrow_to_half(convert(x, from, DType::kFloat32), to);
  if (to == DType::kBool) return x != 0;

  Builder& builder = *x.builder;
  if (is_floating(from)) {
    return is_floating(to) ? x.with(builder.CreateFPCast(x.value, retyped(x, to)))
                           : float_to_integer(x, to);
  }
  if (!is_floating(to)) return resize(x, to, !is_unsigned(from));
  const Vec whole = size_of(from) < 4 ? resize(x, DType::kInt32, !is_unsigned(from)) : x;
  return x.with(builder.CreateSIToFP(whole.value, retyped(x, to)));
}

Vec apply(ScalarOp op, DType dtype, const std::vector<Vec>& operands) {
  const Vec& a = operands[0];
  const Vec& b = operands[operands.size() > 1 ? 1 : 0];
  const bool is_float = is_floating(dtype);
  switch (op) {
    case kWhere: return select(a, b, operands[2]);
    case kFma: return fma(a, b, operands[2]);
    case kAdd: return a + b;
    case kSub: return a - b;
    case kMul: return a * b;
    case kDiv: return is_float ? a / b : divide_integers(op, dtype, a, b);
    case kRem: return is_float ? call_library("fmod", operands) : divide_integers(op, dtype, a, b);
    case kLarger: return select(less(b, a, dtype), a, b);
    case kSmaller: return select(less(a, b, dtype), a, b);
    case kMaximum: return select(a != a, a, apply(kLarger, dtype, operands));
    case kMinimum: return select(a != a, a, apply(kSmaller, dtype, operands));
    case kAnd: return a & b;
    case kOr: return a | b;
    case kXor: return a ^ b;
    case kShiftLeft:
    case kShiftRight: return shift(op, dtype, a, b);
    case kCopySign: return copysign(a, b);
    case kEqual: return a == b;
    case kNotEqual: return a != b;
    case kLess: return less(a, b, dtype);
    case kLessEqual: return is_float ? a <= b : !less(b, a, dtype);
    case kNeg: return -a;
    case kAbs: return is_float ? abs(a) : select(less(a, a.like(0), dtype), -a, a);
    case kFloor: return a.call(intrinsic::floor);
    case kCeil: return a.call(intrinsic::ceil);
    case kTrunc: return a.call(intrinsic::trunc);
    case kRound: return a.call(intrinsic::roundeven);
    case kSqrt: return a.call(intrinsic::sqrt);
    default: return is_float ? apply_math(op, operands) : integer_power(dtype, a, b);
  }
}

}  // namespace fuseline::codegen
