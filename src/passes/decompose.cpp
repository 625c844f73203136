#include "passes/decompose.h"

#include "fuseline/support/ranges.h"
#include "ops/control.h"
#include "ops/operator.h"
#include "ops/real.h"
#include "ops/state.h"
#include "passes/data_checks.h"
#include "passes/identity.h"
#include "passes/origin.h"
#include "support/interrupt.h"
#include "tensor/bounded_sizes.h"
#include "tensor/guards.h"

namespace fuseline {
namespace {

bool covers(const Layout& layout, const Layout& whole) {
  return layout.offset == 0 && layout.numel() == whole.numel() && layout.dense_order() &&
         whole.dense_order();
}

}  // namespace

Type Decomposer::stored_type(DType dtype, const Layout& layout) {
  return Type::tensor(stored_dtype(dtype), stored_layout(dtype, layout));
}

Sym Decomposer::tensor_input(DType dtype, const Layout& layout) {
  Value* input = primitives.add_input(stored_type(dtype, layout));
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
  if (const DType dtype = tensor.dtype(); stored_dtype(dtype) != dtype) {
    const Layout stored = stored_layout(dtype, Layout::of(tensor));
    const Sym result = constant(tensor.reinterpreted(stored_dtype(dtype), pin(stored.sizes),
                                                     pin(stored.strides), 0, tensor.owner()))
                           .seen_as(dtype);
    return tensor.provenance.is_conjugate ? result.conjugate() : result;
  }
  // Tied weights are one memory, which matters if it is written.
  const Layout layout = Layout::of(tensor);
  for (auto [known, end] = constants_.equal_range(tensor.address()); known != end; ++known) {
    if (known->second.layout() == layout && known->second.dtype() == tensor.dtype())
      return known->second;
  }
  // It may be used again after the block that is being filled.
  Node* position = block_->tail();
  while (position->owner()->owner()) position = position->owner()->owner();
  Value* value = primitives.create_constant(tensor)->insert_before(position)->output();
  const Sym result({.tracer = this,
                    .dtype = tensor.dtype(),
                    .layout = layout,
                    .value = value,
                    .tensor = tensor});
  return constants_.emplace(tensor.address(), result)->second;
}

Node* Decomposer::append(const Primitive& primitive, const std::vector<Value*>& inputs,
                         const Type& type) {
  Node* node = block_->append(primitives.create(primitive.node_kind(), inputs, {type}));
  node->attributes = primitive.attributes();

  // What can fail at run time also keeps the arguments, which the message will need.
  const bool may_fail = primitive.may_fail(inputs.size(), dtype_of(*node->output()));
  if (may_fail && checks_arguments(primitive, current_inputs_))
    checks_[current_place_].push_back(node);
  if (current_) {
    const std::string arguments = may_fail ? Arg::tuple(current_inputs_).str() : "";
    node->source = current_->source;
    node->source.scope = Origin{current_place_, current_->kind + arguments}.str();
  }
  return node;
}

Value* Decomposer::view(Value* base, const Layout& layout) {
  if (layout == layout_of(*base)) return base;
  return block_->append(create_view(primitives, base, layout))->output();
}

Value* Decomposer::value_of(const Sym& tensor) {
  const Storage& storage = tensor.storage();
  const auto found = written_.find(storage.value);
  if (found == written_.end()) {
    const bool is_whole = tensor.dtype() == storage.dtype && tensor.layout() == storage.layout;
    return is_whole ? storage.value : view(storage.value, tensor.layout());
  }
  Written& memory = *found->second;
  if (memory.held && memory.holds_all) return view(memory.held, tensor.layout());
  if (memory.held && memory.held_at == tensor.layout()) return memory.held;
  flush(memory);
  return view(memory.version, tensor.layout());
}

bool Decomposer::is_outside(const Written& memory) const {
  const Node* producer = memory.first->node();
  return producer == primitives.body().head() || producer->kind == kConstant ||
         producer->owner() != block_;
}

void Decomposer::flush(Written& memory) {
  Value* held = std::exchange(memory.held, nullptr);
  if (!held) return;
  if (memory.holds_all && !is_outside(memory) && memory.first->node()->kind != control::kEmpty) {
    memory.version = held;
  } else {
    memory.version = append({Primitive::Kind::kWrite}, {view(memory.version, memory.held_at), held},
                            memory.version->type)
                         ->output();
  }
}

void Decomposer::write(const Primitive& primitive, const std::vector<Sym>& operands) {
  const Sym& target = operands[0];
  if (operands[1].layout().is_surely_empty()) return;
  const Storage& storage = target.storage();
  std::vector<Value*> inputs(1);
  for (size_t index = 1; index < operands.size(); ++index)
    inputs.push_back(value_of(operands[index]));

  Written*& place = written_[storage.value];
  if (!place) place = &in_order_.emplace_back(Written{storage.value, storage.value});
  Written& memory = *place;
  const bool is_plain = operands.size() == 2;
  const bool is_whole = is_plain && covers(target.layout(), layout_of(*storage.value)) &&
                        operands[1].layout() == target.layout();
  if (!is_whole && !(is_plain && memory.held_at == target.layout())) flush(memory);

  if (is_plain) {
    memory = {memory.first, memory.version, inputs[1], target.layout(), is_whole};
  } else {
    inputs[0] = view(memory.version, target.layout());
    memory.version = append(primitive, inputs, memory.version->type)->output();
  }
}

void Decomposer::perform(const Primitive& primitive, const std::vector<Sym>& operands,
                         Storage& result) {
  if (symbols_ > 0) {
    require_bounded(result.layout);
    for (const Sym& operand : operands) require_bounded(operand.layout());
    if (primitive.kind == Primitive::Kind::kCat &&
        is_data_size(result.layout.sizes[primitive.dims[0]])) {
      result.value = join_by_writes(primitive.dims[0], operands, result);
      return;
    }
  }
  if (primitive.kind == Primitive::Kind::kWrite) {
    last_writes_[operands[0].storage().value] = clock_++;
    return write(primitive, operands);
  }
  const auto inputs = mapped(operands, [&](const Sym& operand) { return value_of(operand); });
  result.value = append(primitive, inputs, Type::tensor(result.dtype, result.layout))->output();
}

Arg Decomposer::publish(const Arg& result) {
  if (copies_results && (result.is<Sym>() || result.is<Real>() || result.is<IntExpr>() ||
                         result.is<bool>() || result.is<Element>())) {
    const Sym tensor = result.as_tensor(*this);
    const Sym copy = tensor.copy(tensor.dtype(), Layout::row_major(tensor.sizes()));
    places_.emplace(copy.storage().value, places_.size());
    primitives.add_output(copy.storage().value);
    return copy;
  }
  if (!result.is_sequence() && depends_on_data(result)) {
    const Sym number = result.as_tensor(*this);
    return Element{publish(number.copy(number.dtype(), {})).tensor()};
  }
  if (result.is<Real>()) return result.number();
  if (result.is_sequence()) {
    auto items = mapped(result.items(), [&](const Arg& item) { return publish(item); });
    return Arg::container(result.kind(), std::move(items));
  }
  if (!result.is<Sym>()) return result;
  const Layout& layout = result.tensor().layout();
  require_bounded(layout);
  require<Undecided>(!depends_on_run(layout.offset) || is_data_size(layout.offset),
                     "which elements a result views depends on the data");
  if (places_.contains(result.tensor().storage().value)) return result;

  Sym tensor = result.tensor();
  if (tensor.storage().value->node()->kind == kConstant) {
    // The caller gets a copy, and so cannot change the program.
    const Sym whole = tensor.memory();
    tensor = whole.copy(whole.dtype(), whole.layout()).view(tensor.layout());
  }
  const int place = add_output(tensor);
  if (const auto found = slot_aliases_.find(tensor.storage().value); found != slot_aliases_.end()) {
    const SlotAliases& entry = found->second;
    const auto is_input = [&](const Value* memory) {
      return memory->node() == primitives.body().head();
    };
    if (entry.tag && any_of(entry.memories, is_input))
      tagged_outputs.emplace_back(place, add_output(*entry.tag));
  }
  return tensor;
}

int Decomposer::add_output(const Sym& tensor) {
  Value* value = tensor.storage().value;
  const int place = places_.emplace(value, places_.size()).first->second;
  if (const auto found = written_.find(value); found != written_.end()) {
    flush(*found->second);
    value = found->second->version;
  }
  primitives.add_output(value);
  return place;
}

Decomposer::Args Decomposer::read(const std::vector<Value*>& values) const {
  return mapped(values, [&](const Value* value) { return values_[value->id()]; });
}

void Decomposer::define(const std::vector<Value*>& values, const Args& results) {
  for (size_t index = 0; index < values.size(); ++index)
    values_[values[index]->id()] = results[index];
}

void Decomposer::run_operator(const Node& node) {
  current_inputs_ = read(node.inputs());
  const bool is_conditional = block_ != &primitives.body();
  if (!current_inputs_.empty() && current_inputs_[0].is_sequence()) {
    const Operator* op = find_operator(node);
    require<Undecided>(
        !op || !op->schema.writes() || writes_tensors(op->schema) ||
            (!is_conditional && !given_containers_.contains(&current_inputs_[0].items())),
        "{} changes a container that must exist while the program runs{}", node.kind,
        whereabouts(node.source));
  }
  require<Undecided>(slot_aliases_.empty() || !compares_tensors(node),
                     "which tensor it is depends on the path taken");
  try {
    define(node.outputs(), invoke(*this, node, current_inputs_));
    if (has_data_sizes_) note_possible_view(node);
  } catch (const ExecutionError& error) {
    if (node.kind == kRaise) return raise(error.what());
    if (is_conditional) throw Undecided(error.what());
    throw;
  } catch (const InvalidProgram& error) {
    // It is an error only if it is reached.
    if (is_conditional) throw Undecided(error.what());
    throw;
  }
}

/// Returns false if the block always raises.
bool Decomposer::run(const Block& block) {
  bool returns = true;
  for (const Node* node : block.nodes()) {
    if (!returns) {
      current_place_ += 1;
      for (const Block* inner : node->blocks())
        current_place_ += static_cast<int>(inner->all_nodes().size());
      continue;
    }
    throw_if_interrupted();
    if (!block.owner()) outermost_ = node;
    current_ = node;
    ++current_place_;
    current_inputs_.clear();
    if (node->kind == kIf) {
      run_if(*node);
    } else if (node->kind == kLoop) {
      run_loop(*node);
    } else {
      run_operator(*node);
    }
    returns = node->kind != kRaise;
  }
  return returns;
}

std::vector<Arg> Decomposer::run(const Graph& graph, const std::vector<Arg>& arguments) {
  values_.resize(graph.value_count());
  define(graph.inputs(), arguments);
  const std::function<void(const Arg&)> note_given = [&](const Arg& argument) {
    if (!argument.is_sequence()) return;
    given_containers_.insert(&argument.items());
    for (const Arg& item : argument.items()) note_given(item);
  };
  for (const Arg& argument : arguments) note_given(argument);
  if (any_of(graph.nodes(), [](const Node* node) { return !node->blocks().empty(); }))
    aliases_.emplace(graph);

  const Args outputs = run(graph.body()) ? read(graph.outputs()) : Args(graph.outputs().size());
  require_unseen_copies(outputs);
  outermost_ = last_reader_;
  Args results = mapped(outputs, [&](const Arg& output) { return publish(output); });
  if (has_data_sizes_) measure(results);
  for (Written& memory : in_order_) {
    if (is_outside(memory)) flush(memory);
  }
  keep_unused_checks(primitives, mapped(checks_, [](const auto& entry) { return entry.second; }));
  values_ = current_inputs_ = {};
  aliases_.reset();
  return results;
}

}  // namespace fuseline
