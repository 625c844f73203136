#include "schedules/winograd_transforms.h"

#include <cmath>

namespace fuseline::backend {
namespace {

using enum ScalarOp;

/// `factor * x + sum`.
Register add_multiple(KernelBuilder& builder, double factor, const Register& x,
                      const Register& sum) {
  if (std::abs(factor) == 1) return builder.apply(factor > 0 ? kAdd : kSub, {sum, x});
  return builder.apply(kFma, {builder.literal(Scalar(factor).to(x.dtype)), x, sum});
}

/// Every second of `values` from `first` on, times `coefficients`, of which the last is 1.
Register combine(KernelBuilder& builder, const std::vector<double>& coefficients,
                 const std::vector<Register>& values, size_t first) {
  Register sum = values[first + 2 * (coefficients.size() - 1)];
  for (size_t index = 0; index + 1 < coefficients.size(); ++index)
    sum = add_multiple(builder, coefficients[index], values[first + 2 * index], sum);
  return sum;
}

}  // namespace

std::vector<Register> transform_inputs(KernelBuilder& builder, const Winograd& method,
                                       const std::vector<Register>& inputs) {
  std::vector<Register> values{combine(builder, method.vanishing(), inputs, 0)};
  for (size_t pair = 0; pair < method.pairs().size(); ++pair) {
    const Register odd = combine(builder, method.vanishing(pair), inputs, 1);
    const Register even = combine(builder, method.vanishing(pair), inputs, 2);
    values.push_back(add_multiple(builder, method.pairs()[pair], odd, even));
    values.push_back(add_multiple(builder, -method.pairs()[pair], odd, even));
  }
  values.push_back(combine(builder, method.vanishing(), inputs, 1));
  return values;
}

std::vector<Register> transform_products(KernelBuilder& builder, const Winograd& method,
                                         const std::vector<Register>& products) {
  std::vector<std::optional<Register>> sums(method.outputs());
  sums.front() = products.front();
  sums.back() = products.back();
  for (size_t pair = 0; pair < method.pairs().size(); ++pair) {
    const std::vector<Register> both{products[1 + 2 * pair], products[2 + 2 * pair]};
    const Register halves[] = {builder.apply(kAdd, both), builder.apply(kSub, both)};
    for (int output = 0; output < method.outputs(); ++output) {
      const double power = std::pow(method.pairs()[pair], output);
      const Register& half = halves[output % 2];
      std::optional<Register>& sum = sums[output];
      sum = sum ? add_multiple(builder, power, half, *sum)
                : builder.apply(kMul, {builder.literal(Scalar(power).to(half.dtype)), half});
    }
  }
  std::vector<Register> results;
  results.reserve(sums.size());
  for (const std::optional<Register>& sum : sums) results.push_back(sum.value());
  return results;
}

}  // namespace fuseline::backend
