#pragma once

// How constant weights are rearranged so that a register tile reads them in order.

#include <optional>
#include <string>
#include <vector>

#include "fuseline/tensor/tensor.h"

namespace fuseline::backend {

/// Constant matrices `[batch..., k..., columns]`.
struct Weights {
  std::vector<Tensor> parts;    ///< They lie side by side, along the columns.
  std::optional<Tensor> scale;  ///< A factor for each element, which is the same all along K.

  DType dtype() const { return parts.front().dtype(); }

  /// Whether `count` neighbours along K can always be read as one aligned word.
  bool can_interleave(int count) const;

  std::string str() const;
};

/// A request for weights as panels `[batch..., panel, k, width]`, with zeros after the last column.
struct Packing {
  Weights weights;
  size_t batch_dims;
  int64_t width;

  /// If this is not 0, K is 3 by 3 taps and then the channels, and the taps are transformed for
  /// Winograd's method with this many outputs to a side.
  int winograd = 0;

  /// This many neighbours along K lie together, so a panel is really `[k / n, width, n]`. They must
  /// also be neighbours in the weights, and make up two or four bytes.
  int interleave = 1;

  /// The sizes of the panels, which are row-major.
  Dims sizes() const;

  /// The factor of each column of each matrix, in order. It is empty without a scale.
  std::vector<Scalar> factors() const;

  std::string str() const;
};

}  // namespace fuseline::backend
