#pragma once

#include <string>

#include "fuseline/ir/datum.h"

namespace fuseline {

struct Comparison {
  /// The largest difference between floats, relative to the largest finite one in its tensor.
  double difference = 0;

  /// The first thing that differs by more than rounding; empty if nothing does.
  std::string mismatch;
};

/// Structure, dtypes, sizes, integers, NaNs and infinities must be equal. Other floats may differ
/// by 1e-10 in float64, 1e-4 in float32, 4e-3 in float16 and 3e-2 in bfloat16.
Comparison compare(const Datum& actual, const Datum& expected);

}  // namespace fuseline
