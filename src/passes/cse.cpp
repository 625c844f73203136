#include "fuseline/passes/passes.h"
#include "fuseline/support/ranges.h"
#include "passes/alias_analysis.h"
#include "support/hash.h"
#include "support/scoped_table.h"

namespace fuseline::passes {
namespace {

using enum AliasAnalysis::Change;

bool depends_on_type(const Node& node) {
  return node.kind == kConstant || effects_of(node).has(kReadsType);
}

uint32_t hash_of(const Node& node) {
  size_t seed = std::hash<std::string>()(node.kind);
  for (const Value* input : node.inputs()) seed = hash_combine(seed, input->id());
  for (const Attribute& attribute : node.attributes) {
    if (const auto* datum = std::get_if<Datum>(&attribute.value)) {
      seed = hash_combine(seed, datum->hash());
    } else if (const auto* size = std::get_if<IntExpr>(&attribute.value)) {
      seed = hash_combine(seed, size->constant_term());
    } else {
      seed = hash_combine(seed, std::hash<const Node*>()(&node));
    }
  }
  return seed;
}

bool same_computation(const Node& a, const Node& b) {
  const auto same_type = [](const Value* x, const Value* y) { return x->type == y->type; };
  return a.kind == b.kind && a.inputs() == b.inputs() && a.outputs().size() == b.outputs().size() &&
         std::ranges::equal(a.attributes, b.attributes, &Attribute::identical) &&
         (std::ranges::equal(a.outputs(), b.outputs(), same_type) || !depends_on_type(a));
}

class Eliminator {
 public:
  explicit Eliminator(const Graph& graph) : aliases_(graph) {
    available_.reserve(graph.value_count());
  }

  bool run(const Block& block) {
    bool changed = false;
    const size_t outer = available_.size();
    for (Node* node : block.nodes()) {
      for (const Block* inner : node->blocks()) changed |= run(*inner);
      if (!can_be_shared(*node)) continue;

      // Only the latest equal node is tried: the writes that follow it follow the others too.
      const uint32_t hash = hash_of(*node);
      const Node* const* earlier =
          available_.find(hash, [&](const Node* other) { return same_computation(*other, *node); });
      if (earlier && reads_the_same(**earlier, *node) && !caller_could_tell(**earlier, *node)) {
        merge(**earlier, *node);
        changed = true;
      } else {
        available_.push(hash, node);
      }
    }
    if (block.owner()) available_.truncate(outer);
    return changed;
  }

 private:
  bool can_be_shared(const Node& node) const {
    const auto is_written = [&](const Value* value) {
      return aliases_.may_change_later(value, kWrite);
    };
    return aliases_.only_computes(node) &&
           (!any_of(node.outputs(), is_written) || aliases_.only_refers(node));
  }

  bool reads_the_same(const Node& earlier, const Node& later) const {
    const auto is_written = [&](const Value* input) {
      return aliases_.may_change_between(input, kWrite, earlier.output(), later);
    };
    return !any_of(later.inputs(), is_written) ||
           (aliases_.only_refers(earlier) && aliases_.only_refers(later));
  }

  /// The caller must not get the same memory twice, nor once for each iteration of a loop.
  bool caller_could_tell(const Node& earlier, const Node& later) const {
    for (size_t index = 0; index < later.outputs().size(); ++index) {
      if (aliases_.may_be_returned(later.outputs()[index]) &&
          (earlier.owner() != later.owner() ||
           aliases_.may_be_returned(earlier.outputs()[index]))) {
        return true;
      }
    }
    return false;
  }

  void merge(const Node& earlier, Node& later) {
    for (size_t index = 0; index < later.outputs().size(); ++index) {
      aliases_.merge(earlier.outputs()[index], later.outputs()[index]);
      later.outputs()[index]->replace_all_uses_with(earlier.outputs()[index]);
    }
    later.erase();
  }

  AliasAnalysis aliases_;
  ScopedTable<const Node*> available_;
};

}  // namespace

bool cse(Graph& graph) { return Eliminator(graph).run(graph.body()); }

}  // namespace fuseline::passes
