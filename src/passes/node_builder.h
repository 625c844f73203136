#pragma once

#include <variant>
#include <vector>

#include "fuseline/ir/graph.h"

namespace fuseline::passes {

/// Adds nodes before one, with its source.
class NodeBuilder {
 public:
  /// A value, or a constant.
  using Operand = std::variant<Value*, Datum>;

  NodeBuilder(Graph& graph, Node* position) : graph_(graph), position_(position) {}

  Value* value_of(const Operand& operand) const {
    if (Value* const* value = std::get_if<Value*>(&operand)) return *value;
    return graph_.create_constant(std::get<Datum>(operand))->insert_before(position_)->output();
  }

  Node* node(std::string_view kind, const std::vector<Operand>& operands,
             const std::vector<Type>& types) const {
    Node* made = graph_.create(kind, {}, types);
    for (const Operand& operand : operands) made->add_input(value_of(operand));
    made->source = position_->source;
    return made->insert_before(position_);
  }

  Value* tensor(std::string_view kind, const std::vector<Operand>& operands) const {
    return node(kind, operands, {Type::tensor()})->output();
  }

  Value* integer(std::string_view kind, const std::vector<Operand>& operands) const {
    return node(kind, operands, {Type::Kind::kInt})->output();
  }

  /// Erases the node that others were added before, whose one output gives way to `value`.
  void replace_by(Value* value) const {
    position_->output()->replace_all_uses_with(value);
    position_->erase();
  }

 private:
  Graph& graph_;
  Node* position_;
};

/// Whether `value` is defined in `block`, or in one within it.
inline bool is_defined_in(const Value* value, const Block* block) {
  const Block* owner = value->node()->owner();
  while (owner != block && owner->owner()) owner = owner->owner()->owner();
  return owner == block;
}

inline bool is_constant(const Value* value, const Datum& wanted) {
  return value->constant() && value->constant()->identical(wanted);
}

}  // namespace fuseline::passes
