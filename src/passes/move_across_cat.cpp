#include <unordered_set>

#include "fuseline/passes/passes.h"
#include "fuseline/support/ranges.h"
#include "ops/operator.h"
#include "passes/alias_analysis.h"

namespace fuseline::passes {
namespace {

bool has_trait(const Node& node, Traits trait) {
  const Operator* op = find_operator(node);
  return op && op->has(trait) && node.outputs().size() == 1;
}

class Mover {
 public:
  explicit Mover(Graph& graph) : graph_(graph), aliases_(graph) {}

  bool try_to_move(Node& node) {
    if (!has_trait(node, kElementwise)) return false;
    std::vector<Value*> tensors = node.inputs();
    std::erase_if(tensors, [](const Value* input) { return !input->type.holds_tensor(); });
    if (tensors.size() != 1 || tensors[0]->uses().size() != 1) return false;

    Node& cat = *tensors[0]->node();
    if (!has_trait(cat, kConcatenates) || cat.owner() != node.owner()) return false;
    Node& list = *cat.inputs()[0]->node();
    if (list.kind != kListConstruct || !has_one_dtype(list)) return false;
    if (!aliases_.only_computes(node) || !parts_last_until(node, cat)) return false;

    move(node, cat, list);
    return true;
  }

 private:
  /// The moved operators read the parts where `node` stands, not where `cat` did. One that may
  /// return its operand would pass that need on to the next move.
  bool parts_last_until(const Node& node, const Node& cat) const {
    const Value* parts = cat.inputs()[0];
    if (!aliases_.may_be_written(parts)) return true;
    const Effects effects = effects_of(node);
    return !effects.has(kMayAlias) && !effects.schema->results[0].aliased &&
           !aliases_.may_be_resized(parts) &&
           !aliases_.may_change_between(parts, AliasAnalysis::Change::kWrite, cat.output(), node);
  }

  bool has_one_dtype(const Node& list) const {
    const auto dtype = [](const Value* part) { return part->type.details().dtype_name; };
    return made_here_.contains(&list) ||
           (!list.inputs().empty() && all_of(list.inputs(), [&](const Value* part) {
             return !dtype(part).empty() && dtype(part) == dtype(list.inputs()[0]);
           }));
  }

  /// A copy of `model` just before `position`, with `replacement` for its input `replaced`.
  Value* copy(const Node& model, Value* replaced, Value* replacement, const Type& type,
              Node& position) {
    std::vector<Value*> inputs = model.inputs();
    std::replace(inputs.begin(), inputs.end(), replaced, replacement);
    Node* node = graph_.create(model.kind, inputs, {type})->insert_before(&position);
    node->attributes = model.attributes;
    node->source = model.source;
    return node->output();
  }

  void move(Node& node, Node& cat, Node& list) {
    const std::string& dtype = node.output()->type.details().dtype_name;
    const auto parts = mapped(list.inputs(), [&](Value* part) {
      const TensorType& old = part->type.details();
      const Type type =
          dtype.empty()
              ? Type::tensor()
              : Type::tensor({.dtype_name = dtype, .sizes = old.sizes, .device = old.device});
      return copy(node, cat.output(), part, type, node);
    });
    Node* new_list = graph_.create(kListConstruct, parts, {Type::list(Type::tensor())});
    made_here_.insert(new_list->insert_before(&node));

    Value* result = copy(cat, list.output(), new_list->output(), node.output()->type, node);
    result->name = node.output()->name;
    node.output()->replace_all_uses_with(result);
    node.erase();
    cat.erase();
    if (list.output()->uses().empty()) list.erase();
  }

  Graph& graph_;
  AliasAnalysis aliases_;

  /// One operator on one dtype gives one dtype, even where the graph does not say which.
  std::unordered_set<const Node*> made_here_;
};

}  // namespace

bool move_across_cat(Graph& graph) {
  Mover mover(graph);
  bool changed = false;
  for (Node* node : graph.body().all_nodes()) changed |= mover.try_to_move(*node);
  return changed;
}

}  // namespace fuseline::passes
