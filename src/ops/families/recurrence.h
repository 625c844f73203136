#pragma once

#include "ops/table.h"

namespace fuseline::ops {

/// The number of steps in time, each of which becomes calls of its own in the plan.
inline int64_t count_steps(const IntExpr& length) {
  constexpr int64_t kMaxSteps = 1 << 14;
  const int64_t steps = pin(length);
  require(steps > 0, "the sequence must not be empty");
  require<Unsupported>(steps <= kMaxSteps, "a sequence may have at most {} steps", kMaxSteps);
  return steps;
}

}  // namespace fuseline::ops
