#include <algorithm>
#include <cmath>

#include "packing/rounding.h"
#include "target/dot_products.h"

namespace fuseline::backend {
namespace {

constexpr float kLargestValue = 127;

/// The share of the error so far that each rounding tries to make up for.
constexpr float kDiffusion = 0.2F;

/// The greatest magnitude that the positive weights of one 16-bit sum add up to, or the negative.
ByOutput largest_short_sum(const std::vector<ByOutput>& rows) {
  ByOutput largest{};
  for (size_t run = 0; run < rows.size(); run += kBoundedRun) {
    for (const size_t first : {run, run + 2}) {
      ByOutput above{};
      ByOutput below{};
      for (const size_t k : {first, first + 1, first + 4, first + 5}) {
        for (int lane = 0; lane < kOutputsAtOnce; ++lane) {
          above[lane] += std::max(rows[k][lane], 0.0F);
          below[lane] -= std::min(rows[k][lane], 0.0F);
        }
      }
      for (int lane = 0; lane < kOutputsAtOnce; ++lane)
        largest[lane] = std::max(largest[lane], std::max(above[lane], below[lane]));
    }
  }
  return largest;
}

/// The distance between neighbouring values of each output.
ByOutput choose_steps(const std::vector<ByOutput>& rows, const Quantization& request) {
  ByOutput largest{};
  ByOutput poison{};
  for (const ByOutput& row : rows) {
    for (int lane = 0; lane < kOutputsAtOnce; ++lane) {
      largest[lane] = std::max(largest[lane], std::abs(row[lane]));
      poison[lane] += row[lane] * 0;
    }
  }

  // Rounding moves each of the four weights of a sum by less than 1, or by a half without nudges.
  // No weight is clipped, since even a few would cost more than the finer grid gains.
  if (request.is_bounded) largest = largest_short_sum(rows);
  const float top =
      request.is_bounded ? kWeightBound - (request.diffuses ? 3 : 1.25F) : kLargestValue;
  ByOutput steps;
  for (int lane = 0; lane < kOutputsAtOnce; ++lane)
    steps[lane] = std::max(largest[lane] / top, 0x1p-126F) + poison[lane];
  return steps;
}

/// An output whose step is NaN gets zeros.
void divide(std::vector<ByOutput>& rows, const ByOutput& steps) {
  for (ByOutput& row : rows) {
    for (int lane = 0; lane < kOutputsAtOnce; ++lane) {
      const float value = row[lane] / steps[lane];
      row[lane] = value == value ? value : 0;
    }
  }
}

/// Rounds each channel's taps in turn, each by less than 1.
void round_with_diffusion(std::vector<ByOutput>& rows, const Quantization& request) {
  constexpr float kLargestNudge = 0.49F;
  const float diffusion = request.diffuses ? kDiffusion : 0;
  const size_t channels = request.weights.sizes().back();
  ByOutput errors{};
  for (size_t channel = 0; channel < channels; ++channel) {
    for (size_t k = channel; k < rows.size(); k += channels) {
      for (int lane = 0; lane < kOutputsAtOnce; ++lane) {
        const float exact = rows[k][lane];
        const float nudge =
            std::min(std::max(errors[lane] * diffusion, -kLargestNudge), kLargestNudge);
        const float whole = round_to_whole(exact + nudge);
        errors[lane] += exact - whole;
        rows[k][lane] = whole;
      }
    }
  }
}

}  // namespace

ByOutput round_to_8_bits(std::vector<ByOutput>& rows, const Quantization& request) {
  const ByOutput steps = choose_steps(rows, request);
  divide(rows, steps);
  round_with_diffusion(rows, request);
  return steps;
}

}  // namespace fuseline::backend
