#include "passes/alias_analysis.h"
#include "passes/passes.h"
#include "support/ranges.h"

namespace fuseline::passes {
namespace {

bool sweep(const Block& block) {
  bool changed = false;
  const std::vector<Node*> nodes = block.nodes();
  for (auto place = nodes.rbegin(); place != nodes.rend(); ++place) {
    Node& node = **place;
    const auto is_unused = [](const Value* value) { return value->uses().empty(); };
    if (all_of(node.outputs(), is_unused) && !has_effects(node)) {
      node.erase();
      changed = true;
    }
    for (const Block* inner : node.blocks()) changed |= sweep(*inner);
  }
  return changed;
}

}  // namespace

bool dce(Graph& graph) { return sweep(graph.body()); }

}  // namespace fuseline::passes
