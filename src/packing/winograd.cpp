#include "packing/winograd.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>

namespace fuseline::backend {
namespace {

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

std::vector<double> Winograd::vanishing(std::optional<size_t> skipped) const {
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
  std::vector<std::array<float, 3>> rows{{static_cast<float>(1 / vanishing()[0]), 0, 0}};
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

}  // namespace fuseline::backend
