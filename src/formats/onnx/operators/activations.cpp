// The activations that have attributes, or that ATen defines in another way.

#include "formats/onnx/translations.h"

namespace fuseline::onnx {
namespace {

/// Above this, the softplus of a float64 is that number itself.
constexpr int kSoftplusThreshold = 40;

Term gelu(Operation& op) { return aten("gelu", op.input(0), op.text("approximate", "none")); }

Term swish(Operation& op) {
  const Term x = op.input(0);
  const double alpha = op.real("alpha", 1);
  return alpha == 1 ? aten("silu", x) : x * aten("sigmoid", x * alpha);
}

Term shrink(Operation& op) {
  const Term x = op.input(0);
  const double bias = op.real("bias", 0);
  const double limit = op.real("lambd", 0.5);
  const Term above = aten("where", aten("gt", x, limit), x - bias, 0);
  return cast(aten("where", aten("lt", x, -limit), x + bias, above), x.dtype());
}

Term dropout(Operation& op) {
  op.ignore("ratio");
  op.ignore("seed");
  op.optional_input(1);
  const Term trains = op.optional_input(2);
  require<Unsupported>(trains.is_none() || integer_in(trains).is(0), "it may be in training mode");
  return Terms{op.input(0), aten("ones_like", op.input(0), DType::kBool)};
}

}  // namespace

void add_activations(Translations& table) {
  const auto add = [&](std::string_view name, const Translations::Body& body) {
    table.add(name, body, Translations::kWidens);
  };
  add("Celu", [](Operation& op) { return aten("celu", op.input(0), op.real("alpha", 1)); });
  add("Elu", [](Operation& op) { return aten("elu", op.input(0), op.real("alpha", 1)); });
  add("Selu", [](Operation& op) {
    return aten("elu", op.input(0), op.real("alpha", 1.67326319), op.real("gamma", 1.05070102));
  });
  add("LeakyRelu",
      [](Operation& op) { return aten("leaky_relu", op.input(0), op.real("alpha", 0.01)); });
  add("PRelu", [](Operation& op) {
    const Term x = op.input(0);
    return aten("where", aten("lt", x, 0), x * op.input(1), x);
  });
  add("ThresholdedRelu", [](Operation& op) {
    return aten("where", aten("gt", op.input(0), op.real("alpha", 1)), op.input(0), 0);
  });
  add("HardSigmoid", [](Operation& op) {
    return aten("clamp", op.input(0) * op.real("alpha", 0.2) + op.real("beta", 0.5), 0, 1);
  });
  add("Softplus",
      [](Operation& op) { return aten("softplus", op.input(0), 1, kSoftplusThreshold); });
  add("Softsign", [](Operation& op) { return op.input(0) / (aten("abs", op.input(0)) + 1); });
  add("Shrink", shrink);
  add("Gelu", gelu);
  add("GeGLU", [](Operation& op) { return gelu(op) * op.input(1); });
  add("Swish", swish);
  add("SwiGLU", [](Operation& op) { return swish(op) * op.input(1); });
  table.add("Dropout", dropout);
}

}  // namespace fuseline::onnx
