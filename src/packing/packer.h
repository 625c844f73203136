#pragma once

#include "packing/packing.h"
#include "tensor/slabs.h"

namespace fuseline::backend {

struct PackedWeights {
  Tensor panels;

  /// For Winograd's method, how much each input channel matters: the sum of the squares of its
  /// weights, as a fraction of the greatest such sum. A weight that is not finite leaves NaNs.
  Tensor importances;
};

/// Carries out a request on at most `threads` threads. Weights that can be unpacked again exactly
/// are evicted.
PackedWeights pack_weights(const Packing& packing, Slabs& memory, int threads);

}  // namespace fuseline::backend
