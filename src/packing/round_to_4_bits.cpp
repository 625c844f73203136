#include <algorithm>
#include <cmath>
#include <cstdint>
#include <span>

#include "ops/primitive.h"
#include "packing/rounding.h"

namespace fuseline::backend {
namespace {

using NibbleGroup = std::span<ByOutput>;

/// Keeps a reciprocal finite.
constexpr float kLeastStep = 0x1p-120F;

/// A NaN becomes the lowest level.
float nearest_level(float value) {
  constexpr float kLowest = -kNibbleZero;
  constexpr float kHighest = kNibbleZero - 1;
  return round_to_whole(std::min(kHighest, std::max(kLowest, value)));
}

/// The weight of the greatest magnitude.
ByOutput extremes_of(NibbleGroup group) {
  ByOutput low{};
  ByOutput high{};
  for (const ByOutput& row : group) {
    for (int lane = 0; lane < kOutputsAtOnce; ++lane) {
      low[lane] = std::min(low[lane], row[lane]);
      high[lane] = std::max(high[lane], row[lane]);
    }
  }
  for (int lane = 0; lane < kOutputsAtOnce; ++lane)
    high[lane] = high[lane] > -low[lane] ? std::max(high[lane], kLeastStep)
                                         : std::min(low[lane], -kLeastStep);
  return high;
}

/// The distance between a group's levels. Its sign puts the extreme weight on the side that has one
/// level more. Of a few ways to assign the levels, this takes the least-squares fit of the best.
ByOutput choose_group_steps(NibbleGroup group) {
  const ByOutput extremes = extremes_of(group);
  ByOutput steps{};
  ByOutput best_gains{};
  for (const float reach : {-8.0F, -8.7F}) {
    ByOutput inverses;
    for (int lane = 0; lane < kOutputsAtOnce; ++lane) inverses[lane] = 1 / extremes[lane];
    ByOutput products{};
    ByOutput squares{};
    for (const ByOutput& row : group) {
      for (int lane = 0; lane < kOutputsAtOnce; ++lane) {
        const float share = row[lane] * inverses[lane];
        const float level = nearest_level(share * reach);
        products[lane] += level * share;
        squares[lane] += level * level;
      }
    }
    for (int lane = 0; lane < kOutputsAtOnce; ++lane) {
      const float fit = products[lane] / std::max(squares[lane], 1.0F);
      const float gain = fit * products[lane];
      steps[lane] = gain < best_gains[lane] ? steps[lane] : fit * extremes[lane];
      best_gains[lane] = std::max(gain, best_gains[lane]);
    }
  }
  return steps;
}

}  // namespace

ByOutput round_to_4_bits(std::vector<ByOutput>& rows, std::vector<ByOutput>& scales) {
  const auto group_at = [&](size_t index) {
    return NibbleGroup(rows).subspan(index * kNibbleGroup, kNibbleGroup);
  };

  // No sum of activations of 127, times these scales and the lowest level, overflows an int32.
  const auto top =
      static_cast<float>(std::min<size_t>(127, INT32_MAX / (127 * kNibbleZero) / rows.size()));
  ByOutput units{};
  ByOutput poison{};
  for (size_t index = 0; index < scales.size(); ++index) {
    scales[index] = choose_group_steps(group_at(index));
    for (int lane = 0; lane < kOutputsAtOnce; ++lane) {
      units[lane] = std::max({units[lane], std::abs(scales[index][lane]) / top, kLeastStep});
      poison[lane] += scales[index][lane] * 0;
    }
  }

  for (size_t index = 0; index < scales.size(); ++index) {
    ByOutput inverses;
    for (int lane = 0; lane < kOutputsAtOnce; ++lane) {
      float& scale = scales[index][lane];
      scale = std::isnan(poison[lane]) ? 0 : round_to_whole(scale / units[lane]);
      inverses[lane] = scale == 0 ? 0 : 1 / (scale * units[lane]);
    }
    for (ByOutput& row : group_at(index)) {
      for (int lane = 0; lane < kOutputsAtOnce; ++lane)
        row[lane] = nearest_level(row[lane] * inverses[lane]);
    }
  }
  for (int lane = 0; lane < kOutputsAtOnce; ++lane) units[lane] += poison[lane];
  return units;
}

}  // namespace fuseline::backend
