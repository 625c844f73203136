#include "formats/onnx/size_tensors.h"

#include "formats/onnx/notation.h"

namespace fuseline::onnx {
namespace {

/// Each of these only moves the elements of its first operand, which may be a list.
constexpr std::string_view kMoves[] = {"cat",    "contiguous", "expand",  "flip",
                                       "index",  "permute",    "repeat",  "reshape",
                                       "select", "slice",      "squeeze", "unsqueeze"};

constexpr int64_t kMostSizes = 4 * kMaxRank;

bool is_of_sizes(const Term& term) { return term.kind == Term::Kind::kSizes; }

bool has_known_elements(const Term& term) {
  const Tensor* tensor = term.tensor();
  return is_of_sizes(term) ||
         (tensor && !is_floating(tensor->dtype()) && tensor->numel() <= kMostSizes);
}

/// Runs the operator on tensors that count the elements, to see where each of them goes.
std::optional<Term> move_sizes(std::string_view name, Terms operands) {
  const bool is_list = operands[0].kind == Term::Kind::kList;
  Terms sources = is_list ? operands[0].items : Terms{operands[0]};
  if (!any_of(sources, is_of_sizes) || !all_of(sources, has_known_elements)) return std::nullopt;

  const DType dtype = sources[0].dtype();
  Terms elements;
  for (Term& source : sources) {
    std::vector<Scalar> places;
    for (const Term& element : integers_in(source)) {
      places.emplace_back(int64_t{std::ssize(elements)});
      elements.push_back(element);
    }
    source = Tensor::from(DType::kInt64, source.facts.fixed_sizes().value(), places);
  }
  operands[0] = is_list ? sources : sources[0];
  const Term moved = NodeEmitter::current().call(name, operands);
  if (!has_known_elements(moved)) return std::nullopt;
  return tensor_of_sizes(dtype, moved.tensor()->sizes(),
                         mapped(moved.tensor()->values(),
                                [&](const Scalar& place) { return elements.at(place.integer()); }));
}

/// Rounds toward zero, where that of ints rounds down.
Term truncated_quotient(const Term& a, const Term& b) {
  const Term differ = aten("Int", aten("__xor__", aten("lt", a, 0), aten("lt", b, 0)));
  return floordiv(aten("prim::abs", a), aten("prim::abs", b)) * (1 - 2 * differ);
}

/// What an element-wise operator makes of one int from each operand. A bool is 0 or 1.
using OnSizes = std::function<Term(const Terms&)>;

OnSizes meaning_on_sizes(std::string_view name, const Terms& operands) {
  const auto is = [&](std::initializer_list<std::string_view> names) {
    return contains(names, name);
  };
  using X = const Terms&;
  if (is({"add", "sub", "mul", "neg", "remainder"}))
    return [=](X x) { return NodeEmitter::current().call(name, x); };
  if (is({"eq", "lt", "le", "gt", "ge"})) return [=](X x) { return holds(name, x[0], x[1]); };
  if (is({"abs"})) return [](X x) { return aten("prim::abs", x[0]); };
  if (is({"div"})) return [](X x) { return truncated_quotient(x[0], x[1]); };
  if (is({"minimum", "clamp_max", "logical_and"})) return [](X x) { return least(x[0], x[1]); };
  if (is({"maximum", "clamp_min", "logical_or"})) return [](X x) { return most(x[0], x[1]); };
  if (is({"logical_not"})) return [](X x) { return 1 - x[0]; };
  if (is({"where"})) return [](X x) { return x[0] * x[1] + (1 - x[0]) * x[2]; };
  if (!is({"to"})) return nullptr;
  if (operands[1].is(info(DType::kBool).aten_code)) return [](X x) { return holds("ne", x[0], 0); };
  return [](X x) { return x[0]; };
}

std::optional<Term> map_sizes(std::string_view name, const Terms& operands) {
  const OnSizes apply = meaning_on_sizes(name, operands);
  if (!apply) return std::nullopt;

  // The same operator on ones gives the sizes and the dtype of the result.
  Terms ones;
  Terms numbers;
  for (const Term& operand : operands) {
    if (operand.is_tensor() ? !has_known_elements(operand) : !operand.constant) return std::nullopt;
    ones.push_back(operand.is_tensor()
                       ? full(operand.facts.fixed_sizes().value(), 1, operand.dtype())
                       : operand);
    if (operand.is_tensor() || operand.integer()) numbers.push_back(operand);
  }
  const Term model = NodeEmitter::current().call(name, ones);
  if (!has_known_elements(model)) return std::nullopt;

  // The arithmetic of narrower dtypes would wrap around at sizes that do occur.
  const DType dtype = model.dtype();
  if (dtype != DType::kBool && size_of(dtype) < 4) return std::nullopt;

  const Dims& sizes = model.tensor()->sizes();
  const std::vector<Terms> spread = mapped(numbers, [&](const Term& operand) {
    return operand.is_tensor() ? integers_in(aten("expand", operand, sizes))
                               : Terms(model.tensor()->numel(), operand);
  });
  Terms elements;
  elements.reserve(spread[0].size());
  for (size_t index = 0; index < spread[0].size(); ++index)
    elements.push_back(apply(mapped(spread, [&](const Terms& all) { return all[index]; })));
  return tensor_of_sizes(dtype, sizes, std::move(elements));
}

}  // namespace

Term tensor_of_sizes(DType dtype, const Dims& sizes, Terms elements) {
  if (all_of(elements, [](const Term& element) { return element.integer().has_value(); })) {
    const auto scalar_of = [](const Term& element) { return Scalar(element.integer().value()); };
    return Tensor::from(dtype, sizes, mapped(elements, scalar_of));
  }
  Term tensor(std::move(elements));
  tensor.kind = Term::Kind::kSizes;
  tensor.facts = {dtype, Facts::Sizes(sizes.begin(), sizes.end())};
  return tensor;
}

std::optional<Term> compute_on_sizes(std::string_view name, const Terms& operands) {
  if (contains(kMoves, name)) return move_sizes(name, operands);
  return any_of(operands, is_of_sizes) ? map_sizes(name, operands) : std::nullopt;
}

}  // namespace fuseline::onnx
