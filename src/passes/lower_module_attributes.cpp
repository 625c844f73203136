// An attribute is a variable if it is assigned, or is a container that is changed. A tensor that is
// only written in place is none: it stays one memory.

#include <map>
#include <set>

#include "fuseline/support/ranges.h"
#include "ops/state.h"
#include "passes/effects.h"
#include "passes/lower_script.h"

namespace fuseline::passes {
namespace {

using Paths = std::set<std::string>;

const std::string& path_of(const Node& access) {
  return access.attribute("name").as<std::string>();
}

bool is_mutable_container(const Type& type) {
  return type.is(Type::Kind::kList) || type.is(Type::Kind::kDict);
}

bool holds_mutable_container(const Type& type) {
  return is_mutable_container(type) || any_of(type.elements(), holds_mutable_container);
}

bool writes_first_operand(const Node& node) {
  const Schema* schema = node.inputs().empty() ? nullptr : effects_of(node).schema;
  return schema && !schema->arguments.empty() && schema->arguments[0].written;
}

/// `self.total += x` assigns the tensor that it has written.
bool keeps_identity(const Node& assignment) {
  const Node* node = assignment.inputs()[0]->node();
  while (writes_first_operand(*node)) node = node->inputs()[0]->node();
  return node->kind == kGetModuleAttribute && path_of(*node) == path_of(assignment);
}

/// The attributes that the containers `pending` may be, or lie within.
Paths sources_of(std::vector<const Value*> pending) {
  constexpr std::string_view kCopies[] = {"aten::list", "aten::slice", "aten::add", "aten::copy"};
  Paths paths;
  std::set<const Value*> seen;
  while (!pending.empty()) {
    const Value* value = pending.back();
    pending.pop_back();
    if (!holds_mutable_container(value->type) || !seen.insert(value).second) continue;
    const Node* node = value->node();
    if (node->kind == kGetModuleAttribute) {
      paths.insert(path_of(*node));
      continue;
    }
    if (contains(kCopies, node->kind) && !any_of(value->type.elements(), holds_mutable_container))
      continue;
    if (node == node->owner()->head()) node = node->owner()->owner();
    if (!node) continue;
    append(pending, node->inputs());
    for (const Block* block : node->blocks()) append(pending, block->outputs());
  }
  return paths;
}

Paths find_variables(const std::vector<Node*>& nodes) {
  Paths assigned;
  std::vector<const Value*> changed;
  for (const Node* node : nodes) {
    if (node->kind == kSetModuleAttribute && !keeps_identity(*node))
      assigned.insert(path_of(*node));
    if (!node->inputs().empty() && is_mutable_container(node->inputs()[0]->type) &&
        writes_first_operand(*node))
      changed.push_back(node->inputs()[0]);
  }
  assigned.merge(sources_of(std::move(changed)));
  return assigned;
}

/// Passes the present value of each variable along, and through branches and loops.
class VariableThreader {
 public:
  using Values = std::map<std::string, Value*>;

  explicit VariableThreader(Graph& graph) : graph_(graph) {}

  /// A variable that is never read needs no state.
  void run() {
    const std::vector<Node*> nodes = graph_.body().all_nodes();
    const Paths variables = find_variables(nodes);
    if (nodes.empty()) return;
    front_ = graph_.create_constant({})->insert_before(nodes.front());
    Values values;
    for (const Node* node : nodes) {
      if (node->kind == kGetModuleAttribute && variables.contains(path_of(*node)) &&
          !values.contains(path_of(*node)))
        values[path_of(*node)] = add_state(*node);
    }
    front_->erase();
    thread(graph_.body(), values);

    // The writes come in the order of the reads.
    for (const Node* read : graph_.nodes()) {
      if (read->kind != kGetState) continue;
      graph_.body().append(graph_.create(kSetState, {values.at(path_of(*read))}))->attributes =
          read->attributes;
    }
  }

 private:
  /// An assignment may come before the first read, so the state goes to the front of the graph.
  Value* add_state(const Node& read) {
    Value* initial = read.inputs()[0];
    move_to_front(initial->node());
    Node* state = graph_.create(kGetState, {initial}, {read.output()->type})->insert_before(front_);
    state->attributes = {{"name", Datum(path_of(read))}};
    state->output()->name = path_of(read);
    types_[path_of(read)] = read.output()->type;
    return state->output();
  }

  /// An initial value is made of constants and containers alone.
  void move_to_front(Node* node) {
    if (!moved_.insert(node).second) return;
    for (const Value* input : node->inputs()) move_to_front(input->node());
    node->move_before(front_);
  }

  void thread(const Block& block, Values& values) {
    for (Node* node : block.nodes()) {
      if (!node->blocks().empty()) thread_through(*node, values);
      if (node->kind != kGetModuleAttribute && node->kind != kSetModuleAttribute) continue;
      const auto variable = values.find(path_of(*node));
      if (node->kind == kGetModuleAttribute) {
        node->output()->replace_all_uses_with(variable == values.end() ? node->inputs()[0]
                                                                       : variable->second);
      } else if (variable != values.end()) {
        variable->second = node->inputs()[0];
      }
      node->erase();
    }
  }

  /// A variable that is assigned within is a further result, and a loop carries it.
  void thread_through(Node& node, Values& values) {
    Paths assigned;
    for (const Block* block : values.empty() ? std::vector<Block*>() : node.blocks()) {
      for (const Node* inner : block->all_nodes()) {
        if (inner->kind == kSetModuleAttribute && values.contains(path_of(*inner)))
          assigned.insert(path_of(*inner));
      }
    }
    for (const Block* block : node.blocks()) {
      Values inner = values;
      for (const std::string& path : node.kind == kLoop ? assigned : Paths()) {
        node.add_input(values[path]);
        inner[path] = graph_.add_result(block->head(), types_[path]);
      }
      thread(*block, inner);
      for (const std::string& path : assigned) block->add_output(inner[path]);
    }
    for (const std::string& path : assigned) values[path] = graph_.add_result(&node, types_[path]);
  }

  Graph& graph_;
  Node* front_ = nullptr;  ///< It stands for a while after the states, and before all else.
  std::set<const Node*> moved_;
  std::map<std::string, Type> types_;
};

}  // namespace

void lower_module_attributes(Graph& graph) { VariableThreader(graph).run(); }

}  // namespace fuseline::passes
