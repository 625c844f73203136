#pragma once

#include "formats/onnx/operation.h"

namespace fuseline::onnx {

/// How the window of a convolution or a pool moves over the spatial dimensions of its input.
struct Window {
  /// Reads the attributes of `op`, for a window with these `taps` on `x`.
  Window(Operation& op, const Term& x, Terms taps);

  /// That of a convolution, whose taps are those of its `weights`.
  static Window of_weights(Operation& op, const Term& x, const Term& weights);

  /// The elements from the first tap to the last.
  Term span(size_t axis) const { return (taps[axis] - 1) * dilations[axis] + 1; }

  /// Splits the `total` padding of an axis as `auto_pad` says.
  void share_padding(size_t axis, const Term& total);

  /// Whether the padding is a constant, and the same at both ends of each axis.
  bool is_even() const;

  /// The convolution of `x` with this window.
  Term convolve(const Term& x, const Term& weights, const Term& bias, int64_t groups) const;

  enum class Padding : uint8_t { kGiven, kNone, kSameUpper, kSameLower };

  Terms taps;
  Dims strides;
  Dims dilations;
  Padding padding;
  Terms before;
  Terms after;
};

}  // namespace fuseline::onnx
