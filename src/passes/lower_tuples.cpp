// First each constant, branch and loop that gives a tuple is made to give the items, with a
// `TupleConstruct` behind it. Then every read of a constructed tuple goes straight to the item.

#include <unordered_map>

#include "fuseline/passes/passes.h"
#include "fuseline/support/error.h"
#include "fuseline/support/ranges.h"

namespace fuseline::passes {
namespace {

constexpr std::string_view kTupleUnpack = "prim::TupleUnpack";

bool has_tuple_type(const Value* value) { return value->type.is(Type::Kind::kTuple); }

bool is_constructed(const Value* value) { return value->node()->kind == kTupleConstruct; }

Value* construct(Graph& graph, const std::vector<Value*>& items, Node* before) {
  const Type type = Type::tuple(mapped(items, [](const Value* item) { return item->type; }));
  return graph.create(kTupleConstruct, items, {type})->insert_before(before)->output();
}

/// The items of a tuple that has the type `type`, or is constructed.
std::vector<Value*> items_of(Graph& graph, Value* tuple, const Type& type, Node* before) {
  if (is_constructed(tuple)) return tuple->node()->inputs();
  if (tuple->node()->kind != kUninitialized)
    return graph.create(kTupleUnpack, {tuple}, type.elements())->insert_before(before)->outputs();
  return mapped(type.elements(), [&](const Type& item) {
    return graph.create(kUninitialized, {}, {item})->insert_before(before)->output();
  });
}

Value* split_constant(Graph& graph, const Datum& datum, Node* before) {
  if (!datum.is<Tuple>()) return graph.create_constant(datum)->insert_before(before)->output();
  const auto split = [&](const Datum& item) { return split_constant(graph, item, before); };
  return construct(graph, mapped(*datum.items(), split), before);
}

/// Replaces a branch or a loop by one that carries the items of its tuples. A node's results cannot
/// be removed, nor its blocks moved, so the replacement is a copy.
class Widener {
 public:
  explicit Widener(Graph& graph) : graph_(graph) {}

  Node* widen(Node* node) {
    const std::vector<Value*>& results = node->outputs();
    Node* wide = create_like(*node);
    // A loop's carried values come last, behind the trip count, the counter or the condition.
    pass_items(node->inputs(), node->kind == kLoop ? results : std::vector<Value*>(), wide, node);
    wide->insert_before(node);

    for (const Block* block : node->blocks()) {
      const Block& copy = *graph_.add_block(wide);
      for (size_t index = 0; index < block->inputs().size(); ++index) {
        const Value* input = block->inputs()[index];
        const bool carries_tuple = index > 0 && has_tuple_type(results[index - 1]);
        const Type type = carries_tuple ? results[index - 1]->type : input->type;
        copies_[input] = receive_items(type, input->name, copy.head(), copy.tail());
      }
      copy_nodes(*block, copy);
      pass_items(block->outputs(), results, copy.tail(), copy.tail());
    }

    for (Value* result : results)
      result->replace_all_uses_with(receive_items(result->type, result->name, wide, node));
    node->erase();
    return wide;
  }

 private:
  Value* copy_of(Value* value) const {
    const auto found = copies_.find(value);
    return found == copies_.end() ? value : found->second;
  }

  Node* create_like(const Node& node) const {
    Node* copy = graph_.create(node.kind);
    copy->attributes = node.attributes;
    copy->source = node.source;
    return copy;
  }

  void copy_ends(const Node& node, Node* copy) {
    for (Value* input : node.inputs()) copy->add_input(copy_of(input));
    for (const Value* output : node.outputs())
      copies_[output] = graph_.add_result(copy, output->type, output->name);
  }

  void copy_nodes(const Block& from, const Block& to) {
    for (const Node* node : from.nodes()) {
      Node* copy = to.append(create_like(*node));
      copy_ends(*node, copy);
      for (const Block* block : node->blocks()) {
        const Block& inner = *graph_.add_block(copy);
        copy_ends(*block->head(), inner.head());
        copy_nodes(*block, inner);
        copy_ends(*block->tail(), inner.tail());
      }
    }
  }

  void pass_item(Value* value, const Type& type, Node* user, Node* before) {
    if (!type.is(Type::Kind::kTuple)) return user->add_input(value);
    const std::vector<Value*> items = items_of(graph_, value, type, before);
    require(items.size() == type.elements().size(), "a tuple of {} items is declared as {}",
            items.size(), type.str());
    for (size_t index = 0; index < items.size(); ++index)
      pass_item(items[index], type.elements()[index], user, before);
  }

