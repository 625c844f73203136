#include "schedules/butterflies.h"

#include "ops/roots_of_unity.h"

namespace fuseline::backend {

using Number = Butterflies::Number;

Number Butterflies::add(const Number& a, const Number& b) const {
  return {builder_.apply(ScalarOp::kAdd, {a.real, b.real}),
          builder_.apply(ScalarOp::kAdd, {a.imag, b.imag})};
}

Number Butterflies::subtract(const Number& a, const Number& b) const {
  return {builder_.apply(ScalarOp::kSub, {a.real, b.real}),
          builder_.apply(ScalarOp::kSub, {a.imag, b.imag})};
}

Number Butterflies::multiply(const Number& a, const Number& b) const {
  using enum ScalarOp;
  const Register lost = builder_.apply(kNeg, {builder_.apply(kMul, {a.imag, b.imag})});
  return {builder_.apply(kFma, {a.real, b.real, lost}),
          builder_.apply(kFma, {a.real, b.imag, builder_.apply(kMul, {a.imag, b.real})})};
}

Number Butterflies::conjugate(const Number& a) const {
  return {a.real, builder_.apply(ScalarOp::kNeg, {a.imag})};
}

Number Butterflies::add_turned(const Number& a, const Number& b, int sign) const {
  using enum ScalarOp;
  return {builder_.apply(sign > 0 ? kSub : kAdd, {a.real, b.imag}),
          builder_.apply(sign > 0 ? kAdd : kSub, {a.imag, b.real})};
}

Number Butterflies::add_scaled(const Number& sum, const Number& a, double factor) const {
  const Register scale = literal(factor);
  return {builder_.apply(ScalarOp::kFma, {a.real, scale, sum.real}),
          builder_.apply(ScalarOp::kFma, {a.imag, scale, sum.imag})};
}

std::vector<Number> Butterflies::transform(const std::vector<Number>& inputs) const {
  if (inputs.size() == 1) return inputs;
  return inputs.size() % 2 == 0 ? transform_by_halves(inputs) : transform_odd(inputs);
}

std::vector<Number> Butterflies::transform_by_halves(const std::vector<Number>& inputs) const {
  const auto length = std::ssize(inputs);
  std::vector<Number> halves[2];
  for (int64_t index = 0; index < length; ++index) halves[index % 2].push_back(inputs[index]);
  const std::vector<Number> even = transform(halves[0]);
  const std::vector<Number> odd = transform(halves[1]);

  std::vector<Number> outputs(length);
  for (int64_t k = 0; k < length / 2; ++k) {
    const Complex root = root_of_unity(sign_ * k, length);
    const bool is_quarter = 4 * k == length;
    const Number turned = k == 0 || is_quarter
                              ? odd[k]
                              : multiply(odd[k], {literal(root.real()), literal(root.imag())});
    outputs[k] = is_quarter ? add_turned(even[k], turned, sign_) : add(even[k], turned);
    outputs[k + length / 2] =
        is_quarter ? add_turned(even[k], turned, -sign_) : subtract(even[k], turned);
  }
  return outputs;
}

/// Inputs `j` and `length - j` meet equal cosines and opposite sines, and so do the outputs.
std::vector<Number> Butterflies::transform_odd(const std::vector<Number>& inputs) const {
  const auto length = std::ssize(inputs);
  std::vector<Number> outputs(length, inputs[0]);
  std::vector<Number> sums;
  std::vector<Number> differences;
  for (int64_t j = 1; 2 * j < length; ++j) {
    sums.push_back(add(inputs[j], inputs[length - j]));
    differences.push_back(subtract(inputs[j], inputs[length - j]));
    outputs[0] = add(outputs[0], sums.back());
  }
  for (int64_t k = 1; 2 * k < length; ++k) {
    Number cosines = inputs[0];
    Number sines{literal(-0.0), literal(-0.0)};
    for (int64_t j = 1; 2 * j < length; ++j) {
      const Complex root = root_of_unity(sign_ * j * k, length);
      cosines = add_scaled(cosines, sums[j - 1], root.real());
      sines = add_scaled(sines, differences[j - 1], root.imag());
    }
    outputs[k] = add_turned(cosines, sines, 1);
    outputs[length - k] = add_turned(cosines, sines, -1);
  }
  return outputs;
}

}  // namespace fuseline::backend
