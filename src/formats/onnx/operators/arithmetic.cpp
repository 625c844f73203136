// Arithmetic, comparisons, logic, mathematical functions and casts.

#include "formats/onnx/tensors.h"
#include "formats/onnx/translations.h"

namespace fuseline::onnx {
namespace {

/// ONNX's name and ATen's, of operators that mean the same.
using Synonym = std::pair<std::string_view, std::string_view>;

// clang-format off
constexpr Synonym kUnary[] = {
    {"Abs", "abs"}, {"Acos", "acos"}, {"Acosh", "acosh"}, {"Asin", "asin"}, {"Asinh", "asinh"},
    {"Atan", "atan"}, {"Atanh", "atanh"}, {"BitwiseNot", "bitwise_not"}, {"Ceil", "ceil"},
    {"Cos", "cos"}, {"Cosh", "cosh"}, {"Exp", "exp"}, {"Expm1", "expm1"}, {"Floor", "floor"},
    {"HardSwish", "hardswish"}, {"IsNaN", "isnan"}, {"Log", "log"}, {"Log1p", "log1p"},
    {"Mish", "mish"}, {"Neg", "neg"}, {"Not", "logical_not"}, {"Reciprocal", "reciprocal"},
    {"Relu", "relu"}, {"Round", "round"}, {"Sigmoid", "sigmoid"}, {"Sin", "sin"}, {"Sinh", "sinh"},
    {"Sqrt", "sqrt"}, {"Tan", "tan"}, {"Tanh", "tanh"},
};
constexpr Synonym kBinary[] = {
    {"Add", "add"}, {"And", "logical_and"}, {"BitwiseAnd", "bitwise_and"},
    {"BitwiseOr", "bitwise_or"}, {"BitwiseXor", "bitwise_xor"}, {"Equal", "eq"}, {"Greater", "gt"},
    {"GreaterOrEqual", "ge"}, {"Less", "lt"}, {"LessOrEqual", "le"}, {"Mul", "mul"},
    {"Or", "logical_or"}, {"Sub", "sub"}, {"Xor", "logical_xor"},
};
// clang-format on

/// Kernels make more of a float that is a number than of a tensor that holds it.
Term apply_binary(std::string_view name, const Term& a, const Term& b) {
  return aten(name, a, is_floating(b.dtype()) ? as_literal(b) : b);
}

Term fold_inputs(std::string_view name, Operation& op) {
  Term result = op.input(0);
  for (const Term& next : op.inputs(1)) result = aten(name, result, next);
  return result;
}

Term divide(Operation& op) {
  const Term a = op.input(0);
  const Term b = op.input(1);
  return is_floating(a.dtype()) ? apply_binary("div", a, b) : aten("div", a, b, "trunc");
}

Term power(Operation& op) {
  const Term base = op.input(0);
  const Term exponent = op.input(1);
  if (is_floating(base.dtype())) return cast(aten("pow", base, as_literal(exponent)), base.dtype());
  const DType wide = is_floating(exponent.dtype()) ? DType::kFloat64 : DType::kInt64;
  return cast(aten("pow", cast(base, wide), cast(exponent, wide)), base.dtype());
}

/// The exporters of PyTorch put a 0 in place of a softmax's NaN, which attention knows as a number.
Term where(Operation& op) {
  const Term otherwise = op.input(2);
  const Term chosen = op.input(1);
  const bool is_single = chosen.tensor() && chosen.tensor()->numel() == 1 &&
                         is_floating(chosen.dtype()) && otherwise.facts.sizes &&
                         chosen.rank() <= otherwise.rank();
  return aten("where", op.input(0), is_single ? as_literal(reshape(chosen, {})) : chosen,
              otherwise);
}

Term clip(Operation& op) {
  const auto bound = [&](std::string_view name, size_t index) {
    return op.has(name) ? Term(op.real(name, 0)) : as_literal(op.optional_input(index));
  };
  Term x = op.input(0);
  if (const Term low = bound("min", 1); !low.is_none()) x = aten("clamp_min", x, low);
  if (const Term high = bound("max", 2); !high.is_none()) x = aten("clamp_max", x, high);
  return x;
}

Term is_infinite(Operation& op) {
  const Term x = op.input(0);
  const bool finds_negative = op.flag("detect_negative", true);
  if (op.flag("detect_positive", true)) return aten(finds_negative ? "isinf" : "isposinf", x);
  return finds_negative ? aten("isneginf", x) : aten("zeros_like", x, DType::kBool);
}

Term convert(Operation& op, DType dtype) {
  // These two are for floats of 8 bits.
  op.ignore("saturate");
  op.ignore("round_mode");
  return cast(op.input(0), dtype);
}

}  // namespace

void add_arithmetic(Translations& table) {
  for (const Synonym& names : kUnary)
    table.add(names.first, [&](Operation& op) { return aten(names.second, op.input(0)); });
  for (const Synonym& names : kBinary) {
    table.add(names.first,
              [&](Operation& op) { return apply_binary(names.second, op.input(0), op.input(1)); });
  }
  table.add("Div", divide);
  table.add("Pow", power);
  table.add("Mod", [](Operation& op) {
    return aten(op.flag("fmod") ? "fmod" : "remainder", op.input(0), op.input(1));
  });
  table.add("BitShift", [](Operation& op) {
    const bool is_left = op.choice("direction", {"LEFT", "RIGHT"}) == 0;
    return aten(is_left ? "bitwise_left_shift" : "bitwise_right_shift", op.input(0), op.input(1));
  });
  table.add("Erf",
            [](Operation& op) { return cast(aten("erf", op.input(0)), op.input(0).dtype()); });
  table.add("Sign", [](Operation& op) {
    const Term x = op.input(0);
    return aten("where", aten("isnan", x), x, aten("sign", x));
  });

  table.add("Max", [](Operation& op) { return fold_inputs("maximum", op); });
  table.add("Min", [](Operation& op) { return fold_inputs("minimum", op); });
  table.add("Sum", [](Operation& op) { return fold_inputs("add", op); }, Translations::kWidens);
  table.add(
      "Mean",
      [](Operation& op) { return fold_inputs("add", op) / int64_t{std::ssize(op.inputs())}; },
      Translations::kWidens);

  table.add("Clip", clip);
  table.add("IsInf", is_infinite);
  table.add("Where", where);
  table.add("Cast", [](Operation& op) { return convert(op, dtype_of_code(op.integer("to"))); });
  table.add("CastLike", [](Operation& op) { return convert(op, op.input(1).dtype()); });
}

}  // namespace fuseline::onnx
