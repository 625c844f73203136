#pragma once

// Makes narrow weights from float ones, without any data.

#include "fuseline/tensor/tensor.h"

namespace fuseline::backend {

/// A request for narrow weights.
struct Quantization {
  Tensor weights;  ///< Floats `[outputs, taps..., channels]`, in any layout.
  DType dtype;     ///< Either int8 or bfloat16. What follows is only for int8.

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
  Tensor values;  ///< They are row-major, and of the weights' sizes.

  // For int8, these have an element for each output.
  Tensor scales;  ///< A float32, by which the values give the weights. NaN if one is not finite.
  Tensor sums;    ///< The sum of the values, an int32.
};

QuantizedWeights quantize_weights(const Quantization& request, int threads);

}  // namespace fuseline::backend
