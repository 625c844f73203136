#include "executor/variables.h"

#include "fuseline/passes/passes.h"
#include "fuseline/support/error.h"
#include "fuseline/support/ranges.h"
#include "interp/evaluator.h"
#include "ir/arguments.h"
#include "ops/operator.h"
#include "ops/state.h"
#include "passes/node_builder.h"

namespace fuseline {
namespace {

std::vector<Node*> nodes_of(const Graph& graph, std::string_view kind) {
  std::vector<Node*> nodes = graph.body().all_nodes();
  std::erase_if(nodes, [&](const Node* node) { return node->kind != kind; });
  return nodes;
}

Arg initial_value(const Value* value, Tracer& tracer, int depth) {
  const Node& node = *value->node();
  const Operator* op = find_operator(node);
  require(depth < kMaxNesting && (node.kind == kConstant ||
                                  (op && op->has(kMovesItems) && node.outputs().size() == 1)),
          "{} needs a constant, or a container of them", kGetState);
  return invoke(tracer, node, mapped(node.inputs(), [&](const Value* item) {
                  return initial_value(item, tracer, depth + 1);
                }))[0];
}

Value* build(const passes::NodeBuilder& add, const Datum& datum, const Type& type) {
  if (!datum.items()) return add.value_of(datum);
  std::vector<passes::NodeBuilder::Operand> items;
  for (size_t index = 0; index < datum.items()->size(); ++index) {
    const Datum& item = (*datum.items())[index];
    const Type part = element_type(type, index);
    if (!datum.is<Dict>()) items.emplace_back(build(add, item, part));
    for (size_t side = 0; datum.is<Dict>() && side < 2; ++side)
      items.emplace_back(build(add, (*item.items())[side], element_type(part, side)));
  }
  const std::string_view kind = datum.is<List>() ? kListConstruct : "prim::TupleConstruct";
  return add
      .node(datum.is<Dict>() ? "prim::DictConstruct" : kind, items,
            {type.is(Type::Kind::kOptional) ? type.element() : type})
      ->output();
}

}  // namespace

Variables::Variables(Graph& graph) {
  const std::vector<Node*> reads = nodes_of(graph, kGetState);
  const std::vector<Node*> writes = nodes_of(graph, kSetState);
  if (reads.empty() && writes.empty()) return;
  const auto is_pair = [&](const Node* read, const Node* write) {
    return read->attribute("name").identical(write->attribute("name")) &&
           read->inputs().size() == 1 && read->outputs().size() == 1 &&
           write->inputs().size() == 1 && write->outputs().empty() &&
           read->owner() == &graph.body() && write->owner() == &graph.body();
  };
  require(std::ranges::equal(reads, writes, is_pair),
          "each {} needs one {} of its name, in the same order and outside of blocks", kGetState,
          kSetState);

  original_ = graph.clone();
  interp::Evaluator evaluator;
  for (size_t index = 0; index < reads.size(); ++index) {
    Value* read = reads[index]->output();
    values_.push_back(
        interp::Evaluator::datum_of(initial_value(reads[index]->inputs()[0], evaluator, 0)));
    graph.add_output(writes[index]->inputs()[0]);
    writes[index]->erase();
    read->replace_all_uses_with(graph.add_input(read->type.erased(), read->name));
    reads[index]->erase();
  }
  passes::dce(graph);
}

std::vector<Datum> Variables::after(const std::vector<Datum>& arguments) const {
  std::vector<Datum> all = arguments;
  append(all, values_);
  return all;
}

void Variables::take_from(std::vector<Datum>& outputs, const std::vector<Datum>& arguments) {
  std::vector<Datum> values(values_.size());
  for (auto value = values.rbegin(); value != values.rend(); ++value, outputs.pop_back()) {
    *value = map_leaves(outputs.back(), [&](const Datum& leaf) {
      return leaf.is<Tensor>() && belongs_to(leaf.as<Tensor>(), arguments)
                 ? Datum(leaf.as<Tensor>().clone())
                 : leaf;
    });
  }
  const ForkGuard guard;
  values_.swap(values);
}

Graph Variables::present_graph() const {
  Graph graph = original_.clone();
  auto value = values_.begin();
  for (Node* read : nodes_of(graph, kGetState))
    read->set_input(
        0, build(passes::NodeBuilder(graph, read), *value++, read->output()->type.erased()));
  passes::dce(graph);
  return graph;
}

bool belongs_to(const Tensor& tensor, const std::vector<Datum>& arguments) {
  return any_of(arguments, [&](const Datum& argument) {
    if (argument.items()) return belongs_to(tensor, *argument.items());
    return argument.is<Tensor>() && argument.as<Tensor>().owner() == tensor.owner();
  });
}

}  // namespace fuseline
