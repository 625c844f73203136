#pragma once

#include <cstdint>

#include "fuseline/ir/graph.h"

namespace fuseline {

/// What a graph has besides tensor work, in all its blocks.
struct Complexity {
  int64_t ifs_loops = 0;

  /// Operators with no tensor in their results, but for constants and reads of attributes.
  int64_t non_tensor_ops = 0;
};

Complexity complexity(const Graph& graph);

}  // namespace fuseline
