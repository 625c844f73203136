#include "capture/standalone.h"

#include <map>
#include <set>

#include "capture/assumptions.h"
#include "formats/graph_builder.h"
#include "fuseline/passes/passes.h"
#include "fuseline/support/ranges.h"
#include "ir/arguments.h"

namespace fuseline {
namespace {

using Values = std::vector<Value*>;

const std::string& message_of(const Node& assertion) {
  return assertion.inputs()[1]->constant()->as<std::string>();
}

std::set<std::string> assumptions_of(const Graph& graph) {
  std::set<std::string> messages;
  for (const Node* node : graph.body().all_nodes()) {
    if (node->kind == kAssertion) messages.insert(message_of(*node));
  }
  return messages;
}

/// The text of what the graph computes, without its assumptions and the types that follow.
std::string work_of(const Graph& graph) {
  Graph bare = graph.clone();
  for (Node* node : bare.nodes()) {
    if (node->kind == kAssertion || node->kind == kSizeRange) node->erase();
  }
  passes::dce(bare);
  std::string text;
  std::map<const Value*, size_t> numbers;
  const auto describe = [&](const Value* value) {
    if (const Datum* constant = value->constant()) return fmt::format("#{}", constant->hash());
    return fmt::format("%{}", numbers.try_emplace(value, numbers.size()).first->second);
  };
  text += join(bare.inputs(), describe);
  for (const Node* node : bare.body().all_nodes()) {
    if (node->kind == kConstant) continue;
    text += node->kind + join(node->inputs(), describe) + join(node->outputs(), describe);
    for (const Block* block : node->blocks()) text += join(block->outputs(), describe);
  }
  return text + join(bare.outputs(), describe);
}

/// Whether an assumption is about nothing but the size `name`, as in `n == 1`.
bool is_only_about(const std::string& message, const std::string& name) {
  const std::string_view text = std::string_view(message).substr(message.find(" for ") + 5);
  return text.starts_with(name + " ") &&
         text.find_first_not_of("=!<> 0123456789", name.size()) == std::string_view::npos;
}

/// Copies graphs with the same inputs into one, where they share their weights.
class Merger {
 public:
  Merger(const Graph& general, const SpecialSize& special) {
    Graph& graph = builder.graph;
    for (const Value* input : general.inputs()) graph.add_input(input->type, input->name);
    Graph::Copies copies = inputs_of(general);
    for (const Node* node : general.nodes()) {
      if (node->kind == kSizeRange) graph.append_copy(*node, graph.body(), copies, {});
    }
    Value* size =
        builder
            .insert("aten::size", {graph.inputs()[special.input], builder.constant(special.dim)},
                    {Type::Kind::kInt})
            ->output();
    is_special = builder.number("eq", {size, builder.constant(special.value)});
  }

  /// Adds the nodes of `source` to `block`, and returns its outputs.
  Values add(const Graph& source, const Block& block) {
    Graph::Copies copies = inputs_of(source);
    for (const Node* node : source.nodes()) {
      if (node->kind == kSizeRange) continue;
      const Value* value = node->kind == kConstant ? node->output() : nullptr;
      if (!value || !value->constant()->is<Tensor>() || value->name.empty()) {
        builder.graph.append_copy(*node, block, copies, {});
        continue;
      }
      Value*& weight = weights_[value->name];
      if (!weight) {
        Node* copy = builder.graph.append_copy(*node, block, copies, {});
        copy->move_before(is_special->node());
        weight = copy->output();
      }
      copies[value] = weight;
    }
    return mapped(source.outputs(), [&](const Value* output) { return copies.at(output); });
  }

  GraphBuilder builder;
  Value* is_special;

 private:
  Graph::Copies inputs_of(const Graph& source) const {
    Graph::Copies copies;
    for (size_t index = 0; index < source.inputs().size(); ++index)
      copies[source.inputs()[index]] = builder.graph.inputs().at(index);
    return copies;
  }

  std::map<std::string, Value*> weights_;
};

}  // namespace

Graph with_weights(const Graph& graph, const std::vector<std::pair<std::string, Datum>>& weights) {
  GraphBuilder builder;
  Graph::Copies copies;
  const size_t first = graph.inputs().size() - weights.size();
  for (size_t index = 0; index < graph.inputs().size(); ++index) {
    const Value* input = graph.inputs()[index];
    if (index < first) {
      copies[input] = builder.graph.add_input(input->type, input->name);
      continue;
    }
    const auto& [name, value] = weights[index - first];
    if (!value.is<Tensor>()) {
      copies[input] = builder.constant(value);
      continue;
    }
    const auto& tensor = value.as<Tensor>();
    copies[input] = builder.weight(tensor, tensor.sizes().empty() ? "" : name);
    copies[input]->name = name;
  }
  for (const Node* node : graph.nodes()) {
    const auto is_bound = [&](const Value* input) { return copies.at(input)->constant(); };
    if (node->kind != kSizeRange || !any_of(node->inputs(), is_bound))
      builder.graph.append_copy(*node, builder.graph.body(), copies, {});
  }
  for (const Value* output : graph.outputs()) builder.graph.add_output(copies.at(output));
  return std::move(builder.graph);
}

Graph with_variant(const Graph& general, const Graph& variant, const SpecialSize& special) {
  const std::string name =
      general.inputs()[special.input]->type.details().sizes.value()[special.dim].value().str();
  const std::set<std::string> usual = assumptions_of(general);
  const std::set<std::string> needed = assumptions_of(variant);
  const auto is_covered = [&](const std::string& message) {
    return usual.contains(message) || is_only_about(message, name);
  };

  Merger merger(general, special);
  Graph& graph = merger.builder.graph;
  if (all_of(needed, is_covered) && work_of(general) == work_of(variant)) {
    // The code asks about the size and then does the same, so its assumptions only need to yield.
    for (Value* output : merger.add(general, graph.body())) graph.add_output(output);
    for (Node* node : graph.nodes()) {
      if (node->kind != kAssertion || needed.contains(message_of(*node))) continue;
      Node* either =
          graph.create("aten::__or__", {node->inputs()[0], merger.is_special}, {Type::Kind::kBool});
      node->set_input(0, either->insert_before(node)->output());
    }
    return std::move(graph);
  }

  Node* branch = merger.builder.insert(kIf, {merger.is_special}, {});
  for (const Graph* side : {&variant, &general}) {
    const Block* block = graph.add_block(branch);
    for (Value* output : merger.add(*side, *block)) block->add_output(output);
  }
  for (const Value* output : general.outputs())
    graph.add_output(graph.add_result(branch, output->type.erased()));
  return std::move(graph);
}

}  // namespace fuseline
