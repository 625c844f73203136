#include "aot/assignments.h"

#include <algorithm>

#include "fuseline/support/error.h"
#include "fuseline/support/ranges.h"
#include "ops/state.h"
#include "passes/alias_analysis.h"
#include "passes/node_builder.h"

namespace fuseline::aot {
namespace {

std::vector<Node*> nodes_of(const Graph& graph, std::string_view kind) {
  std::vector<Node*> nodes = graph.nodes();
  std::erase_if(nodes, [&](const Node* node) { return node->kind != kind; });
  return nodes;
}

void write_back(Graph& graph, Node* write, Value* state, const std::string& name) {
  const passes::NodeBuilder add(graph, write);
  Value* value = write->inputs()[0];
  const Datum message = fmt::format("a library needs {} to keep its sizes and its dtype", name);
  const auto insist = [&](std::string_view test, Value* a, Value* b) {
    add.node("aten::_assert_scalar",
             {add.node(test, {a, b}, {Type::Kind::kBool})->output(), message}, {});
  };
  insist("aten::is_same_size", state, value);
  insist("aten::eq", add.integer("prim::dtype", {state}), add.integer("prim::dtype", {value}));
  add.tensor("aten::copy_", {state, value, Datum(false)});
  write->erase();
}

}  // namespace

void assign_in_place(Graph& graph) {
  const std::vector<Node*> reads = nodes_of(graph, kGetState);
  const std::vector<Node*> writes = nodes_of(graph, kSetState);
  if (reads.empty()) return;
  const auto is_pair = [](const Node* read, const Node* write) {
    return read->attribute("name").identical(write->attribute("name")) &&
           read->inputs().size() == 1 && read->outputs().size() == 1 && write->inputs().size() == 1;
  };
  require(std::ranges::equal(reads, writes, is_pair), "each {} needs one {}", kGetState, kSetState);

  // Each variable gets memory of its own, which a write to what it shared with another would show.
  const AliasAnalysis aliases(graph);
  const auto written = std::ranges::count_if(graph.body().all_nodes(), [&](const Node* node) {
    return node->kind == kConstant && aliases.may_be_written(node->output());
  });
  for (size_t index = 0; index < reads.size(); ++index) {
    const auto& name = reads[index]->attribute("name").as<std::string>();
    const Datum* initial = reads[index]->inputs()[0]->constant();
    require<Unsupported>(initial && initial->is<Tensor>(),
                         "{} is assigned, but a library's state can only be tensors", name);
    const bool is_read_written = aliases.may_be_written(reads[index]->output());
    require<Unsupported>(
        !(is_read_written || aliases.may_be_written(writes[index]->inputs()[0])) ||
            (written <= is_read_written && (reads.size() == 1 || written == 0)),
        "{} is assigned, and may share memory with other state that is written in place", name);
  }

  for (size_t index = 0; index < reads.size(); ++index) {
    const passes::NodeBuilder add(graph, reads[index]);
    Value* state = add.value_of(
        Datum(reads[index]->inputs()[0]->constant()->as<Tensor>().contiguous().clone()));
    state->name = reads[index]->attribute("name").as<std::string>();
    add.replace_by(add.tensor("aten::clone", {state, Datum()}));
    write_back(graph, writes[index], state, state->name);
  }
}

}  // namespace fuseline::aot
