#pragma once

// LLVM values with arithmetic on them, so that numerical code reads like its formulas.

#include <llvm/IR/IRBuilder.h>
#include <llvm/IR/Module.h>

#include <functional>
#include <string_view>
#include <vector>

#include "ops/primitive.h"
#include "target/target.h"

namespace fuseline::codegen {

/// An instruction builder that knows its processor.
class Builder : public llvm::IRBuilder<> {
 public:
  Builder(llvm::Module& module, const backend::Target& target)
      : IRBuilder(module.getContext()), module(module), target(target) {}

  /// In registers, a bool is one bit and a 16-bit float is its bits. One lane is a scalar.
  llvm::Type* type_of(DType dtype, int lanes = 1);
  llvm::BasicBlock* new_block();

  /// Stack space that is set aside once, on entry to the function.
  llvm::Value* allocate(llvm::Type* type, int64_t count = 1);

  /// Runs `body` if `condition` holds, which is rare. The body must not define values for later.
  void rarely(llvm::Value* condition, const std::function<void()>& body);

  /// Runs `body` on each int64 in `[begin, end)`.
  void loop(llvm::Value* begin, llvm::Value* end, const std::function<void(llvm::Value*)>& body);

  llvm::Value* broadcast(llvm::Value* value, int lanes);

  /// The lanes `[first, first + count)` of `value`; those that it lacks are undefined.
  llvm::Value* slice(llvm::Value* value, int first, int count);
  llvm::Value* concatenate(llvm::Value* low, llvm::Value* high);
  llvm::Value* any(llvm::Value* mask);

  llvm::Module& module;
  const backend::Target& target;
};

int lanes_of(const llvm::Value* value);

/// A scalar or a vector of floats, signed integers or bools.
struct Vec {
  Builder* builder;
  llvm::Value* value;

  bool is_float() const { return value->getType()->isFPOrFPVectorTy(); }
  int width() const { return static_cast<int>(value->getType()->getScalarSizeInBits()); }

  Vec with(llvm::Value* other) const { return {builder, other}; }

  /// A constant of this value's type.
  Vec like(double number) const;
  Vec like_integer(int64_t number) const;

  /// The same bits as integers or as floats.
  Vec bits() const;
  Vec as_float() const;

  Vec call(llvm::Intrinsic::ID intrinsic, const std::vector<Vec>& more = {}) const;
};

/// A `Vec`, or a number that takes the type of the `Vec` beside it.
struct Operand {
  Operand(const Vec& vec) : vec(vec) {}
  Operand(double number) : number(number) {}

  Vec beside(const Operand& other) const { return vec.value ? vec : other.vec.like(number); }

  Vec vec{};
  double number = 0;
};

Vec operator+(const Operand& a, const Operand& b);
Vec operator-(const Operand& a, const Operand& b);
Vec operator*(const Operand& a, const Operand& b);
Vec operator/(const Operand& a, const Operand& b);
Vec operator&(const Operand& a, const Operand& b);
Vec operator|(const Operand& a, const Operand& b);
Vec operator^(const Operand& a, const Operand& b);
Vec operator<<(const Operand& a, const Operand& b);
Vec operator>>(const Operand& a, const Operand& b);
Vec operator-(const Vec& x);
Vec operator!(const Vec& x);

// Comparisons are false for NaN, but for `!=`.
Vec operator==(const Operand& a, const Operand& b);
Vec operator!=(const Operand& a, const Operand& b);
Vec operator<(const Operand& a, const Operand& b);
Vec operator<=(const Operand& a, const Operand& b);
inline Vec operator>(const Operand& a, const Operand& b) { return b < a; }
inline Vec operator>=(const Operand& a, const Operand& b) { return b <= a; }

Vec select(const Vec& condition, const Operand& a, const Operand& b);
Vec fma(const Vec& a, const Operand& b, const Operand& c);
inline Vec abs(const Vec& x) { return x.call(llvm::Intrinsic::fabs); }
inline Vec copysign(const Vec& x, const Vec& sign) {
  return x.call(llvm::Intrinsic::copysign, {sign});
}

/// These keep a NaN in `x`.
inline Vec at_most(const Vec& x, double limit) { return select(x > limit, limit, x); }
inline Vec at_least(const Vec& x, double limit) { return select(x < limit, limit, x); }

/// Calls the C library's function `name`, or its float32 form, on each lane.
Vec call_library(std::string_view name, const std::vector<Vec>& operands);

/// `op` on operands of `dtype` with equal lanes. A zero integer divisor gives an arbitrary result.
Vec apply(ScalarOp op, DType dtype, const std::vector<Vec>& operands);
Vec convert(const Vec& x, DType from, DType to);

/// The transcendental functions, for float32 and float64.
Vec apply_math(ScalarOp op, const std::vector<Vec>& operands);

}  // namespace fuseline::codegen
