// The gradients of activations, softmax and dropout.

#include <numbers>

#include "ops/families/gradients/gradients.h"

namespace fuseline::ops {
namespace {

using enum ScalarOp;
using std::numbers::inv_sqrtpi;
using std::numbers::sqrt2;

Sym gelu_gradient(const Sym& grad, const Sym& x, const std::string& approximate) {
  if (approximate == "none") {
    const Sym density = exp(x * x * -0.5) * (inv_sqrtpi / sqrt2);
    return grad * (0.5 * (1 + erf(x * (sqrt2 / 2))) + x * density);
  }
  require(approximate == "tanh", "the approximation must be 'none' or 'tanh'");
  constexpr double kCubic = 0.044715;
  const Sym curve = tanh(sqrt2 * inv_sqrtpi * (x + kCubic * (x * x * x)));
  const Sym slope = sqrt2 * inv_sqrtpi * (1 + 3 * kCubic * (x * x));
  return grad * (0.5 * (1 + curve) + x * 0.5 * (1 - curve * curve) * slope);
}

Sym elu_gradient(const Sym& grad, const Coefficient& alpha, const Coefficient& scale,
                 const Coefficient& input_scale, bool is_result, const Sym& x) {
  const Sym depth = alpha * scale;
  const Sym height = is_result ? x + depth : depth * exp(x * input_scale);
  return grad * where(x <= 0, input_scale * height, scale);
}

Sym mish(const Sym& grad, const Sym& x) {
  const Sym gate = tanh(log1p(exp(x)));
  return grad * (gate + x * sigmoid(x) * (1 - gate * gate));
}

Sym glu_gradient(const Sym& grad, const Sym& x, int64_t dim) {
  const IntExpr half = floor_div(x.size(dim), 2);
  require(decide_equal(half * 2, x.size(dim)), "the dimension must have an even size");
  const Sym value = x.narrow(dim, 0, half).widened();
  const Sym gate = sigmoid(x.narrow(dim, half, half).widened());
  const Sym first = incoming(grad, value.sizes()) * gate;
  return concatenate({first, first * value * (1 - gate)}, x.wrap(dim)).to(x.dtype()).contiguous();
}

Arg prelu_gradient(const Sym& grad, const Sym& x, const Sym& weight) {
  const Sym wide = incoming(grad, x.sizes());
  const Sym is_positive = x.widened() > 0;
  return Arg::tuple({where(is_positive, wide, wide * weight.widened()).to(x.dtype()),
                     where(is_positive, 0, wide * x.widened()).to(x.dtype())});
}

Sym softmax_gradient(const Sym& grad, const Sym& result, int64_t dim, DType dtype) {
  const Sym wide = incoming(grad, result.sizes());
  const Sym weights = result.widened();
  const Sym mean = reduce(kAdd, wide * weights, {result.wrap(dim)});
  return (weights * (wide - mean)).to(dtype).contiguous();
}

Sym log_softmax_gradient(const Sym& grad, const Sym& result, int64_t dim, DType dtype) {
  const Sym wide = incoming(grad, result.sizes());
  const Sym total = reduce(kAdd, wide, {result.wrap(dim)});
  return (wide - exp(result.widened()) * total).to(dtype).contiguous();
}

/// The schemas `NAME_backward(Tensor grad_output, ARGUMENTS) -> Tensor`.
std::string backward_schema(std::string_view name, std::string_view arguments = "Tensor self") {
  return fmt::format("aten::{}_backward(Tensor grad_output, {}) -> Tensor ", name, arguments);
}

void add_smooth(Table& table) {
  table.pointwise(backward_schema("sigmoid", "Tensor output"), kOnlyFloat,
                  [](const Sym& grad, const Sym& y) { return grad * (1 - y) * y; });
  table.pointwise(backward_schema("tanh", "Tensor output"), kOnlyFloat,
                  [](const Sym& grad, const Sym& y) { return grad * (1 - y * y); });
  table.pointwise(backward_schema("silu"), kOnlyFloat, [](const Sym& grad, const Sym& x) {
    return grad * sigmoid(x) * (1 + x * (1 - sigmoid(x)));
  });
  table.pointwise(backward_schema("mish"), kOnlyFloat, mish);
  table.pointwise(backward_schema("gelu", "Tensor self, *, str approximate='none'"), kOnlyFloat,
                  gelu_gradient);
  table.pointwise(backward_schema("elu",
                                  "Scalar alpha, Scalar scale, Scalar input_scale, bool is_result, "
                                  "Tensor self_or_result"),
                  kOnlyFloat, elu_gradient);
  table.pointwise(backward_schema("log_sigmoid", "Tensor self, Tensor buffer"), kOnlyFloat,
                  [](const Sym& grad, const Sym& x) { return grad * sigmoid(-x); });
  table.pointwise(
      backward_schema("softplus", "Tensor self, Scalar beta, Scalar threshold"), kOnlyFloat,
      [](const Sym& grad, const Sym& x, const Coefficient& beta, const Coefficient& threshold) {
        return where(x * beta > threshold, grad, grad * sigmoid(x * beta));
      });
  table.add(backward_schema("glu", "Tensor self, int dim"), glu_gradient);
}

void add_piecewise(Table& table) {
  table.pointwise(backward_schema("threshold", "Tensor self, Scalar threshold"),
                  kNotBool | kReversed,
                  [](const Sym& grad, const Sym& x, const Coefficient& threshold) {
                    return where(x <= threshold, 0, grad);
                  });
  table.pointwise(
      backward_schema("leaky_relu", "Tensor self, Scalar negative_slope, bool self_is_result"),
      kOnlyFloat | kReversed,
      [](const Sym& grad, const Sym& x, const Coefficient& slope, bool is_result) {
        require(!is_result || !slope.literal() || slope.literal()->real() >= 0,
                "a negative slope hides the input's sign from the result");
        return where(x > 0, grad, grad * slope);
      });
  table.pointwise(backward_schema("hardtanh", "Tensor self, Scalar min_val, Scalar max_val"),
                  kOnlyFloat,
                  [](const Sym& grad, const Sym& x, const Coefficient& low,
                     const Coefficient& high) { return where((x <= low) | (x >= high), 0, grad); });
  table.pointwise(backward_schema("hardsigmoid"), kOnlyFloat, [](const Sym& grad, const Sym& x) {
    return where(abs(x) < 3, grad * (1.0F / 6), 0);  // Eager's sixth is a float32 in every dtype.
  });
  table.pointwise(backward_schema("hardswish"), kOnlyFloat, [](const Sym& grad, const Sym& x) {
    return where(x <= -3, 0, where(x < 3, grad * (x / 3 + 0.5), grad));
  });
  table.pointwise(
      backward_schema("softshrink", "Tensor self, Scalar lambd") +
          "aten::hardshrink_backward(Tensor grad_out, Tensor self, Scalar lambd) -> Tensor",
      kOnlyFloat, [](const Sym& grad, const Sym& x, const Sym& limit) {
        return where(abs(x) <= limit, 0, grad);
      });
  table.add(
      "aten::_prelu_kernel_backward(Tensor grad_output, Tensor self, Tensor weight) -> "
      "(Tensor, Tensor)",
      prelu_gradient);
}

}  // namespace

void add_activation_gradients(Table& table) {
  add_smooth(table);
  add_piecewise(table);

  constexpr std::string_view kOfSoftmax =
      "aten::_{0}_backward_data(Tensor grad_output, Tensor output, int dim, "
      "ScalarType input_dtype) -> Tensor";
  table.add(for_each_name("softmax", kOfSoftmax), softmax_gradient);
  table.add(for_each_name("log_softmax", kOfSoftmax), log_softmax_gradient);
  table.pointwise(backward_schema("native_dropout", "Tensor mask, float scale"), kFloat,
                  [](const Sym& grad, const Condition& kept, const Coefficient& scale) {
                    return grad * where(kept, scale, 0);
                  });
}

}  // namespace fuseline::ops
