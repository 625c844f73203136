#pragma once

#include <vector>

#include "loops/kernel.h"

namespace fuseline::backend {

/// Takes out of `kernel` the constant that all addresses in a parameter have in common, and returns
/// it for each parameter, in bytes, for the caller to add to the pointer. So kernels that work on
/// different slices of a tensor, as the steps of a recurrence do, become equal.
std::vector<int64_t> hoist_offsets(Kernel& kernel);

/// Makes the addresses in `memory` count from its element `start`.
void move_origin(Kernel& kernel, int memory, const IntExpr& start);

}  // namespace fuseline::backend
