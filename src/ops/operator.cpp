#include "ops/operator.h"

#include <ranges>
#include <set>
#include <unordered_map>

#include "fuseline/support/error.h"
#include "fuseline/support/ranges.h"
#include "ir/printer.h"
#include "ops/compose.h"
#include "tensor/guards.h"

namespace fuseline {
namespace {

const ops::Table& table() {
  static const ops::Table instance;
  return instance;
}

/// How far an overload may bend to take a node's inputs. A later level is tried only if no overload
/// matches at an earlier one.
enum class Leniency : uint8_t { kExact, kDefaultsAndConversions, kNumbersAsTensors };

/// The conversions that TorchScript's front end and Python's argument parser make on their own.
bool converts(const Operator& op, const Parameter& parameter, const Type& given,
              Leniency leniency) {
  const Type& wanted =
      parameter.type.is(Type::Kind::kOptional) ? parameter.type.element() : parameter.type;
  if (wanted.is(Type::Kind::kTensor)) {
    return leniency == Leniency::kNumbersAsTensors && op.has(kElementwise) &&
           Type(Type::Kind::kScalar).admits(given);
  }
  if (wanted.is(Type::Kind::kDevice)) return given.is(Type::Kind::kString);
  if (given.is(Type::Kind::kBool)) return wanted.is(Type::Kind::kInt);
  return given.is(Type::Kind::kInt) && (wanted.is(Type::Kind::kFloat) ||
                                        wanted.is(Type::Kind::kBool) || parameter.accepts_single);
}

const Type& type_of(const Type& type) { return type; }
const Type& type_of(const Value* value) { return value->type; }

/// `given` holds types or values.
template <class Given>
bool accepts(const Operator& op, const std::vector<Given>& given, Leniency leniency) {
  const std::vector<Parameter>& parameters = op.schema.arguments;
  if (given.size() > parameters.size() && !op.schema.variadic) return false;
  if (given.size() < parameters.size() && leniency == Leniency::kExact) return false;
  for (size_t index = 0; index < parameters.size(); ++index) {
    const Parameter& parameter = parameters[index];
    const bool is_given = index < given.size();
    if (is_given && parameter.type.admits(type_of(given[index]))) continue;
    if (leniency == Leniency::kExact) return false;
    if (is_given ? !converts(op, parameter, type_of(given[index]), leniency)
                 : !parameter.default_value)
      return false;
  }
  return true;
}

/// The text names no overload, unless the importer met one that the table lacks.
bool is_candidate(const Node& node, const Operator& op) {
  if (node.attributes.empty()) return true;
  if (node.find_attribute(kForeign)) return false;
  return !node.find_attribute("overload") ||
         node.attribute("overload").as<std::string>() == op.schema.overload;
}

std::vector<const Operator*> candidates(const Node& node) {
  std::vector<const Operator*> found = overloads_of(node.kind);
  std::erase_if(found, [&](const Operator* op) { return !is_candidate(node, *op); });
  return found;
}

template <class Given>
const Operator* select(const Node& node, const std::vector<Given>& given) {
  const std::vector<const Operator*>& overloads = overloads_of(node.kind);
  using enum Leniency;
  for (const Leniency leniency : {kExact, kDefaultsAndConversions, kNumbersAsTensors}) {
    for (const Operator* op : overloads) {
      if (is_candidate(node, *op) && accepts(*op, given, leniency)) return op;
    }
  }
  return nullptr;
}

bool turns_effects_off(const Node& node, const Operator& op) {
  if (!op.effects_if) return false;
  const size_t index = *op.effects_if;
  const Datum* value = index < node.inputs().size()
                           ? node.inputs()[index]->constant()
                           : &op.schema.arguments[index].default_value.value();
  return value && (value->identical(false) || value->identical(0) || value->identical(0.0));
}

Arg constant_value(Tracer& tracer, const Node& node) {
  if (const Datum* value = node.output()->constant()) return Arg::from(*value, tracer);
  if (const Attribute* weight = node.find_attribute("weight")) {
    fail("the weight {} has no data; load the graph from its file, with its weights beside it",
         attribute_text(*weight));
  }
  fail<Unsupported>("the text does not hold the value of this constant ({})",
                    attribute_text(node.attributes.front()).substr(0, 40));
}

DType default_float_of(const Node& node) {
  if (!node.find_attribute("default_dtype")) return DType::kFloat32;
  const DType dtype = ops::dtype_from_code(node.attribute("default_dtype").as<int64_t>());
  require(is_floating(dtype), "the default dtype must be a floating-point one");
  return dtype;
}

const Operator& select_or_fail(const Node& node, const std::vector<Arg>& inputs) {
  const Operator* op =
      select(node, mapped(inputs, [](const Arg& arg) { return arg.erased_type(); }));
  if (!op) {
    require<Unsupported>(!candidates(node).empty(), "Fuseline lacks this operator");
    fail("no form of this operator takes these arguments; it has\n  {}",
         join(candidates(node), [](const Operator* form) { return form->schema.text; }, "\n  "));
  }

  return *op;
}

/// Most bodies are written for real numbers, and would give wrong results for complex ones.
void require_dtypes(const Operator& op, const Arg& value) {
  value.any_leaf([&](const Arg& leaf) {
    if (!leaf.is<Sym>() && !leaf.is<Complex>()) return false;
    const DType dtype = leaf.is<Sym>() ? leaf.tensor().dtype() : DType::kComplex128;
    const bool is_taken =
        stored_dtype(dtype) == dtype || (is_wide_unsigned(dtype) && op.has(kElementwise));
    require<Unsupported>(is_taken, "Fuseline lacks this operator for {}", name_of(dtype));
    return false;
  });
}

Arg run_body(Tracer& tracer, const Operator& op, const Node& node, const std::vector<Arg>& inputs) {
  Invocation invocation{tracer, node, inputs};
  for (size_t index = inputs.size(); index < op.schema.arguments.size(); ++index) {
    invocation.arguments.push_back(
        Arg::from(op.schema.arguments[index].default_value.value(), tracer));
  }
  if (op.has(kTakesAllDTypes | kMovesItems)) return op.body(invocation);
  for (const Arg& input : inputs) require_dtypes(op, input);
  Arg result = op.body(invocation);
  require_dtypes(op, result);
  return result;
}

/// Ties a plan to positive values of the sizes from `first_dim` on that may be zero.
void assume_not_empty(const Arg& value, size_t first_dim) {
  if (value.is_sequence()) {
    for (const Arg& item : value.items()) assume_not_empty(item, 0);
  } else if (value.is<Sym>()) {
    for (const IntExpr& size : value.tensor().sizes() | std::views::drop(first_dim)) {
      if (may_be_zero(size)) decide_less(size, 1);
    }
  } else if (value.is<IntExpr>() && first_dim == 0 && may_be_zero(value.integer())) {
    decide_less(value.integer(), 1);
  }
}

std::vector<Arg> run_operator(Tracer& tracer, const Node& node, const std::vector<Arg>& inputs,
                              size_t count) {
  const Operator& op = select_or_fail(node, inputs);
  const Schema& schema = op.schema;
  require<Undecided>(
      !any_of(inputs, [](const Arg& input) { return input.is<Element>(); }) ||
          !any_of(schema.results,
                  [](const Parameter& result) { return result.type.is(Type::Kind::kTensor); }),
      "it needs a bool that depends on the data");
  tracer.default_float = default_float_of(node);
  const size_t first_dim = op.has(kElementwise | kTakesEmpty) ? 1 : 0;
  for (const Arg& input : inputs) assume_not_empty(input, first_dim);
  const Arg result = run_body(tracer, op, node, inputs);
  for (const Arg& each : schema.results.size() > 1 ? result.items() : std::vector{result})
    assume_not_empty(each, 1);

  std::vector<Arg> results;
  if (schema.variadic_results || schema.results.size() > 1) {
    results = result.items();
  } else if (!schema.results.empty()) {
    results = {result};
  }
  // An in-place operator returns the very object that it wrote.
  if (results.size() == 1 && results[0].is<Sym>() && schema.results.size() == 1 &&
      schema.results[0].written && schema.arguments[0].written && inputs[0].is<Sym>() &&
      !op.has(kReadsType))
    results[0] = inputs[0];
  require(results.size() == count, "it has {} results, but the graph names {}", results.size(),
          count);
  return results;
}

std::optional<int64_t> count_answers(const Node& node) {
  if (node.attributes.empty() || !node.find_attribute(kAnswers)) return std::nullopt;
  const auto count = node.attribute(kAnswers).as<int64_t>();
  require(count >= 0 && count <= std::ssize(node.inputs()) && !node.outputs().empty(),
          "{} lacks the inputs or the output for its answers", node.kind);
  return count;
}

std::vector<Arg> run_with_answers(Tracer& tracer, const Node& node, std::vector<Arg> inputs,
                                  int64_t count) {
  Shape answers;
  for (; count > 0; --count, inputs.pop_back()) answers.push_back(inputs.back().integer());
  tracer.answers = std::move(answers);
  std::vector<Arg> results(node.outputs().size());
  try {
    std::ranges::move(run_operator(tracer, node, inputs, results.size() - 1), results.begin());
  } catch (const Tracer::Question& question) {
    results.back() = question.tensor;
  }
  return results;
}

}  // namespace

// Passes ask this for every node, so it is hashed.
const std::vector<const Operator*>& overloads_of(std::string_view name) {
  static const auto by_name = [] {
    std::unordered_map<std::string_view, std::vector<const Operator*>> result;
    for (const Operator* op : table().all()) result[op->schema.name].push_back(op);
    return result;
  }();
  static const std::vector<const Operator*> none;
  const auto found = by_name.find(name);
  return found == by_name.end() ? none : found->second;
}

std::vector<const Operator*> all_operators() { return table().all(); }

const Operator* find_operator(const Node& node) {
  const std::vector<Value*>& inputs = node.inputs();
  const std::optional<int64_t> answers = count_answers(node);
  const Operator* op = answers ? select(node, std::vector(inputs.begin(), inputs.end() - *answers))
                               : select(node, inputs);
  return op && op->with_effects && !turns_effects_off(node, *op) ? op->with_effects.get() : op;
}

std::string ops::qualified(std::string_view name) {
  return contains(name, ':') ? std::string(name) : fmt::format("aten::{}", name);
}

Arg ops::call_aten(Tracer& tracer, std::string_view name, const std::vector<Arg>& arguments) {
  Node node;
  node.kind = qualified(name);
  return run_body(tracer, select_or_fail(node, arguments), node, arguments);
}

const Schema* find_schema(std::string_view name, std::string_view overload) {
  for (const Operator* op : overloads_of(name)) {
    if (op->schema.overload == overload) return &op->schema;
  }
  return nullptr;
}

bool is_known(const Node& node) { return !candidates(node).empty(); }

void require_known_operators(const Graph& graph) {
  std::set<std::string> missing;
  const Node* first = nullptr;
  for (const Node* node : graph.body().all_nodes()) {
    if (node->kind == kConstant || node->kind == kIf || node->kind == kLoop) continue;
    if (is_known(*node)) continue;
    const bool named = node->find_attribute("overload") && !table().overloads(node->kind).empty();
    missing.insert(node->kind + (named ? "." + node->attribute("overload").as<std::string>() : ""));
    if (!first) first = node;
  }
  if (first) {
    fail<Unsupported>("unknown or unsupported operator{}: {}{}", missing.size() > 1 ? "s" : "",
                      join(missing, std::identity()), whereabouts(first->source));
  }
}

std::vector<Arg> invoke(Tracer& tracer, const Node& node, std::vector<Arg> inputs) {
  try {
    if (node.kind == kConstant) return {constant_value(tracer, node)};
    tracer.answers.reset();
    if (const std::optional<int64_t> count = count_answers(node))
      return run_with_answers(tracer, node, inputs, *count);
    return run_operator(tracer, node, inputs, node.outputs().size());
  } catch (Error& error) {
    const std::string arguments = Arg::tuple(std::move(inputs)).str();
    error.add_context(node.kind == kRaise ? "" : node.kind + arguments + ": ",
                      whereabouts(node.source));
    throw;
  }
}

}  // namespace fuseline
