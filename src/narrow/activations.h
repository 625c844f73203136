#pragma once

// Activations are quantised at run time, by primitives. Each row, pixel or image has a scale of its
// own, so no sample affects another.

#include "ops/sym.h"

namespace fuseline::backend {

/// `values` stand for `(values - zero) / top * scale`.
struct QuantizedActivations {
  Sym values;
  int zero;
  int top;

  /// It has size 1 where elements share it. It is NaN wherever a value is not finite, so that no
  /// result which depends on one becomes a number.
  Sym scale;
};

/// What the values may be.
struct Grid {
  DType dtype;           ///< One of int8, uint8 and int16.
  bool takes_negatives;  ///< If not, all 256 values of a byte go to the positive side.

  /// An int16 goes no further from 0 than this, so that long sums still fit an int32.
  static constexpr int kWordTop = 511;
};

/// Whether `value` is known to have no finite element below 0, as after a ReLU.
bool lacks_negatives(const Value* value);

/// See `Primitive::Kind::kRotate`.
Sym rotate_blocks(const Sym& x, int size);

/// The elements along `dim` share a scale.
QuantizedActivations quantize_along(const Sym& x, int64_t dim, const Grid& grid);

/// For a convolution over several pixels, whose sums can have only one scale. All of an image's
/// finite pixels share it, so those that are not finite spoil only the windows that hold them. The
/// `scale` has an element for each pixel.
QuantizedActivations quantize_images(const Sym& x, const Grid& grid);

/// The scale of each of a convolution's outputs, given that of each of its input's pixels.
Sym scale_of_windows(const Sym& scale, Primitive::Window window, const Shape& weight_sizes);

}  // namespace fuseline::backend
