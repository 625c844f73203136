#include "fusion/segments.h"

#include <unordered_map>
#include <unordered_set>

#include "fuseline/support/ranges.h"
#include "ops/control.h"
#include "ops/primitive.h"

namespace fuseline::backend {

SegmentCutter::SegmentCutter(const Graph& primitives) : memories_(primitives.value_count()) {
  for (const Value* input : primitives.inputs()) memories_[input->id()] = input;
  std::vector<Node*> nodes = primitives.body().all_nodes();
  nodes.push_back(primitives.body().tail());
  for (const Node* node : nodes) {
    const bool is_view = node->kind == kView;
    for (const Value* output : node->outputs())
      memories_[output->id()] = is_view || is_write(*node) ? memory_of(node->inputs()[0]) : output;
    if (is_write(*node)) written_.insert(memory_of(node->output()));
    for (const Value* input : is_view ? std::vector<Value*>() : node->inputs())
      users_.emplace(memory_of(input), node);
  }
}

bool SegmentCutter::is_repeatable(const Value* memory) const {
  const Node& node = *memory->node();
  return !written_.contains(memory) &&
         (node.kind == kConstant || is_kind(node, Primitive::Kind::kLiteral) ||
          is_kind(node, Primitive::Kind::kIota));
}

Cutout SegmentCutter::cut(const std::vector<Node*>& nodes) const {
  Cutout cutout;
  Graph& graph = cutout.graph;
  const std::unordered_set<const Node*> inside(nodes.begin(), nodes.end());
  std::unordered_map<const Value*, Value*> copies;
  const auto copy = [&](const Node& node, const std::vector<Value*>& inputs) {
    Node* made = graph.body().append(graph.create(node.kind, inputs, {node.output()->type}));
    made->attributes = node.attributes;
    made->source = node.source;
    return copies[node.output()] = made->output();
  };

  // All versions from before the segment are what the memory holds at its start.
  const std::function<Value*(const Value*)> operand = [&](const Value* value) {
    if (const auto found = copies.find(value); found != copies.end()) return found->second;
    const Node& node = *value->node();
    if (node.kind == kView) return copy(node, {operand(node.inputs()[0])});
    if (memory_of(value) != value) return operand(memory_of(value));
    if (is_repeatable(value)) return copy(node, {});
    cutout.memories.push_back(value);
    return copies[value] = graph.add_input(value->type);
  };

  std::unordered_map<const Value*, Value*> latest;
  for (const Node* node : nodes) {
    if (node->kind == kConstant || node->kind == kView) continue;
    latest[memory_of(node->output())] = copy(*node, mapped(node->inputs(), operand));
  }

  for (const Node* node : nodes) {
    const Value* memory = node->output();
    if (!latest.contains(memory)) continue;
    const auto [first, end] = users_.equal_range(memory);
    const bool is_needed = std::any_of(first, end, [&](const auto& entry) {
      const Node& user = *entry.second;
      return !inside.contains(&user) && (!is_repeatable(memory) || user.outputs().empty());
    });
    if (!is_needed) continue;
    cutout.memories.push_back(memory);
    graph.add_output(latest.at(memory));
  }
  return cutout;
}

}  // namespace fuseline::backend
