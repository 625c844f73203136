#pragma once

#include <vector>

#include "tensor/int_expr.h"

namespace fuseline::loops {

/// A buffer that is needed from step `first` to step `last`, both included.
struct Lifetime {
  IntExpr bytes;
  int first;
  int last;
};

struct ArenaLayout {
  Shape offsets;
  IntExpr bytes;
};

/// Lays out buffers, which come in the order of their first steps, so that those alive at once do
/// not overlap. Each starts on a cache line.
ArenaLayout plan_arena(const std::vector<Lifetime>& buffers);

}  // namespace fuseline::loops
