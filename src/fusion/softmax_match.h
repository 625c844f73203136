#pragma once

#include <optional>
#include <vector>

#include "fuseline/ir/graph.h"
#include "fusion/nest.h"

namespace fuseline::backend {

struct Softmax {
  const Value* scores;
  ZeroRows zero_rows;
  std::vector<const Node*> nodes;
};

/// Whether the primitives that make `value` are a softmax along its last dimension, in row-major
/// order, of which nothing else needs any part.
std::optional<Softmax> match_softmax(const Value* value);

}  // namespace fuseline::backend
