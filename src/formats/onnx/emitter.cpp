#include "formats/onnx/emitter.h"

#include "formats/onnx/size_tensors.h"
#include "interp/evaluator.h"
#include "ops/compose.h"
#include "passes/quantized_matrix.h"
#include "passes/type_tracer.h"
#include "support/interrupt.h"

namespace fuseline::onnx {
namespace {

thread_local NodeEmitter* current_emitter = nullptr;

/// A call counts as this many elements.
constexpr int64_t kWorkOfCall = 32;
constexpr int64_t kMostWork = int64_t{1} << 27;

enum class Sizing : uint8_t { kExact, kOnes };

/// What the tracer takes in place of `term`. It throws `Undecided` if too little is known for that.
Arg stand_in(const Term& term, TypeTracer& tracer, Sizing sizing) {
  if (term.kind == Term::Kind::kList)
    return Arg::list(
        mapped(term.items, [&](const Term& x) { return stand_in(x, tracer, sizing); }));
  if (term.kind == Term::Kind::kPlain && term.constant) return Arg::from(*term.constant, tracer);
  if (term.kind == Term::Kind::kPlain) {
    const Type& type = term.value->type;
    require<Undecided>(sizing == Sizing::kOnes && Type(Type::Kind::kScalar).admits(type), "");
    return Arg::from(type.is(Type::Kind::kFloat) ? Datum(1.0) : Datum(1), tracer);
  }
  const Dims sizes =
      sizing == Sizing::kOnes ? Dims(term.rank(), 1) : term.facts.fixed_sizes().value();
  count_elements(sizes);
  const Sym tensor = tracer.input(term.dtype(), Layout::row_major({sizes.begin(), sizes.end()}));
  return term.is_tensor() ? Arg(tensor) : Arg::list({tensor});
}

bool is_exact(const Term& term) {
  if (term.kind == Term::Kind::kList) return all_of(term.items, is_exact);
  return term.is_tensor() ? term.facts.fixed_sizes().has_value() : term.constant.has_value();
}

bool is_small_constant(const Term& term) {
  if (term.kind == Term::Kind::kList) return all_of(term.items, is_small_constant);
  const Tensor* tensor = term.tensor();
  if (!tensor) return term.constant.has_value();
  return tensor->numel() <= kMostFoldedElements && !passes::is_quantized_matrix(*tensor);
}

Datum datum_of(const Term& term) {
  return term.kind == Term::Kind::kList ? List{mapped(term.items, datum_of)}
                                        : term.constant.value();
}

Arg trace(std::string_view name, const Terms& operands, TypeTracer& tracer, Sizing sizing) {
  return ops::call_aten(
      tracer, name, mapped(operands, [&](const Term& x) { return stand_in(x, tracer, sizing); }));
}

/// Where sizes are not known, a trace with ones for all still gives the dtypes and the ranks. An
/// error is left for the run, which may never reach the node.
std::vector<Facts> infer_facts(std::string_view name, const Terms& operands) {
  const Sizing sizing = all_of(operands, is_exact) ? Sizing::kExact : Sizing::kOnes;
  try {
    TypeTracer tracer;
    const Arg traced = trace(name, operands, tracer, sizing);
    return mapped(traced.is_tuple() ? traced.items() : std::vector{traced}, [&](const Arg& result) {
      if (!result.is<Sym>()) return Facts();
      const auto size_of = [&](const IntExpr& size) {
        return sizing == Sizing::kExact ? std::optional(pin(size)) : std::nullopt;
      };
      return Facts{result.tensor().dtype(), mapped(result.tensor().sizes(), size_of)};
    });
  } catch (const Error&) {
    return {};
  }
}

/// The lists of a model hold tensors, and its arithmetic is on ints unless a float takes part.
Type result_type(const Type& declared, const std::vector<Value*>& operands) {
  using enum Type::Kind;
  if (declared.is(kOther)) return Type::tensor();
  if (declared.is(kList)) return Type::list(result_type(declared.element(), operands));
  if (!declared.is(kScalar)) return declared;
  if (operands[0]->type.holds_tensor()) return declared;
  return any_of(operands, [](const Value* x) { return x->type.is(kFloat); }) ? kFloat : kInt;
}

}  // namespace

NodeEmitter::NodeEmitter() { current_emitter = this; }
NodeEmitter::~NodeEmitter() { current_emitter = nullptr; }
NodeEmitter& NodeEmitter::current() { return *current_emitter; }

std::optional<Term> NodeEmitter::evaluate(std::string_view name, const Terms& operands) {
  if (!all_of(operands, is_small_constant)) return std::nullopt;
  try {
    TypeTracer types;
    try {
      const auto is_large = [](const Arg& result) {
        return result.is<Sym>() && pin(result.tensor().layout().numel()) > kMostFoldedElements;
      };
      if (trace(name, operands, types, Sizing::kExact).any_leaf(is_large)) return std::nullopt;
    } catch (const Undecided&) {
      types.largest =
          operands.at(0).tensor() ? operands[0].tensor()->numel() : 0;  // It reads them.
    }
    if (types.largest > kMostFoldedElements) return std::nullopt;
    work_ += types.largest;

    interp::Evaluator evaluator;
    const Arg arguments = Arg::from(datum_of(operands), evaluator);
    return Term::of(
        interp::Evaluator::datum_of(ops::call_aten(evaluator, name, arguments.items())));
  } catch (const Error&) {
    return std::nullopt;
  }
}

Term NodeEmitter::call(std::string_view name, const Terms& operands) {
  throw_if_interrupted();
  work_ += kWorkOfCall;
  require(work_ <= kMostWork, "reading it takes more than {} operators", kMostWork / kWorkOfCall);
  if (std::optional<Term> result = evaluate(name, operands)) return *result;
  if (std::optional<Term> result = compute_on_sizes(name, operands)) return *result;
  return insert(name, operands);
}

Term NodeEmitter::insert(std::string_view name, const Terms& operands) {
  const std::vector<Value*> inputs = values_of(operands);
  Node* node = builder.insert(ops::qualified(name), inputs, {});
  const Operator* op = find_operator(*node);
  require(op != nullptr, "it cannot take operands of the types {}",
          join(inputs, [](const Value* input) { return input->type.erased().str(); }));

  std::vector<Facts> facts = infer_facts(name, operands);
  facts.resize(op->schema.results.size());
  Terms results;
  for (const Parameter& result : op->schema.results) {
    Value* value = builder.graph.add_result(node, result_type(result.type, inputs));
    results.push_back(Term::of(value, facts[results.size()]));
  }
  return results.size() == 1 ? results[0] : results;
}

Value* NodeEmitter::value_of(const Term& term) {
  if (term.value) return term.value;
  if (term.constant) return builder.constant(*term.constant);
  if (term.kind == Term::Kind::kList) return builder.list(values_of(term.items));
  const Term flat = insert("tensor", {term.items, term.dtype()});
  return insert("reshape", {flat, term.facts.fixed_sizes().value()}).value;
}

std::vector<Value*> NodeEmitter::values_of(const Terms& terms) {
  return mapped(terms, [&](const Term& term) { return value_of(term); });
}

Terms NodeEmitter::branch(const Term& condition, const Side& when_true, const Side& when_false) {
  if (condition.integer()) return condition.is(0) ? when_false() : when_true();
  Terms sides[2];
  const std::vector<Value*> values = builder.branch(
      value_of(condition), [&](const auto&) { return values_of(sides[0] = when_true()); },
      [&](const auto&) { return values_of(sides[1] = when_false()); });
  require(sides[0].size() == sides[1].size(), "its branches have {} and {} results",
          sides[0].size(), sides[1].size());

  Terms results;
  for (Value* value : values) {
    const size_t index = results.size();
    value->type = value->type.erased();
    results.push_back(Term::of(value, sides[0][index].facts.shared_with(sides[1][index].facts)));
  }
  return results;
}

Terms NodeEmitter::loop(const Term& count, const Term& condition, const Terms& first,
                        const Step& step) {
  std::vector<Value*> inputs = values_of({count, condition});
  const std::vector<Value*> carried = values_of(first);
  append(inputs, carried);
  std::vector<Type> types = mapped(carried, [](const Value* x) { return x->type.erased(); });
  const auto terms_of = [&](const std::vector<Value*>& values, size_t skipped) {
    Terms terms;
    for (const Term& start : first)
      terms.push_back(Term::of(values[skipped + terms.size()], start.facts));
    return terms;
  };

  Node* node = builder.insert(kLoop, inputs, types);
  types.insert(types.begin(), Type::Kind::kInt);
  builder.add_block(node, types, [&](const std::vector<Value*>& values) {
    return values_of(step(Term::of(values[0]), terms_of(values, 1)));
  });
  return terms_of(node->outputs(), 0);
}

}  // namespace fuseline::onnx
