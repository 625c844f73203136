#include "passes/decompose.h"

#include <set>

#include "ops/operator.h"
#include "passes/origin.h"
#include "support/ranges.h"
#include "tensor/guards.h"

namespace fuseline {
namespace {

using Kind = Primitive::Kind;

bool covers(const Layout& layout, const Layout& whole) {
  return layout.offset == 0 && layout.numel() == whole.numel() && layout.dense_order() &&
         whole.dense_order();
}

}  // namespace

void require_compilable(const Graph& graph) {
  require_known_operators(graph);
  std::set<std::string> refused;
  const Node* first = nullptr;
  for (const Node* node : graph.body().all_nodes()) {
    if (node->blocks().empty()) continue;
    refused.insert(node->kind);
    if (!first) first = node;
  }
  if (first) {
    fail<Unsupported>("cannot compile {}: control flow runs only in the interpreter{}",
                      join(refused, std::identity()), whereabouts(first->source));
  }
}

Sym Decomposer::tensor_input(DType dtype, const Layout& layout) {
  Value* input = primitives.add_input(Type::tensor(dtype, layout));
  places_.emplace(input, places_.size());
  return Sym({.tracer = this, .dtype = dtype, .layout = layout, .value = input});
}

Real Decomposer::float_input(double value) {
  return {value, tensor_input(DType::kFloat64, {}), uint64_t{1} << (floats_++ % 64)};
}

Sym Decomposer::seed() {
  if (!seed_) seed_ = tensor_input(DType::kInt64, {});
  return *seed_;
}

Sym Decomposer::constant(const Tensor& tensor) {
  // Tied weights are one memory, which matters if it is written.
  const Layout layout = Layout::of(tensor);
  for (auto [known, end] = constants_.equal_range(tensor.data()); known != end; ++known) {
    if (known->second.layout() == layout && known->second.dtype() == tensor.dtype())
      return known->second;
  }
  Value* value = primitives.body().append(primitives.create_constant(tensor))->output();
  const Sym result({.tracer = this,
                    .dtype = tensor.dtype(),
                    .layout = layout,
                    .value = value,
                    .tensor = tensor});
  return constants_.emplace(tensor.data(), result)->second;
}

Node* Decomposer::append(const Primitive& primitive, const std::vector<Value*>& inputs,
                         const Type& type) {
  Node* node = primitives.body().append(primitives.create(primitive.node_kind(), inputs, {type}));
  node->attributes = primitive.attributes();

  // What can fail at run time also keeps the arguments, which the message will need.
  const bool has_indices =
      primitive.kind == Kind::kGather || (primitive.kind == Kind::kWrite && inputs.size() > 2);
  const bool may_fail = has_indices || can_fail(primitive.op, dtype_of(*node->output()));
  if (current_) {
    const std::string arguments = may_fail ? Arg::tuple(current_inputs_).str() : "";
    node->source = current_->source;
    node->source.scope = Origin{current_place_, current_->kind + arguments}.str();
  }
  return node;
}

Value* Decomposer::view(Value* base, const Layout& layout) {
  if (layout == layout_of(*base)) return base;
  return primitives.body().append(create_view(primitives, base, layout))->output();
}

Value* Decomposer::value_of(const Sym& tensor) {
  const Storage& storage = tensor.storage();
  const auto found = written_.find(storage.value);
  if (found == written_.end()) {
    return tensor.layout() == storage.layout ? storage.value : view(storage.value, tensor.layout());
  }
  Written& memory = *found->second;
  if (memory.held && memory.holds_all) return view(memory.held, tensor.layout());
  if (memory.held && memory.held_at == tensor.layout()) return memory.held;
  flush(memory);
  return view(memory.version, tensor.layout());
}

void Decomposer::flush(Written& memory) {
  Value* held = std::exchange(memory.held, nullptr);
  if (!held) return;
  if (memory.holds_all && !memory.is_outside) {
    memory.version = held;
  } else {
    memory.version =
        append({Kind::kWrite}, {view(memory.version, memory.held_at), held}, memory.version->type)
            ->output();
  }
}

void Decomposer::write(const Primitive& primitive, const std::vector<Sym>& operands) {
  const Sym& target = operands[0];
  if (operands[1].layout().is_empty()) return;
  const Storage& storage = target.storage();
  std::vector<Value*> inputs(1);
  for (size_t index = 1; index < operands.size(); ++index)
    inputs.push_back(value_of(operands[index]));

  Written*& place = written_[storage.value];
  if (!place) {
    const Node* producer = storage.value->node();
    place = &in_order_.emplace_back(Written{
        storage.value, producer == primitives.body().head() || producer->kind == kConstant});
  }
  Written& memory = *place;
  const bool is_plain = operands.size() == 2;
  const bool is_whole = is_plain && covers(target.layout(), storage.layout) &&
                        operands[1].layout() == target.layout();
  if (!is_whole && !(is_plain && memory.held_at == target.layout())) flush(memory);

  if (is_plain) {
    memory = {memory.version, memory.is_outside, inputs[1], target.layout(), is_whole};
  } else {
    inputs[0] = view(memory.version, target.layout());
    memory.version = append(primitive, inputs, memory.version->type)->output();
  }
}

void Decomposer::perform(const Primitive& primitive, const std::vector<Sym>& operands,
                         Storage& result) {
  if (primitive.kind == Kind::kWrite) return write(primitive, operands);
  const auto inputs = mapped(operands, [&](const Sym& operand) { return value_of(operand); });
  result.value = append(primitive, inputs, Type::tensor(result.dtype, result.layout))->output();
}

Arg Decomposer::publish(const Arg& result) {
  if (copies_results &&
      (result.is<Sym>() || result.is<Real>() || result.is<IntExpr>() || result.is<bool>())) {
    const Sym tensor = result.as_tensor(*this);
    const Sym copy = tensor.copy(tensor.dtype(), Layout::row_major(tensor.sizes()));
    places_.emplace(copy.storage().value, places_.size());
    primitives.add_output(copy.storage().value);
    return copy;
  }
  if (result.is<Real>()) return result.number();
  if (result.is_sequence()) {
    auto items = mapped(result.items(), [&](const Arg& item) { return publish(item); });
    return result.is_tuple() ? Arg::tuple(std::move(items)) : Arg::list(std::move(items));
  }
  if (!result.is<Sym>() || places_.contains(result.tensor().storage().value)) return result;

  Sym tensor = result.tensor();
  if (tensor.storage().value->node()->kind == kConstant) {
    // The caller gets a copy, and so cannot change the program.
    const Layout whole = Layout::row_major({tensor.storage().tensor.span()});
    tensor = tensor.view(whole).copy(tensor.dtype(), whole).view(tensor.layout());
  }
  Value* value = tensor.storage().value;
  places_.emplace(value, places_.size());
  if (const auto found = written_.find(value); found != written_.end()) {
    flush(*found->second);
    value = found->second->version;
  }
  primitives.add_output(value);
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
    ++current_place_;
    current_inputs_ = mapped(node->inputs(), read);
    define(node->outputs(), invoke(*this, *node, current_inputs_));
  }

  std::vector<Arg> results =
      mapped(graph.outputs(), [&](const Value* output) { return publish(read(output)); });
  for (Written& memory : in_order_) {
    if (memory.is_outside) flush(memory);
  }
  return results;
}

}  // namespace fuseline
