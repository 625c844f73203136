// The activation functions of neural networks.

#include <numbers>

#include "ops/compose.h"
#include "ops/families/checks.h"

namespace fuseline::ops {
namespace {

using std::numbers::inv_sqrtpi;
using std::numbers::sqrt2;

constexpr double kSeluAlpha = 1.6732632423543772;
constexpr double kSeluScale = 1.0507009873554805;

Sym elu(const Sym& x, const Coefficient& alpha, const Coefficient& scale,
        const Coefficient& input_scale) {
  const Sym negative = scaled(expm1(scaled(x, input_scale)), scaled(alpha, scale));
  return where(x < 0, negative, scaled(x, scale));
}

Sym celu(const Sym& x, const Coefficient& alpha) {
  require(!is_literal(alpha, 0), "alpha cannot be 0");
  Sym divisor = alpha;
  if (!alpha.literal()) divisor = checked(alpha, equal(alpha, 0), "alpha cannot be 0");
  return elu(x, alpha, {x.like(1)}, {1 / divisor});
}

Sym gelu(const Sym& x, const std::string& approximate) {
  if (approximate == "none") return x * 0.5 * (1 + erf(x * (sqrt2 / 2)));
  require(approximate == "tanh", "the approximation must be 'none' or 'tanh'");
  return x * 0.5 * (1 + tanh(sqrt2 * inv_sqrtpi * (x + 0.044715 * (x * x * x))));
}

Sym softplus(const Sym& x, const Coefficient& beta, const Coefficient& threshold) {
  return where(x * beta > threshold, x, log1p(exp(x * beta)) / beta);
}

Sym glu(const Sym& x, int64_t dim) {
  const IntExpr half = floor_div(x.size(dim), 2);
  require(is_floating(x.dtype()) && decide_equal(half * 2, x.size(dim)),
          "it needs a floating-point tensor whose dimension has an even size");
  return (x.narrow(dim, 0, half).widened() * sigmoid(x.narrow(dim, half, half).widened()))
      .to(x.dtype());
}

Sym prelu(const Sym& x, const Sym& weight) {
  require(is_floating(x.dtype()) && weight.dtype() == x.dtype() && weight.rank() <= 1,
          "it needs floating-point tensors of one dtype, and a weight of at most one dimension");
  Shape sizes(x.rank(), 1);
  if (x.rank() > 1 && weight.layout().numel() != 1) sizes[1] = x.size(1);
  require(decide_equal(product(sizes), weight.layout().numel()), "it needs a weight per channel");
  const Sym wide = x.widened();
  return where(wide > 0, wide, wide * weight.reshape(sizes).widened()).to(x.dtype());
}

}  // namespace

void add_activations(Table& table) {
  table.pointwise(unary("relu"), kNotBool, [](const Sym& x) { return larger(0, x); });
  table.pointwise(unary("relu6"), kNotBool, [](const Sym& x) { return clamp(x, 0, 6); });
  table.pointwise(unary("sigmoid special_expit"), kFloat, sigmoid);
  table.pointwise(unary("silu"), kOnlyFloat, [](const Sym& x) { return x * sigmoid(x); });
  table.pointwise(unary("mish"), kOnlyFloat, [](const Sym& x) { return x * tanh(log1p(exp(x))); });
  table.pointwise(unary("log_sigmoid"), kOnlyFloat | kRowMajor,
                  [](const Sym& x) { return smaller(0, x) - log1p(exp(-abs(x))); });
  table.pointwise(unary("hardsigmoid"), kOnlyFloat,
                  [](const Sym& x) { return clamp(x + 3, 0, 6) / 6; });
  table.pointwise(unary("hardswish"), kOnlyFloat,
                  [](const Sym& x) { return x * clamp(x + 3, 0, 6) / 6; });
  table.pointwise("aten::gelu(Tensor self, *, str approximate='none') -> Tensor", kOnlyFloat, gelu);

  table.pointwise(
      "aten::elu(Tensor self, Scalar alpha=1, Scalar scale=1, Scalar input_scale=1) -> Tensor",
      kOnlyFloat, elu);
  table.pointwise(unary("selu"), kOnlyFloat, [](const Sym& x) {
    return elu(x, {x.like(kSeluAlpha)}, {x.like(kSeluScale)}, {x.like(1)});
  });
  table.pointwise("aten::celu(Tensor self, Scalar alpha=1.) -> Tensor", kOnlyFloat, celu);
  table.pointwise(
      "aten::leaky_relu(Tensor self, Scalar negative_slope=0.01) -> Tensor", kOnlyFloat,
      [](const Sym& x, const Coefficient& slope) { return where(x > 0, x, x * slope); });
  table.pointwise("aten::hardtanh(Tensor self, Scalar min_val=-1, Scalar max_val=1) -> Tensor",
                  kNotBool | kLimits,
                  [](const Sym& x, const Coefficient& low, const Coefficient& high) {
                    return clamp(x, low, high);
                  });
  table.pointwise("aten::softplus(Tensor self, Scalar beta=1, Scalar threshold=20) -> Tensor",
                  kOnlyFloat, softplus);
  table.pointwise("aten::threshold(Tensor self, Scalar threshold, Scalar value) -> Tensor",
                  kNotBool,
                  [](const Sym& x, const Coefficient& threshold, const Coefficient& value,
                     const Invocation& call) {
                    return where(x <= threshold, fitting(value, call.promoted), x);
                  });
  table.pointwise("aten::hardshrink(Tensor self, Scalar lambd=0.5) -> Tensor", kOnlyFloat | kLimits,
                  [](const Sym& x, const Coefficient& limit, const Invocation& call) {
                    return where(abs(x) <= limit.to(call.promoted).widened(), 0, x);
                  });
  table.pointwise("aten::softshrink(Tensor self, Scalar lambd=0.5) -> Tensor", kOnlyFloat,
                  [](const Sym& x, const Coefficient& given, const Invocation& call) {
                    const Sym limit =
                        within(given, 0, largest_finite(call.promoted),
                               "the limit cannot be negative, or too large for the dtype");
                    return where(abs(x) <= limit, x * 0, x - copysign(limit, x));
                  });

  table.add("aten::glu(Tensor self, int dim=-1) -> Tensor", glu);
  table.add("aten::prelu(Tensor self, Tensor weight) -> Tensor", prelu);
  table.pointwise("aten::_prelu_kernel(Tensor self, Tensor weight) -> Tensor",
                  kOnlyFloat | kOneType,
                  [](const Sym& x, const Sym& slope) { return where(x > 0, x, x * slope); });
  table.add("aten::log_sigmoid_forward(Tensor self) -> (Tensor output, Tensor buffer)",
            [](const Sym& x) {
              const Sym result = aten("log_sigmoid", x);
              return Arg::tuple({result, exp(-abs(x.widened())).copy(x.dtype(), result.layout())});
            });
}

}  // namespace fuseline::ops
