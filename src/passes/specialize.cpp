// See `specializer.h`.

#include "passes/specialize.h"

#include "fuseline/passes/passes.h"
#include "fuseline/support/ranges.h"
#include "ops/state.h"
#include "passes/identity.h"
#include "passes/specializer.h"
#include "support/interrupt.h"

namespace fuseline::passes {
namespace {

/// Past this many visits beyond the graph's own size, nothing more is tried that could fail.
constexpr int64_t kMostSteps = 1'000'000;

bool is_unknown(const Arg& leaf) { return leaf.is<Unknown>(); }

bool has_changing_sizes(const Arg& leaf) {
  return leaf.is<Sym>() &&
         (depends_on_run(leaf.tensor().sizes()) || depends_on_run(leaf.tensor().layout().strides));
}

/// Whether a constant has tensors, or a value that the text did not give.
bool is_weight_constant(const Node& constant) {
  std::vector<Tensor> tensors;
  if (const Datum* datum = constant.output()->constant()) collect_tensors(*datum, tensors);
  return !tensors.empty() || !constant.output()->constant();
}

void erase_from(const Graph& graph, size_t first, size_t end = SIZE_MAX) {
  const std::vector<Node*> nodes = graph.nodes();
  for (end = std::min(end, nodes.size()); end > first; --end) nodes[end - 1]->erase();
}

bool specialize_until_done(Graph& graph, const std::vector<Arg>* patterns) {
  const auto is_foreign_block = [](const Node* node) {
    return !node->blocks().empty() && node->kind != kIf && node->kind != kLoop;
  };
  if (!is_scripted(graph) || any_of(graph.body().all_nodes(), is_foreign_block)) return false;

  const std::string before = graph.str();
  const std::vector<Node*> nodes = graph.nodes();
  const AliasAnalysis aliases(graph);
  const size_t values = graph.value_count();
  Specializer::Lessons lessons;
  std::optional<std::vector<Value*>> outputs;
  while (!outputs) {
    try {
      outputs = Specializer(graph, aliases, values, lessons).run(nodes, patterns);
    } catch (const Specializer::Restart& restart) {
      if (restart.container) lessons.escaping.insert(restart.container);
      erase_from(graph, nodes.size());
    } catch (...) {
      erase_from(graph, nodes.size());
      throw;
    }
  }
  for (size_t index = 0; index < outputs->size(); ++index)
    graph.body().tail()->set_input(index, (*outputs)[index]);
  erase_from(graph, 0, nodes.size());
  dce(graph);
  return graph.str() != before;
}

}  // namespace

void Specializer::Knowledge::pin_floats(uint64_t inputs) {
  owner_of_floats ? owner_of_floats->pin_floats(inputs) : Tracer::pin_floats(inputs);
}

Specializer::Specializer(Graph& graph, const AliasAnalysis& aliases, size_t values,
                         Lessons& lessons)
    : aliases_(aliases), lessons_(lessons), residual_(graph), values_(values) {}

bool Specializer::is_exhausted() const {
  return lessons_.steps > kMostSteps + 8 * std::ssize(values_);
}

Specializer::Args Specializer::inputs_like(const Args& patterns) {
  const Arg tensors = Arg::tuple(patterns).map_tensors([&](const Sym& tensor) {
    const Sym memory = tracer_.input(tensor.dtype(), tensor.storage().layout);
    const Sym own =
        input_memories_.try_emplace(&tensor.storage(), memory).first->second.view(tensor.layout());
    return tensor.is_conjugate() ? own.conjugate() : own;
  });
  return with_own_floats(tensors).items();
}

Arg Specializer::with_own_floats(const Arg& pattern) {
  if (pattern.is_sequence()) {
    return Arg::container(pattern.kind(), mapped(pattern.items(), [&](const Arg& item) {
                            return with_own_floats(item);
                          }));
  }
  if (!pattern.is<Real>() || !pattern.real().traced) return pattern;
  Real number = pattern.real();
  tracer_.owner_of_floats = &number.traced->tracer();
  number.traced = tracer_.input(DType::kFloat64, {});
  return number;
}

Arg Specializer::any_value_of(Value* value) {
  const Type& type = value->type;
  if (type.is(Type::Kind::kInt)) return runtime_symbol(tracer_.symbols++);
  if (type.is(Type::Kind::kBool)) return Element{tracer_.input(DType::kBool, {})};
  if (type.is(Type::Kind::kFloat))
    return Real{.traced = tracer_.input(DType::kFloat64, {}), .from_data = true};
  if (const std::optional<Sym> tensor = tracer_.input(type); tensor && !lessons_.forgets_tensors)
    return *tensor;
  ++unknowns_;
  return Unknown{value};
}

Specializer::Args Specializer::read(const std::vector<Value*>& values) const {
  return mapped(values, [&](const Value* value) { return values_[value->id()]; });
}

void Specializer::note_origin(const Value* value, const Arg& known) {
  if (!known.is_sequence()) return;
  if (!origins_.try_emplace(&known.items(), Origin{value, residual_.scope(), known}).second) return;
  for (const Arg& item : known.items()) note_origin(value, item);
}

void Specializer::define(const Value* value, Arg known, Value* residual) {
  const bool is_new = known.is_sequence() && !origins_.contains(&known.items());
  note_origin(value, known);
  const auto is_tensor = [](const Arg& leaf) { return leaf.is<Sym>(); };
  const bool escapes = is_new && (lessons_.escaping.contains(value) ||
                                  (is_exhausted() && aliases_.may_be_resized(value)));
  if (escapes || (residual && lessons_.forgets_tensors && known.any_leaf(is_tensor))) {
    for (const Arg& item : known.is_sequence() ? known.items() : Args()) {
      if (item.is_sequence() && origins_.at(&item.items()).value != value) escape_if_written(item);
    }
    if (!residual) residual = residual_.value_of(known, value->type, true);
    known = Unknown{residual};
    ++unknowns_;
  } else if (residual) {
    residual_.bind(known, residual);
  }
  if (known.is<Sym>() && aliases_.may_be_written(value)) known.tensor().storage().literal.reset();
  values_[value->id()] = std::move(known);
}

bool Specializer::may_be_written(const Arg& container) const {
  const auto origin = origins_.find(&container.items());
  return !container.is_tuple() && origin != origins_.end() &&
         aliases_.may_be_resized(origin->second.value);
}

void Specializer::escape_if_written(const Arg& known) {
  if (known.is<Sym>()) residual_.entry_of(known).first->is_shared = true;
  if (!known.is_sequence()) return;
  if (may_be_written(known)) throw Restart{origins_.at(&known.items()).value};
  for (const Arg& item : known.items()) escape_if_written(item);
}

Value* Specializer::hand_over(const Arg& known, const Type& declared) {
  escape_if_written(known);
  return residual_.value_of(known, declared);
}

std::vector<Value*> Specializer::run(const std::vector<Node*>& nodes, const Args* patterns) {
  const Graph& graph = residual_.graph();
  knows_inputs_ = patterns != nullptr;
  const Args inputs = patterns ? inputs_like(*patterns) : Args();
  for (size_t index = 0; index < graph.inputs().size(); ++index) {
    Value* input = graph.inputs()[index];
    define(input, patterns ? inputs[index] : any_value_of(input), input);
  }
  // A weight is one tensor, however often its node is passed.
  for (const Node* node : graph.body().all_nodes()) {
    if (node->kind != kConstant || node->output()->id() >= values_.size()) continue;
    if (!is_weight_constant(*node)) continue;
    const Value* weight = node->output();
    Value* copy =
        residual_.graph().add_result(residual_.copy(*node, {}), weight->type, weight->name);
    define(weight,
           weight->constant() ? Arg::from(*weight->constant(), tracer_) : any_value_of(copy), copy);
  }

  const bool returns = run(nodes);
  return mapped(graph.outputs(), [&](const Value* output) {
    return residual_.value_of(returns ? values_[output->id()] : Arg(), output->type);
  });
}

bool Specializer::run(const std::vector<Node*>& nodes) {
  return all_of(nodes, [&](const Node* node) {
    ++lessons_.steps;
    throw_if_interrupted();
    if (node->kind == kIf) return run_if(*node);
    if (node->kind == kLoop) return run_loop(*node);
    if (node->kind != kConstant) return run_operator(*node);
    if (!is_weight_constant(*node))
      define(node->output(), Arg::from(*node->output()->constant(), tracer_));
    return true;
  });
}

Specializer::Outcome Specializer::run(const Block& block) {
  return run(block.nodes()) ? Outcome(read(block.outputs())) : std::nullopt;
}

/// What changes under a condition that is not known can no longer be followed.
void Specializer::check_writes(const Effects& effects, const Args& arguments) {
  const std::vector<Parameter>& parameters = effects.schema->arguments;
  for (size_t index = 0; index < std::min(parameters.size(), arguments.size()); ++index) {
    const Arg& target = arguments[index];
    if (!parameters[index].written) continue;
    if (target.is_sequence() && origins_.at(&target.items()).scope != residual_.scope())
      escape_if_written(target);
    if (!effects.has(kResizes) || lessons_.forgets_tensors) continue;
    if (target.is<Sym>()) {
      const auto [entry, is_local] = residual_.entry_of(target);
      if (is_local && !entry->is_shared) continue;
    }
    lessons_.forgets_tensors = true;
    throw Restart();
  }
}

std::optional<Specializer::Args> Specializer::evaluate(const Node& node, const Operator& op,
                                                       const Args& arguments) {
  const auto has_unknown = [](const Arg& argument) { return argument.any_leaf(is_unknown); };
  if (!op.has(kMovesItems) && any_of(arguments, has_unknown)) return std::nullopt;
  const auto is_shared = [&](const Arg& argument) {
    return argument.is<Sym>() && (!knows_inputs_ || residual_.entry_of(argument).first->is_shared);
  };
  if (compares_tensors(node) && any_of(arguments, is_shared)) return std::nullopt;
  try {
    Args results = invoke(tracer_, node, arguments);
    const auto is_unstable = [](const Arg& result) { return result.any_leaf(has_changing_sizes); };
    if (!op.has(kMovesItems) && any_of(results, is_unstable)) return std::nullopt;
    return results;
  } catch (const Unsupported&) {
    return std::nullopt;
  }
}

Node* Specializer::leave(const Node& node, const Args& arguments, bool keeps_arguments) {
  std::vector<Value*> inputs;
  for (const Arg& argument : arguments) {
    const Type& declared = node.inputs()[inputs.size()]->type;
    inputs.push_back(keeps_arguments ? hand_over(argument, declared)
                                     : residual_.value_of(argument, declared));
  }
  tensor_nodes_ +=
      any_of(node.outputs(), [](const Value* output) { return output->type.holds_tensor(); });
  return residual_.copy(node, inputs);
}

void Specializer::leave_unknown(const Node& node, const Effects& effects, const Args& arguments) {
  const Schema* schema = effects.schema;
  const auto is_aliased = [](const Parameter& parameter) { return parameter.aliased; };
  if (effects.has(kResizes) && !std::exchange(lessons_.forgets_tensors, true)) throw Restart();
  Node* left = leave(node, arguments,
                     !schema || effects.has(kMayAlias) || any_of(schema->arguments, is_aliased));
  for (const Value* output : node.outputs()) {
    const Type type = effects.has(kReadsType) ? output->type : output->type.erased();
    Value* result = residual_.graph().add_result(left, type, output->name);
    const bool returns_self = schema && schema->results.size() == 1 && schema->results[0].written &&
                              !arguments.empty() && schema->arguments.at(0).written &&
                              !effects.has(kReadsType);
    values_[output->id()] = returns_self ? arguments[0] : Unknown{result};
  }
  ++unknowns_;
}

bool Specializer::run_operator(const Node& node) {
  const Args arguments = read(node.inputs());
  if (node.kind == kRaise) {
    leave(node, arguments, false);
    return false;
  }
  const Effects effects = effects_of(node);
  const Operator* op = find_operator(node);
  if (effects.schema) check_writes(effects, arguments);

  const size_t checks = tracer_.checks;
  std::optional<Args> results;
  try {
    if (op) results = evaluate(node, *op, arguments);
  } catch (const InternalError&) {
    throw;
  } catch (const Error& error) {
    if (!residual_.is_conditional()) throw;
    residual_.add(kRaise, {residual_.value_of(std::string(error.what()), {})}, {});
    return false;
  }
  if (!results) {
    leave_unknown(node, effects, arguments);
    return true;
  }

  const bool is_assertion = node.kind == "aten::_assert_scalar";
  const bool acts = checks != tracer_.checks || (!is_assertion && effects.acts_outside()) ||
                    writes_tensors(op->schema);
  const auto is_there = [&](const Arg& result) { return residual_.has(result); };
  const bool stays = acts || (!op->has(kMovesItems) && !all_of(*results, is_there));
  Node* left = stays ? leave(node, arguments, false) : nullptr;
  for (size_t index = 0; index < results->size(); ++index) {
    const Value* output = node.outputs()[index];
    const Arg& result = (*results)[index];
    define(output, result,
           left ? residual_.graph().add_result(left, result.type(), output->name) : nullptr);
  }
  return true;
}

bool is_scripted(const Graph& graph) {
  return any_of(graph.nodes(), [](const Node* node) {
    if (!node->blocks().empty() || node->kind == "prim::NumToTensor" || node->kind == kRaise)
      return true;
    if (node->kind == kConstant || node->kind == kListConstruct) return false;
    if (node->kind == "prim::ListUnpack" && node->inputs().size() == 1)
      return node->inputs()[0]->node()->kind == kListConstruct;
    const Operator* op = find_operator(*node);
    return op && (op->has(kMovesItems) || (op->schema.writes() && !writes_tensors(op->schema)));
  });
}

bool specialize(Graph& graph) { return specialize_until_done(graph, nullptr); }

bool specialize_for(Graph& graph, const std::vector<Arg>& patterns) {
  return specialize_until_done(graph, &patterns);
}

}  // namespace fuseline::passes
