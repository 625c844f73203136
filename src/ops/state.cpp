#include "ops/state.h"

#include <map>

#include "fuseline/support/ranges.h"
#include "ops/operator.h"
#include "tensor/mapped_file.h"

namespace fuseline {

bool writes_tensors(const Schema& schema) {
  return any_of(schema.arguments, [](const Parameter& parameter) {
    return parameter.written && !parameter.type.is(Type::Kind::kDict) &&
           parameter.type.holds_tensor();
  });
}

std::vector<Tensor> constants_of(const Graph& graph) {
  std::vector<Tensor> constants;
  for (const Node* node : graph.body().all_nodes()) {
    const Datum* value = node->kind == kConstant ? node->output()->constant() : nullptr;
    if (value) collect_tensors(*value, constants);
  }
  return constants;
}

Datum detached(const Datum& datum, const std::vector<Tensor>& constants) {
  return map_leaves(datum, [&](const Datum& leaf) -> Datum {
    if (!leaf.is<Tensor>()) return leaf;
    const Tensor& tensor = leaf.as<Tensor>();
    const auto holds = [&](const Tensor& constant) { return constant.owner() == tensor.owner(); };
    return any_of(constants, holds) ? tensor.clone() : tensor;
  });
}

bool writes(const Graph& graph) {
  return any_of(graph.body().all_nodes(), [](const Node* node) {
    const Operator* op = find_operator(*node);
    return op && writes_tensors(op->schema);
  });
}

bool observes_storage(const Graph& graph) {
  return any_of(graph.body().all_nodes(), [](const Node* node) {
    const Operator* op = find_operator(*node);
    if (!op || !op->has(kSeesStorage)) return false;
    // Without the offset that comes last, a view starts where its tensor does.
    const std::vector<Parameter>& parameters = op->schema.arguments;
    return parameters.size() == 1 || (node->inputs().size() == parameters.size() &&
                                      !node->inputs().back()->type.is(Type::Kind::kNone));
  });
}

void copy_state(const Graph& graph, const std::function<bool(const Value*)>& may_be_written) {
  // Each original is kept until the end, so that its address stays its own.
  std::map<std::tuple<void*, DType, Dims, Dims>, std::pair<Tensor, Tensor>> copies;
  for (Node* node : graph.body().all_nodes()) {
    if (node->kind != kConstant || !may_be_written(node->output())) continue;
    for (Attribute& attribute : node->attributes) {
      const Datum* value = std::get_if<Datum>(&attribute.value);
      if (!value || !value->is<Tensor>()) continue;
      const Tensor tensor = value->as<Tensor>();
      const auto [place, is_new] =
          copies.try_emplace({tensor.address(), tensor.dtype(), tensor.sizes(), tensor.strides()});
      if (is_new) place->second = {tensor, tensor.clone()};
      release_pages(tensor);
      attribute.value = Datum(place->second.second);
    }
  }
}

}  // namespace fuseline
