#include "fuseline/passes/complexity.h"

#include "fuseline/support/ranges.h"

namespace fuseline {

Complexity complexity(const Graph& graph) {
  Complexity found;
  for (const Node* node : graph.body().all_nodes()) {
    if (node->kind == kConstant || node->kind == "prim::GetAttr") continue;
    found.ifs_loops += node->kind == kIf || node->kind == kLoop;
    found.non_tensor_ops +=
        !any_of(node->outputs(), [](const Value* output) { return output->type.holds_tensor(); });
  }
  return found;
}

}  // namespace fuseline
