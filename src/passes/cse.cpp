#include <unordered_set>

#include "ops/operator.h"
#include "passes/alias_analysis.h"
#include "passes/passes.h"
#include "support/hash.h"
#include "support/ranges.h"

namespace fuseline::passes {
namespace {

bool depends_on_type(const Node& node) {
  const Operator* op = find_operator(node);
  return !op || op->has(kReadsType);
}

bool same_attribute(const Attribute& a, const Attribute& b) {
  if (a.name != b.name || a.value.index() != b.value.index()) return false;
  if (const auto* size = std::get_if<IntExpr>(&a.value)) return *size == std::get<IntExpr>(b.value);
  // Two texts such as `<Tensor>` may stand for different values.
  const auto* datum = std::get_if<Datum>(&a.value);
  return datum && datum->identical(std::get<Datum>(b.value));
}

struct Hash {
  size_t operator()(const Node* node) const {
    size_t seed = std::hash<std::string>()(node->kind);
    for (const Value* input : node->inputs()) seed = hash_combine(seed, input->id());
    for (const Attribute& attribute : node->attributes) {
      if (const auto* datum = std::get_if<Datum>(&attribute.value)) {
        seed = hash_combine(seed, datum->hash());
      } else if (const auto* size = std::get_if<IntExpr>(&attribute.value)) {
        seed = hash_combine(seed, size->constant_term());
      } else {
        seed = hash_combine(seed, std::hash<const Node*>()(node));
      }
    }
    return seed;
  }
};

struct Equal {
  bool operator()(const Node* a, const Node* b) const {
    return a == b || (a->kind == b->kind && a->inputs() == b->inputs() &&
                      a->outputs().size() == b->outputs().size() &&
                      std::ranges::equal(a->attributes, b->attributes, same_attribute) &&
                      (a->outputs().empty() || a->output()->type == b->output()->type ||
                       !depends_on_type(*a)));
  }
};

class Eliminator {
 public:
  explicit Eliminator(const Graph& graph) : aliases_(graph) {}

  bool run(const Block& block) {
    bool changed = false;
    std::vector<Node*> added;
    for (Node* node : block.nodes()) {
      for (const Block* inner : node->blocks()) changed |= run(*inner);
      if (!aliases_.is_pure(*node)) continue;
      const auto [earlier, is_new] = available_.insert(node);
      if (is_new) {
        added.push_back(node);
      } else if (can_merge(**earlier, *node)) {
        merge(**earlier, *node);
        changed = true;
      }
    }
    if (block.owner()) {
      for (Node* node : added) available_.erase(node);
    }
    return changed;
  }

 private:
  /// The caller must not get the same memory twice, nor once for each trip of a loop.
  bool can_merge(const Node& earlier, const Node& later) {
    const auto is_returned = [&](const Value* value) { return aliases_.may_be_returned(value); };
    if (!any_of(later.outputs(), is_returned)) return true;
    return earlier.owner() == later.owner() && !any_of(earlier.outputs(), is_returned);
  }

  void merge(const Node& earlier, Node& later) {
    for (size_t index = 0; index < later.outputs().size(); ++index) {
      aliases_.merge(earlier.outputs()[index], later.outputs()[index]);
      later.outputs()[index]->replace_all_uses_with(earlier.outputs()[index]);
    }
    later.erase();
  }

  AliasAnalysis aliases_;
  std::unordered_set<Node*, Hash, Equal> available_;
};

}  // namespace

bool cse(Graph& graph) { return Eliminator(graph).run(graph.body()); }

}  // namespace fuseline::passes
