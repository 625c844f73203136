#include "fusion/outline.h"

#include <map>

#include "fuseline/support/ranges.h"
#include "fusion/segments.h"
#include "ops/control.h"
#include "ops/primitive.h"

namespace fuseline::backend {
namespace {

IntExpr size_in(const Node& node, std::string_view attribute) {
  return std::get<IntExpr>(node.find_attribute(attribute)->value);
}

std::vector<const Value*> arguments_of(const Graph& graph) {
  std::vector<const Value*> arguments;
  append(arguments, graph.inputs());
  append(arguments, graph.outputs());
  return arguments;
}

/// Turns the blocks of a graph into segments and jumps.
class Outliner {
 public:
  /// The first buffers of `outline` are the graph's arguments.
  Outliner(const Graph& primitives, Outline& outline) : cutter_(primitives), outline_(outline) {
    int buffer = 0;
    for (const Value* value : arguments_of(primitives))
      buffers_[cutter_.memory_of(value)] = buffer++;
  }

  void add_block(const Block& block) {
    std::vector<Node*> nodes;
    std::vector<const Value*> fresh;
    for (Node* node : block.nodes()) {
      if (node->kind == control::kEmpty) {
        fresh.push_back(node->output());
      } else if (!control::is_control(node->kind)) {
        nodes.push_back(node);
      } else {
        add_segment(std::exchange(nodes, {}));
        // It must outlast the iterations of a loop, even if it is first written within one.
        for (const Value* memory : std::exchange(fresh, {}))
          add({.kind = kReserve, .buffer = buffer_of(memory)});
        add_control(*node);
      }
    }
    add_segment(nodes);
  }

 private:
  using enum Action::Kind;

  void add(Action action) { outline_.actions.push_back(std::move(action)); }

  int buffer_of(const Value* first_version) {
    const auto [place, is_new] = buffers_.try_emplace(first_version);
    if (!is_new) return place->second;
    const Datum* constant = first_version->constant();
    return place->second =
               outline_.add_buffer(constant ? Buffer::of(constant->as<Tensor>())
                                            : Buffer::temporary(dtype_of(*first_version),
                                                                layout_of(*first_version).numel()));
  }

  void add_segment(const std::vector<Node*>& nodes) {
    Cutout cutout = cutter_.cut(nodes);
    if (cutout.graph.nodes().empty()) return;
    add({kRun, static_cast<int>(outline_.segments.size())});
    outline_.segments.push_back(
        {&outline_.graphs.emplace_back(std::move(cutout.graph)),
         mapped(cutout.memories, [&](const Value* memory) { return buffer_of(memory); })});
  }

  /// Adds an action that reads the element which is the node's operand.
  void add_reading(const Node& node, Action action) {
    const Value* operand = node.inputs()[0];
    action.buffer = buffer_of(cutter_.memory_of(operand));
    action.value = layout_of(*operand).offset * size_of(dtype_of(*operand));
    add(std::move(action));
  }

  void add_control(const Node& node) {
    if (node.kind == control::kIf) return add_branch(node);
    if (node.kind == control::kLoop) return add_loop(node);
    if (node.kind == control::kRead) {
      outline_.runtime_symbols.push_back(size_in(node, "size"));
      return add_reading(node, {.kind = kLoad, .symbol = outline_.runtime_symbols.back()});
    }
    add({kRaise, static_cast<int>(outline_.raises.size())});
    outline_.raises.push_back(node.attribute("message").as<std::string>());
  }

  void add_branch(const Node& node) {
    const int otherwise = labels_++;
    const int end = labels_++;
    add_reading(node, {kJumpIfNot, otherwise});
    add_block(*node.blocks()[0]);
    add({kJump, end});
    add({kLabel, otherwise});
    add_block(*node.blocks()[1]);
    add({kLabel, end});
  }

  void add_loop(const Node& node) {
    const int start = labels_++;
    const int end = labels_++;
    const IntExpr counter = size_in(node, "counter");
    outline_.runtime_symbols.push_back(counter);
    add({.kind = kAssign, .symbol = counter});
    add({kLabel, start});
    add({kJumpIfAtLeast, end, counter, size_in(node, "iterations")});
    if (!node.inputs().empty()) add_reading(node, {kJumpIfNot, end});
    add_block(*node.blocks()[0]);
    add({.kind = kAssign, .symbol = counter, .value = counter + 1});
    add({kRepeat, start});
    add({kLabel, end});
  }

  const SegmentCutter cutter_;
  Outline& outline_;

  /// The buffer of each memory, by the first version of that memory.
  std::map<const Value*, int> buffers_;

  int labels_ = 0;
};

}  // namespace

Outline outline_segments(Graph& primitives) {
  Outline outline;
  std::vector<int> arguments;
  for (const Value* value : arguments_of(primitives)) {
    arguments.push_back(outline.add_buffer({.kind = Buffer::Kind::kArgument,
                                            .dtype = dtype_of(*value),
                                            .elements = layout_of(*value).numel(),
                                            .argument = static_cast<int>(arguments.size())}));
  }
  if (control::has_control(primitives)) {
    Outliner(primitives, outline).add_block(primitives.body());
  } else {
    outline.segments.push_back({&primitives, arguments});
    outline.actions.push_back({Action::Kind::kRun, 0});
  }
  return outline;
}

}  // namespace fuseline::backend
