#pragma once

// Makes narrow weights from float ones, without any data.

#include "fuseline/executor/precision.h"
#include "fuseline/tensor/tensor.h"

namespace fuseline::backend {

/// A request for narrow weights.
struct Quantization {
  /// `[outputs, taps..., channels]`, in any layout. Those that are int8 already are only put in
  /// order and summed, and get no scales.
  Tensor weights;

  Precision precision;  ///< What follows is only for integers.

  /// Each block of this many channels is first multiplied by Hadamard's matrix of ±1, and divided
  /// by its size. That spreads outliers over the block. The activations must be rotated alike.
  int rotation = 1;

  /// The result is to be bounded, as `target/dot_products.h` explains. The channels must then be a
  /// multiple of `kBoundedRun`.
  bool is_bounded = false;

  /// Rounding errors are steered so that they cancel along K. That pays where the activations have
  /// a large mean, and neighbouring taps see much the same.
  bool diffuses = false;
};

struct QuantizedWeights {
  /// They are row-major, and of the weights' sizes. With 4 bits there are half as many channels, as
  /// `kNibbleGroup` explains.
  Tensor values;

  /// With 4 bits, the int8 `[outputs, groups]` by which the values are multiplied.
  Tensor group_scales;

  // For integers, these have an element for each output.
  Tensor scales;  ///< A float32, by which the values give the weights. NaN if one is not finite.
  Tensor sums;    ///< The sum of the values, an int32.
};

QuantizedWeights quantize_weights(const Quantization& request, int threads);

}  // namespace fuseline::backend