  /// Gives `values` to `user`, the last of them taken apart by the types of `results`.
  void pass_items(const std::vector<Value*>& values, const std::vector<Value*>& results, Node* user,
                  Node* before) {
    const size_t first = values.size() - results.size();
    for (size_t index = 0; index < values.size(); ++index) {
      const Type type = index < first ? Type() : results[index - first]->type;
      pass_item(copy_of(values[index]), type, user, before);
    }
  }

  /// A value of type `type`, put together from new results of `producer`.
  Value* receive_items(const Type& type, const std::string& name, Node* producer, Node* before) {
    if (!type.is(Type::Kind::kTuple)) return graph_.add_result(producer, type, name);
    const auto receive = [&](const Type& item) {
      return receive_items(item, name, producer, before);
    };
    return construct(graph_, mapped(type.elements(), receive), before);
  }

  Graph& graph_;
  std::unordered_map<const Value*, Value*> copies_;
};

bool split_producers(Graph& graph, const Block& block) {
  bool changed = false;
  for (Node* node : block.nodes()) {
    const Datum* constant = node->kind == kConstant ? node->output()->constant() : nullptr;
    if (constant && constant->is<Tuple>()) {
      node->output()->replace_all_uses_with(split_constant(graph, *constant, node));
      node->erase();
      changed = true;
    } else if ((node->kind == kIf || node->kind == kLoop) &&
               any_of(node->outputs(), has_tuple_type)) {
      node = Widener(graph).widen(node);
      changed = true;
    }
    for (const Block* inner : node->blocks()) changed |= split_producers(graph, *inner);
  }
  return changed;
}

/// The values that `node` takes from a constructed tuple, if it does and they are known.
std::optional<std::vector<Value*>> items_read(const Node& node) {
  if (node.inputs().empty() || !is_constructed(node.inputs()[0])) return std::nullopt;
  const std::vector<Value*>& items = node.inputs()[0]->node()->inputs();
  if (node.kind == kTupleUnpack) return items;
  if (node.kind != "prim::TupleIndex" || node.inputs().size() != 2) return std::nullopt;

  const Datum* constant = node.inputs()[1]->constant();
  if (!constant || !constant->is<int64_t>()) return std::nullopt;
  const int64_t index = constant->as<int64_t>();
  const int64_t size = std::ssize(items);
  if (index < -size || index >= size) return std::nullopt;
  return std::vector{items[index < 0 ? index + size : index]};
}

bool forward_items(const Graph& graph) {
  bool changed = false;
  for (Node* node : graph.body().all_nodes()) {
    const std::optional<std::vector<Value*>> items = items_read(*node);
    if (!items || items->size() != node->outputs().size()) continue;
    for (size_t index = 0; index < items->size(); ++index)
      node->outputs()[index]->replace_all_uses_with((*items)[index]);
    node->erase();
    changed = true;
  }
  return changed;
}

bool flatten_outputs(Graph& graph) {
  Node* tail = graph.body().tail();
  std::vector<Value*> pending(graph.outputs().rbegin(), graph.outputs().rend());
  tail->clear_inputs();

  bool changed = false;
  while (!pending.empty()) {
    Value* value = pending.back();
    pending.pop_back();
    if (has_tuple_type(value) || is_constructed(value)) {
      const std::vector<Value*> items = items_of(graph, value, value->type, tail);
      pending.insert(pending.end(), items.rbegin(), items.rend());
      changed = true;
    } else {
      tail->add_input(value);
    }
  }
  return changed;
}

bool erase_unused_tuples(const Graph& graph) {
  bool changed = false;
  const std::vector<Node*> nodes = graph.body().all_nodes();
  for (auto place = nodes.rbegin(); place != nodes.rend(); ++place) {
    Node& node = **place;
    const bool makes_tuple = node.kind == kTupleConstruct ||
                             (node.kind == kUninitialized && node.outputs().size() == 1 &&
                              has_tuple_type(node.output()));
    if (!makes_tuple || !node.output()->uses().empty()) continue;
    node.erase();
    changed = true;
  }
  return changed;
}

}  // namespace

bool lower_tuples(Graph& graph) {
  bool changed = split_producers(graph, graph.body());
  changed |= forward_items(graph);
  changed |= flatten_outputs(graph);
  changed |= erase_unused_tuples(graph);
  return changed;
}

}  // namespace fuseline::passes
