#include "loops/winograd.h"

#include <array>
#include <cmath>
#include <numbers>

namespace fuseline::loops {
namespace {

using enum ScalarOp;

constexpr size_t kNone = SIZE_MAX;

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

double evaluate(const std::vector<double>& coefficients, double y) {
  double sum = 0;
  for (auto coefficient = coefficients.rbegin(); coefficient != coefficients.rend(); ++coefficient)
    sum = sum * y + *coefficient;
  return sum;
}

void mix(const std::array<float, 3>& factors, const float* __restrict from, int64_t stride,
         int64_t count, float* __restrict to) {
  for (int64_t index = 0; index < count; ++index) {
    to[index] = factors[0] * from[index] + factors[1] * from[stride + index] +
                factors[2] * from[2 * stride + index];
  }
}

}  // namespace

const Winograd& Winograd::with_outputs(int outputs) {
  static const Winograd two({1});
  // These points give about half the error of ±1 and ±2.
  static const Winograd four({std::numbers::sqrt2, std::numbers::sqrt2 / 2});
  return outputs == 2 ? two : four;
}

std::vector<double> Winograd::vanishing(size_t skipped) const {
  std::vector<double> coefficients{1};
  for (size_t pair = 0; pair < pairs_.size(); ++pair) {
    if (pair == skipped) continue;
    coefficients.insert(coefficients.begin(), 0);
    for (size_t index = 0; index + 1 < coefficients.size(); ++index)
      coefficients[index] -= pairs_[pair] * pairs_[pair] * coefficients[index + 1];
  }
  // The squares are exact, which the rounded roots do not show.
  for (double& coefficient : coefficients) coefficient = static_cast<float>(coefficient);
  return coefficients;
}

void Winograd::transform_taps(const float* from, int64_t from_stride, int64_t count, float* to,
                              int64_t to_stride) const {
  // The powers of each point, over the product of its distances from the other points.
  std::vector<std::array<float, 3>> rows{{static_cast<float>(1 / vanishing(kNone)[0]), 0, 0}};
  for (size_t pair = 0; pair < pairs_.size(); ++pair) {
    const double square = pairs_[pair] * pairs_[pair];
    const double scale = 1 / (2 * square * evaluate(vanishing(pair), square));
    for (const double point : {pairs_[pair], -pairs_[pair]}) {
      rows.push_back({static_cast<float>(scale), static_cast<float>(scale * point),
                      static_cast<float>(scale * square)});
    }
  }
  rows.push_back({0, 0, 1});

  constexpr int64_t kRun = 512;
  float half[3 * kRun];
  for (int64_t start = 0; start < count; start += kRun) {
    const int64_t length = std::min(kRun, count - start);
    for (int row = 0; row < side(); ++row) {
      for (int tap = 0; tap < 3; ++tap)
        mix(rows[row], from + tap * from_stride + start, 3 * from_stride, length,
            half + tap * kRun);
      for (int column = 0; column < side(); ++column)
        mix(rows[column], half, kRun, length, to + (row * side() + column) * to_stride + start);
    }
  }
}

std::vector<Register> Winograd::transform_inputs(KernelBuilder& builder,
                                                 const std::vector<Register>& inputs) const {
  std::vector<Register> values{combine(builder, vanishing(kNone), inputs, 0)};
  for (size_t pair = 0; pair < pairs_.size(); ++pair) {
    const Register odd = combine(builder, vanishing(pair), inputs, 1);
    const Register even = combine(builder, vanishing(pair), inputs, 2);
    values.push_back(add_multiple(builder, pairs_[pair], odd, even));
    values.push_back(add_multiple(builder, -pairs_[pair], odd, even));
  }
  values.push_back(combine(builder, vanishing(kNone), inputs, 1));
  return values;
}

std::vector<Register> Winograd::transform_products(KernelBuilder& builder,
                                                   const std::vector<Register>& products) const {
  std::vector<std::optional<Register>> sums(outputs());
  sums.front() = products.front();
  sums.back() = products.back();
  for (size_t pair = 0; pair < pairs_.size(); ++pair) {
    const std::vector<Register> both{products[1 + 2 * pair], products[2 + 2 * pair]};
    const Register halves[] = {builder.apply(kAdd, both), builder.apply(kSub, both)};
    for (int output = 0; output < outputs(); ++output) {
      const double power = std::pow(pairs_[pair], output);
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

}  // namespace fuseline::loops
