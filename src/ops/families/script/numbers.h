#pragma once

#include "ops/argument.h"

namespace fuseline::ops {

// Python's comparisons of numbers, strings and containers of them.
bool is_equal(const Arg& a, const Arg& b);
bool is_less(const Arg& a, const Arg& b);

}  // namespace fuseline::ops
