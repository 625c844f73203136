#include "passes/decompose.h"

#include <set>

#include "ops/operator.h"
#include "support/ranges.h"
#include "tensor/guards.h"

namespace fuseline {

void require_compilable(const Graph& graph) {
  require_known_operators(graph);
  std::set<std::string> refused;
  const Node* first = nullptr;
  for (const Node* node : graph.body().all_nodes()) {
    const Operator* op = find_operator(*node);
    if (node->blocks().empty() && !(op && op->schema.writes())) continue;
    refused.insert(node->kind);
    if (!first) first = node;
  }
  if (first) {
    fail<Unsupported>(
        "cannot compile {}: control flow and in-place operators run only in the interpreter{}",
        join(refused, std::identity()), whereabouts(first->source));
  }
}

Sym Decomposer::tensor_input(DType dtype, const Layout& layout) {
  return Sym({.tracer = this,
              .dtype = dtype,
              .layout = layout,
              .value = primitives.add_input(Type::tensor(dtype, layout))});
}

Real Decomposer::float_input(double value) {
  return {value, tensor_input(DType::kFloat64, {}), uint64_t{1} << (floats_++ % 64)};
}

Sym Decomposer::constant(const Tensor& tensor) {
  Node* node = primitives.body().append(primitives.create_constant(tensor));
  return Sym({.tracer = this,
              .dtype = tensor.dtype(),
              .layout = Layout::of(tensor),
              .value = node->output(),
              .tensor = tensor});
}

Value* Decomposer::value_of(const Sym& tensor) {
  const Storage& storage = tensor.storage();
  if (tensor.layout() == storage.layout) return storage.value;
  Node* view =
      primitives.create(kView, {storage.value}, {Type::tensor(tensor.dtype(), tensor.layout())});
  const IntExpr& offset = tensor.layout().offset;
  view->attributes.push_back({"offset", offset});
  if (offset.is_constant()) view->attributes[0].value = Datum(offset.constant_term());
  return primitives.body().append(view)->output();
}

void Decomposer::perform(const Primitive& primitive, const std::vector<Sym>& operands,
                         Storage& result) {
  require<Unsupported>(primitive.kind != Primitive::Kind::kWrite, "a write does not compile");
  const auto inputs = mapped(operands, [&](const Sym& operand) { return value_of(operand); });
  Node* node =
      primitives.create(primitive.node_kind(), inputs, {Type::tensor(result.dtype, result.layout)});
  node->attributes = primitive.attributes();
  result.value = primitives.body().append(node)->output();

  // What can fail at run time keeps what the message will need.
  if (primitive.kind == Primitive::Kind::kGather || can_fail(primitive.op, result.dtype)) {
    node->source = current_->source;
    node->source.scope = current_->kind + Arg::tuple(current_inputs_).str();
  }
}

Arg Decomposer::publish(const Arg& result) {
  if (result.is<Real>()) return result.number();
  if (result.is_sequence()) {
    auto items = mapped(result.items(), [&](const Arg& item) { return publish(item); });
    return result.is_tuple() ? Arg::tuple(std::move(items)) : Arg::list(std::move(items));
  }
  if (!result.is<Sym>()) return result;

  Sym tensor = result.tensor();
  const Storage& storage = tensor.storage();
  if (storage.value->node() == primitives.body().head()) return tensor;
  if (storage.value->node()->kind == kConstant) {
    // The caller gets a copy, and so cannot change the program.
    const Layout whole = Layout::row_major({storage.tensor.span()});
    tensor = tensor.view(whole).copy(tensor.dtype(), whole).view(tensor.layout());
  }
  Value* value = tensor.storage().value;
  const auto is_return = [&](const Use& use) { return use.user == primitives.body().tail(); };
  if (!any_of(value->uses(), is_return)) primitives.add_output(published_.emplace_back(value));
  return tensor;
}

std::vector<Arg> Decomposer::run(const Graph& graph, const std::vector<Arg>& arguments) {
  std::vector<Arg> values(graph.value_count());
  const auto define = [&](const std::vector<Value*>& outputs, const std::vector<Arg>& results) {
    for (size_t index = 0; index < outputs.size(); ++index)
      values[outputs[index]->id()] = results[index];
  };
  const auto read = [&](const Value* value) { return values[value->id()]; };

  define(graph.inputs(), arguments);
  for (const Node* node : graph.nodes()) {
    current_ = node;
    current_inputs_ = mapped(node->inputs(), read);
    define(node->outputs(), invoke(*this, *node, current_inputs_));
  }
  return mapped(graph.outputs(), [&](const Value* output) { return publish(read(output)); });
}

}  // namespace fuseline
