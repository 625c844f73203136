#include "fuseline/passes/passes.h"
#include "fuseline/support/ranges.h"
#include "passes/alias_analysis.h"
#include "passes/node_builder.h"

namespace fuseline::passes {
namespace {

using enum AliasAnalysis::Change;

/// The loop may have no iterations. A node that has types has passed its checks of sizes, and only
/// integers can be bad indices or divisors.
bool cannot_fail(const Node& node) {
  if (node.kind == kConstant || builds_container(node)) return true;
  const auto has_integers = [](const Value* value) {
    const std::optional<DType> dtype = value->type.details().dtype();
    const Node& producer = *value->node();
    if (producer.kind == kListConstruct) {
      return value->type.holds_tensor() && any_of(producer.inputs(), [](const Value* item) {
               return !item->type.details().dtype() || is_integer(*item->type.details().dtype());
             });
    }
    return value->type.holds_tensor() && (!dtype || is_integer(*dtype));
  };
  const auto is_typed = [](const Value* value) {
    return value->type.details().layout().has_value();
  };
  if (node.kind == "aten::size" && !node.inputs().empty()) return is_typed(node.inputs()[0]);
  return find_operator(node) && !effects_of(node).has(kReadsData) &&
         all_of(node.outputs(), is_typed) && !any_of(node.inputs(), has_integers);
}

class Hoister {
 public:
  explicit Hoister(const Graph& graph) : aliases_(graph) {}

  /// Inner loops come first, so a node can leave several.
  void visit(const Block& block) {
    for (Node* node : block.nodes()) {
      for (const Block* inner : node->blocks()) visit(*inner);
      if (node->kind != kLoop) continue;
      for (Node* candidate : node->blocks()[0]->nodes()) {
        if (!is_invariant(*candidate, *node->blocks()[0])) continue;
        candidate->move_before(node);
        changed = true;
      }
    }
  }

  bool changed = false;

 private:
  bool is_invariant(const Node& node, const Block& body) const {
    const auto varies = [&](const Value* input) {
      return is_defined_in(input, &body) || aliases_.may_change_later(input, kWrite);
    };
    // The caller could tell one tensor from one for each iteration.
    const auto is_exposed = [&](const Value* output) {
      return aliases_.may_be_written(output) || aliases_.may_be_returned(output);
    };
    return aliases_.only_computes(node) && !any_of(node.inputs(), varies) &&
           !any_of(node.outputs(), is_exposed) && cannot_fail(node);
  }

  AliasAnalysis aliases_;
};

}  // namespace

bool hoist_invariants(Graph& graph) {
  Hoister hoister(graph);
  hoister.visit(graph.body());
  return hoister.changed;
}

}  // namespace fuseline::passes
