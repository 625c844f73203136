#pragma once

#include "fuseline/ir/graph.h"
#include "fuseline/support/ranges.h"

namespace fuseline {

/// Whether `node` may ask if two tensors are one. The answer depends on which inputs are one
/// object, and a branch or a loop that copies a tensor hides it.
inline bool compares_tensors(const Node& node) {
  return (node.kind == "aten::__is__" || node.kind == "aten::__isnot__") &&
         all_of(node.inputs(), [](const Value* input) { return input->type.holds_tensor(); });
}

/// Whether sizes and strides decide if the result of `node` is a copy, or views its first input.
inline bool copies_if_needed(const Node& node) {
  constexpr std::string_view kKinds[] = {"aten::contiguous", "aten::flatten", "aten::ravel",
                                         "aten::reshape", "aten::reshape_as"};
  if (node.kind != "aten::to") return contains(kKinds, node.kind);
  const Type& last = node.inputs().back()->type;
  return !last.is(Type::Kind::kNone) && !last.is(Type::Kind::kBool);
}

inline bool compares_tensors(const Graph& graph) {
  return any_of(graph.body().all_nodes(), [](const Node* node) { return compares_tensors(*node); });
}

}  // namespace fuseline
