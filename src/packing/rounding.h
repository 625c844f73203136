#pragma once

// Rounds the weights of several outputs side by side, so that each loop over those becomes a few
// vectors. `rows` has an item for each step along K, and is left with whole numbers.

#include <array>
#include <vector>

#include "packing/quantizer.h"

namespace fuseline::backend {

inline constexpr int kOutputsAtOnce = 16;
using ByOutput = std::array<float, kOutputsAtOnce>;

/// Halves go to the even neighbour. It holds below 2^22.
inline float round_to_whole(float value) {
  constexpr float kRounder = 0x1.8p23F;
  return value + kRounder - kRounder;
}

// These return what a whole number stands for, which is NaN if a weight is not finite.

ByOutput round_to_8_bits(std::vector<ByOutput>& rows, const Quantization& request);

/// Each number counts times the whole number in `scales` for its group.
ByOutput round_to_4_bits(std::vector<ByOutput>& rows, std::vector<ByOutput>& scales);

}  // namespace fuseline::backend
