#pragma once

#include "ir/graph.h"
#include "support/ranges.h"

namespace fuseline {

/// Whether `node` may ask if two tensors are one. The answer depends on which inputs are one
/// object, and a branch or a loop that copies a tensor hides it.
inline bool compares_tensors(const Node& node) {
  return (node.kind == "aten::__is__" || node.kind == "aten::__isnot__") &&
         all_of(node.inputs(), [](const Value* input) { return input->type.holds_tensor(); });
}

inline bool compares_tensors(const Graph& graph) {
  return any_of(graph.body().all_nodes(), [](const Node* node) { return compares_tensors(*node); });
}

}  // namespace fuseline
