#include "fuseline/passes/passes.h"
#include "fuseline/support/ranges.h"
#include "passes/alias_analysis.h"
#include "passes/data_checks.h"

namespace fuseline::passes {
namespace {

bool is_settled_assertion(const Node& node) {
  const Datum* condition = node.kind == "aten::_assert_scalar" && !node.inputs().empty()
                               ? node.inputs()[0]->constant()
                               : nullptr;
  return condition && condition->identical(true);
}

class Sweeper {
 public:
  explicit Sweeper(const Graph& graph) : aliases_(graph) {}

  /// Walks backwards, so a write is met after all that could read it, unless the block `repeats`.
  void sweep(const Block& block, bool repeats) {
    note_reads(*block.tail());
    const std::vector<Node*> nodes = block.nodes();
    for (auto place = nodes.rbegin(); place != nodes.rend(); ++place) {
      Node& node = **place;
      if (erase_if_dead(node, repeats)) continue;
      for (const Block* inner : node.blocks()) sweep(*inner, repeats || node.kind != kIf);
      if (node.blocks().empty() || !erase_if_dead(node, repeats)) note_reads(node);
    }
  }

  bool changed = false;

 private:
  void note_reads(const Node& node) {
    for (const Value* input : node.inputs()) aliases_.note_read(input);
  }

  bool only_writes_unread(const Node& node) {
    const Effects effects = effects_of(node);
    if (!node.blocks().empty() || effects.acts_outside()) return false;
    const std::vector<Parameter>& parameters = effects.schema->arguments;
    for (size_t index = 0; index < std::min(parameters.size(), node.inputs().size()); ++index) {
      if (parameters[index].written && aliases_.is_read(node.inputs()[index])) return false;
    }
    return true;
  }

  bool erase_if_dead(Node& node, bool repeats) {
    const auto is_unused = [](const Value* value) { return value->uses().empty(); };
    if (!all_of(node.outputs(), is_unused)) return false;
    if (has_effects(node) && !is_settled_assertion(node) && (repeats || !only_writes_unread(node)))
      return false;
    if (checks_data(node)) return false;
    node.erase();
    changed = true;
    return true;
  }

  AliasAnalysis aliases_;
};

}  // namespace

bool dce(Graph& graph) {
  Sweeper sweeper(graph);
  sweeper.sweep(graph.body(), false);
  return sweeper.changed;
}

}  // namespace fuseline::passes
