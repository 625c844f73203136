#pragma once

// Questions about sizes that may be symbolic. Where the answer is not the same for all values, it
// is the answer for the call being compiled, and a guard records what the plan now relies on.

#include "fuseline/support/error.h"
#include "fuseline/tensor/int_expr.h"
#include "fuseline/tensor/tensor.h"

namespace fuseline {

struct Guard {
  enum class Relation : uint8_t { kZero, kNotZero, kNotNegative };

  IntExpr expr;
  Relation relation;

  bool accepts(int64_t value) const;
  bool operator==(const Guard&) const = default;
};

/// Thrown when an answer depends on a value that is not at hand, as in a pass run without a call.
class Undecided : public Unsupported {
 public:
  using Unsupported::Unsupported;
};

/// An int that gets its value while a plan runs: a loop's counter, below `extent`, or else one that
/// is read from a tensor. Only what holds for all its values can be decided.
IntExpr runtime_symbol(size_t number, const std::optional<IntExpr>& extent = std::nullopt);
bool depends_on_run(const IntExpr& expr);
bool depends_on_run(const Shape& shape);

bool decide_equal(const IntExpr& a, const IntExpr& b);
bool decide_equal(const Shape& a, const Shape& b);
bool decide_less(const IntExpr& a, const IntExpr& b);

/// The value of `expr` in this call, to which the plan is then tied.
int64_t pin(const IntExpr& expr);
Dims pin(const Shape& shape);

/// Whether `size` is a symbol that stands for 0 too. Its hint is positive all the same, so code for
/// the general case is made, and what relies on its being positive leaves a guard.
bool may_be_zero(const IntExpr& size);

/// `sizes`, with each that is below 1 in this call pinned. So a symbolic size is positive, unless
/// it `may_be_zero` or `is_data_size`.
Shape settled(Shape sizes);

/// The value of `expr` in this call. It records nothing.
int64_t hinted_value(const IntExpr& expr);

/// A typical value of `expr`, for choices that cannot change a result. It records nothing.
int64_t estimate(const IntExpr& expr);

}  // namespace fuseline
