#pragma once

// Arithmetic on floats that may derive from a graph's float inputs or from symbolic sizes, without
// tying the plan to their values.

#include <optional>
#include <vector>

#include "ops/argument.h"

namespace fuseline {

enum class Rounding : uint8_t { kDown, kUp, kTowardZero, kNearest };

/// Whether a number gets its value only while a plan runs.
bool depends_on_data(const Arg& number);

/// A bool, an int or a float as a float.
Real to_real(Tracer& tracer, const Arg& number);

/// `op` on numbers: the four of arithmetic, `kPow`, `kSqrt`, `kLarger`, `kSmaller`, `kAbs`, `kExp`
/// or `kLog`.
Real real_arithmetic(Tracer& tracer, ScalarOp op, const std::vector<Arg>& numbers);

/// A float as an int. It stays symbolic if the float is a known ratio.
IntExpr rounded(const Arg& real, Rounding rounding);

/// An int with the sign of `a - b`, if both numbers are known exactly and one is symbolic.
std::optional<IntExpr> exact_order(const Arg& a, const Arg& b);

}  // namespace fuseline
