#pragma once

#include "ops/compose.h"

namespace fuseline::ops {

/// ATen's numbers for a loss's `reduction`.
enum LossReduction : uint8_t { kEachLoss, kMeanLoss, kSummedLoss };

/// The mean or the sum of `losses`, or they themselves.
inline Sym reduced_losses(const Sym& losses, int64_t reduction) {
  if (reduction == kMeanLoss) return aten("mean", losses);
  return reduction == kSummedLoss ? aten("sum", losses) : losses;
}

}  // namespace fuseline::ops
