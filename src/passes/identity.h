#pragma once

#include "ir/graph.h"
#include "support/ranges.h"

namespace fuseline {

/// Whether `node` may ask if two tensors are one. The answer depends on how inputs overlap, and a
/// branch or a loop that copies a tensor hides it.
inline bool compares_tensors(const Node& node) {
  return (node.kind == "aten::__is__" || node.kind == "aten::__isnot__") &&
         all_of(node.inputs(), [](const Value* input) { return input->type.holds_tensor(); });
}

}  // namespace fuseline
