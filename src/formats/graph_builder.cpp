#include "formats/graph_builder.h"

#include <cmath>

#include "fuseline/support/error.h"
#include "fuseline/support/ranges.h"

namespace fuseline {
namespace {

using Kind = Type::Kind;
using Values = std::vector<Value*>;

/// Of nodes, their operands and results, and the dimensions of those results, together.
constexpr size_t kMostParts = 2'000'000;

constexpr auto kMostElements = static_cast<double>(kMaxElements);

/// It leaves room for a size to be added, as the check of a plan's guard does.
constexpr int64_t kMostProduct = INT64_MAX - 256 * kMaxElements;

/// As an arity: two or more operands, taken in pairs. As a result: that of the operands.
constexpr size_t kMany = 0;
constexpr Kind kAsOperands = Kind::kUntyped;

struct NumberFunction {
  std::string_view names;
  size_t arity;
  std::string_view kind;
  Kind result;
};

constexpr NumberFunction kFunctions[] = {
    {" add Add ", kMany, "aten::add", kAsOperands},
    {" mul Mul ", kMany, "aten::mul", kAsOperands},
    {" sub ", 2, "aten::sub", kAsOperands},
    {" neg ", 1, "aten::neg", kAsOperands},
    {" floordiv FloorDiv CleanDiv ", 2, "aten::floordiv", kAsOperands},
    {" mod Mod PythonMod ", 2, "aten::remainder", kAsOperands},
    {" truediv IntTrueDiv FloatTrueDiv Rational ", 2, "aten::div", Kind::kFloat},
    {" FloatPow ", 2, "aten::pow", Kind::kFloat},
    {" max sym_max Max ", kMany, "prim::max", kAsOperands},
    {" min sym_min Min ", kMany, "prim::min", kAsOperands},
    {" sqrt sym_sqrt _sym_sqrt OpaqueUnaryFn_sqrt ", 1, "aten::sqrt", Kind::kFloat},
    {" nearest ", 1, "aten::round", Kind::kFloat},
    {" floor FloorToInt ", 1, "aten::floor", Kind::kInt},
    {" ceil ceiling CeilToInt ", 1, "aten::ceil", Kind::kInt},
    {" trunc int sym_int TruncToInt Integer ", 1, "aten::Int", Kind::kInt},
    {" float sym_float ToFloat ", 1, "aten::Float", Kind::kFloat},
    {" eq Equality ", 2, "aten::eq", Kind::kBool},
    {" ne Unequality ", 2, "aten::ne", Kind::kBool},
    {" lt StrictLessThan ", 2, "aten::lt", Kind::kBool},
    {" le LessThan ", 2, "aten::le", Kind::kBool},
    {" gt StrictGreaterThan ", 2, "aten::gt", Kind::kBool},
    {" ge GreaterThan ", 2, "aten::ge", Kind::kBool},
    {" and_ And ", kMany, "aten::__and__", kAsOperands},
    {" or_ Or ", kMany, "aten::__or__", kAsOperands},
    {" not_ sym_not Not ", 1, "aten::__not__", Kind::kBool},
};

Kind common_kind(const Values& operands) {
  const auto is = [](Kind kind) { return [=](const Value* x) { return x->type.is(kind); }; };
  if (any_of(operands, is(Kind::kFloat))) return Kind::kFloat;
  return all_of(operands, is(Kind::kBool)) ? Kind::kBool : Kind::kInt;
}

/// A small power of an int is a product, which stays an expression of the sizes.
Value* power(GraphBuilder& builder, Value* base, Value* exponent) {
  constexpr int64_t kMostFactors = 8;
  const Datum* known = exponent->constant();
  const int64_t count = known && known->is<int64_t>() ? known->as<int64_t>() : kMostFactors + 1;
  const bool is_real = common_kind({base, exponent}) == Kind::kFloat || count < 0;
  if (is_real || count > kMostFactors) {
    Value* real = builder.number("FloatPow", {base, exponent});
    if (is_real) return real;
    builder.assume_exact(real);
    return builder.number("int", {real});
  }
  Values factors(count, base);
  factors.push_back(builder.constant(1));
  return builder.number("mul", factors);
}

/// The functions that are made of several nodes.
Value* compound(GraphBuilder& builder, std::string_view name, const Values& x) {
  const auto is = [&](size_t arity, std::initializer_list<std::string_view> names) {
    return x.size() == arity && contains(names, name);
  };
  const auto two_to = [&](Value* bits) { return power(builder, builder.constant(2), bits); };
  if (is(1, {"pos", "Identity"})) return x[0];
  if (is(1, {"abs", "Abs"})) return builder.number("max", {x[0], builder.number("neg", x)});
  if (is(1, {"round", "RoundToInt"})) return builder.number("int", {builder.number("nearest", x)});
  if (is(2, {"pow", "Pow", "PowByNatural"})) return power(builder, x[0], x[1]);
  if (is(2, {"lshift"})) return builder.number("mul", {x[0], two_to(x[1])});
  if (is(2, {"rshift"})) return builder.number("floordiv", {x[0], two_to(x[1])});
  if (!is(3, {"sym_ite"})) return nullptr;
  Value* options = builder.insert("prim::TupleConstruct", {x[2], x[1]}, {Type()})->output();
  Value* choice = builder.number("int", {x[0]});
  return builder.insert("prim::TupleIndex", {options, choice}, {common_kind({x[1], x[2]})})
      ->output();
}

}  // namespace

bool is_failed_assumption(const Error& error) {
  return std::string_view(error.what()).find("the graph was captured for ") !=
         std::string_view::npos;
}

void GraphBuilder::count(size_t parts) {
  spent_ += parts;
  require(spent_ <= kMostParts, "its graph has more than {} nodes, values and dimensions",
          kMostParts);
}

Node* GraphBuilder::insert(std::string_view kind, const Values& inputs,
                           const std::vector<Type>& types) {
  count(1 + inputs.size());
  for (const Type& type : types)
    count(1 + (type.details().sizes ? type.details().sizes->size() : 0));
  Node* node = graph.create(kind, inputs, types);
  node->source = source;
  inserted.push_back(node);
  return (open_.empty() ? &graph.body() : open_.back())->append(node);
}

Value* GraphBuilder::place_outside(Node* node) {
  count(2 + node->inputs().size());
  Node* position = open_.empty() ? graph.body().tail() : open_.front()->owner();
  return node->insert_before(position)->output();
}

Value* GraphBuilder::insert_outside(std::string_view kind, const Values& inputs, const Type& type) {
  return place_outside(graph.create(kind, inputs, {type}));
}

Value* GraphBuilder::constant(const Datum& value) {
  Value*& known = constants_[value];
  return known ? known : known = place_outside(graph.create_constant(value));
}

Value* GraphBuilder::weight(const Tensor& tensor, const std::string& name) {
  Value* value = place_outside(graph.create_constant(tensor));
  value->name = name;
  if (!name.empty()) value->node()->attributes.push_back({"weight", Datum(name)});
  return value;
}

Value* GraphBuilder::list(const Values& items) {
  Type element = Kind::kInt;
  bool has_none = false;
  for (const Value* item : items) {
    has_none |= item->type.is(Kind::kNone);
    if (!item->type.is(Kind::kNone)) element = item->type.erased();
  }
  return insert(kListConstruct, items, {Type::list(has_none ? Type::optional(element) : element)})
      ->output();
}

Value* GraphBuilder::number(std::string_view name, const Values& operands) {
  const std::string word = fmt::format(" {} ", name);
  for (const NumberFunction& function : kFunctions) {
    if (function.names.find(word) == std::string_view::npos) continue;
    const auto call = [&](const Values& given) {
      const Kind kind = function.result == kAsOperands ? common_kind(given) : function.result;
      return checked(function.kind, given, kind);
    };
    if (function.arity != kMany)
      return operands.size() == function.arity ? call(operands) : nullptr;
    Value* result = nullptr;
    for (Value* operand : operands) result = result ? call({result, operand}) : operand;
    return result;
  }
  return compound(*this, name, operands);
}

GraphBuilder::Magnitude GraphBuilder::magnitude_of(const Value* value) const {
  const Datum* known = value->constant();
  if (known && known->is<int64_t>())
    return {std::abs(static_cast<double>(known->as<int64_t>())), {}};
  if (known && known->is<double>() && std::isfinite(known->as<double>()))
    return {std::abs(known->as<double>()), {}};
  if (value->node()->kind.starts_with("aten::sym_")) return {kMostElements, {value}};
  const auto found = magnitudes_.find(value);
  if (found != magnitudes_.end()) return found->second;
  return {value->type.is(Kind::kFloat) ? INFINITY : 0x1p63, {}};
}

double GraphBuilder::bound_of_real(std::string_view kind, const Values& operands) const {
  const double a = magnitude_of(operands.front()).most;
  const double b = magnitude_of(operands.back()).most;
  const Value* last = operands.back();
  if (kind == "aten::add" || kind == "aten::sub") return a + b;
  if (kind == "aten::mul") return a > 0 && b > 0 ? a * b : INFINITY;
  if (kind == "aten::div" && last->constant() && b > 0) return a / b;
  if (kind == "aten::div" && last->type.is(Kind::kInt)) return a;
  const bool keeps_magnitude = operands.size() == 1 || kind.starts_with("prim::m");
  return keeps_magnitude ? std::max(a, b) + 1 : INFINITY;
}

Value* GraphBuilder::checked(std::string_view kind, const Values& operands, Kind result) {
  if (kind == "aten::div" && common_kind(operands) == Kind::kInt) {
    for (Value* operand : operands) assume_exact(operand);
  }
  if (result == Kind::kInt && common_kind(operands) == Kind::kFloat) assume_exact(operands[0]);
  if (result != Kind::kInt || common_kind(operands) != Kind::kInt) {
    Value* value = insert(kind, operands, {result})->output();
    magnitudes_[value] = {bound_of_real(kind, operands), {}};
    return value;
  }

  const Magnitude a = magnitude_of(operands.front());
  const Magnitude b = magnitude_of(operands.back());
  Magnitude made{std::max(a.most, b.most), {}};
  if (kind == "aten::add" || kind == "aten::sub") {
    made.most = a.most + b.most;
    for (Value* operand : made.most >= 0x1p63 ? operands : Values()) {
      if (magnitude_of(operand).most >= 0x1p62) assume_within(operand, constant(INT64_MAX / 2));
    }
  } else if (kind == "aten::mul") {
    // A product of different sizes counts elements, and so is bounded as each of them is.
    const bool counts = !a.sizes.empty() && !b.sizes.empty() &&
                        a.sizes.size() + b.sizes.size() <= kMaxRank &&
                        !any_of(a.sizes, [&](const Value* x) { return contains(b.sizes, x); });
    if (counts) {
      made.sizes = a.sizes;
      append(made.sizes, b.sizes);
    } else if (made.most = a.most * b.most; made.most >= 0x1p63) {
      // A constant is the divisor, so that the limit is a constant too.
      const size_t other = operands[0]->constant() ? 1 : 0;
      Value* factor = number("max", {number("abs", {operands[1 - other]}), constant(1)});
      assume_within(operands[other], number("floordiv", {constant(kMostProduct), factor}));
    }
  }
  Value* value = insert(kind, operands, {result})->output();
  made.most = std::min(made.most, 0x1p63);
  magnitudes_[value] = std::move(made);
  return value;
}

void GraphBuilder::assume_within(Value* value, Value* most) {
  constexpr std::string_view kText = "ints whose arithmetic does not overflow";
  assume(number("le", {value, most}), kText);
  assume(number("ge", {value, number("neg", {most})}), kText);
}

void GraphBuilder::assume_exact(Value* value) {
  constexpr int64_t kMostExact = (int64_t{1} << 53) - 1;
  if (magnitude_of(value).most > kMostExact) assume_within(value, constant(kMostExact));
}

void GraphBuilder::assume(Value* condition, std::string_view text) {
  insert("aten::_assert_scalar",
         {condition, constant(fmt::format("the graph was {} for {}", origin, text))}, {});
}

Value* GraphBuilder::as_bool(const Values& condition) {
  require(condition.size() == 1, "a condition must be one value");
  if (condition[0]->type.is(Kind::kBool)) return condition[0];
  return insert("aten::Bool", condition, {Kind::kBool})->output();
}

void GraphBuilder::add_block(Node* node, const std::vector<Type>& types, const Body& body) {
  Block* block = graph.add_block(node);
  for (const Type& type : types) graph.add_result(block->head(), type);
  open_.push_back(block);
  try {
    for (Value* output : body(block->inputs())) block->add_output(output);
  } catch (...) {
    open_.pop_back();
    throw;
  }
  open_.pop_back();
}

Values GraphBuilder::branch(Value* condition, const Body& when_true, const Body& when_false) {
  Node* node = insert(kIf, {as_bool({condition})}, {});
  for (const Body* side : {&when_true, &when_false}) add_block(node, {}, *side);
  for (const Value* output : node->blocks()[0]->outputs()) graph.add_result(node, output->type);
  return node->outputs();
}

Values GraphBuilder::loop(const Values& first, const Body& goes_on, const Body& step) {
  Values inputs{constant(int64_t{INT64_MAX}), as_bool(goes_on(first))};
  append(inputs, first);
  auto types = mapped(first, [](const Value* value) { return value->type; });
  Node* node = insert(kLoop, inputs, types);
  types.insert(types.begin(), Kind::kInt);  // The first input counts the iterations.
  add_block(node, types, [&](const Values& carried) {
    const Values next = step({carried.begin() + 1, carried.end()});
    Values outputs{as_bool(goes_on(next))};
    append(outputs, next);
    return outputs;
  });
  return node->outputs();
}

}  // namespace fuseline
