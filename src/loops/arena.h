#pragma once

#include <vector>

#include "fuseline/tensor/int_expr.h"

namespace fuseline::backend {

/// A buffer that is needed from the time `first` to the time `last`, both included.
struct Lifetime {
  IntExpr bytes;
  int first;
  int last;
};

struct ArenaLayout {
  Shape offsets;
  IntExpr bytes;
};

/// Lays out buffers, which come in the order of their first uses, so that those alive at once do
/// not overlap. Each starts at a multiple of `kAlignment`.
ArenaLayout plan_arena(const std::vector<Lifetime>& buffers);

}  // namespace fuseline::backend
