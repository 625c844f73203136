// The graphs that a recording gives. See `recorder.h`.

#include <ranges>

#include "capture/recorder.h"
#include "fuseline/support/ranges.h"

namespace fuseline {
namespace {

/// Python code asks for many sizes that it never uses.
void erase_unused_numbers(const Block& block) {
  const auto is_needed = [](const Value* output) {
    return !output->uses().empty() || (output->type.is(Type::Kind::kTensor) && !output->constant());
  };
  const auto takes_tensors = [](const Value* input) { return input->type.holds_tensor(); };
  const std::vector<Node*> nodes = block.nodes();
  for (Node* node : nodes | std::views::reverse) {
    for (const Block* inner : node->blocks()) erase_unused_numbers(*inner);
    const bool is_question = node->kind == "aten::sym_size" || node->kind == kListConstruct ||
                             !any_of(node->inputs(), takes_tensors);
    if (is_question && !node->outputs().empty() && !any_of(node->outputs(), is_needed))
      node->erase();
  }
}

}  // namespace

Recorder::Piece Recorder::cut(const Values& wanted) {
  Piece piece;
  Graph::Copies copies;
  Node* front = piece.graph.body().append(piece.graph.create_constant({}));

  // Constants, lists and views of weights are made again by each piece that needs them.
  const std::function<Value*(const Value*)> outer = [&](const Value* value) {
    if (known(value).is_held) {
      piece.inputs.push_back(const_cast<Value*>(value));
      return piece.graph.add_input(value->type, value->name);
    }
    for (const Value* input : value->node()->inputs()) {
      if (!copies.contains(input)) copies[input] = outer(input);
    }
    Node* copy = piece.graph.append_copy(*value->node(), piece.graph.body(), copies, outer);
    if (copy->kind == kConstant) copy->move_before(front);
    return copies.at(value);
  };
  const auto copy_of = [&](const Value* value) {
    if (!copies.contains(value)) copies[value] = outer(value);
    return copies.at(value);
  };

  const auto is_held = [&](const Value* value) { return known(value).is_held; };
  for (const Node* node : std::exchange(pending_, {})) {
    if (any_of(node->outputs(), is_held)) continue;
    // What its blocks take from outside must be there before the node is.
    for (const Block* block : node->blocks()) {
      std::vector<Node*> users = block->all_nodes();
      users.push_back(block->tail());
      for (const Node* user : users) {
        for (const Value* input : user->inputs()) {
          if (input->node()->owner() == &builder_.graph.body()) copy_of(input);
        }
      }
    }
    for (const Value* input : node->inputs()) copy_of(input);
    piece.graph.append_copy(*node, piece.graph.body(), copies, outer);
  }
  for (const Value* value : wanted) piece.graph.add_output(copy_of(value));
  for (const Value* value : wanted) known(value).is_held |= !views_weight(value);
  return piece;
}

Graph Recorder::finish(const Values& outputs) {
  require<Unsupported>(next_answer_ == answers_.size(),
                       "with dynamic sizes, the code calls other operators than before");
  const Block& body = builder_.graph.body();
  for (Value* output : outputs) {
    body.add_output(output);
    if (arg(output).is<Sym>()) fingerprint_.add(arg(output));
  }
  Graph graph = builder_.graph.clone();
  body.tail()->clear_inputs();
  erase_unused_numbers(graph.body());
  return graph;
}

}  // namespace fuseline
