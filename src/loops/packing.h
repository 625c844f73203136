#pragma once

#include <optional>
#include <vector>

#include "tensor/tensor.h"

namespace fuseline::loops {

/// Constant matrices `[batch..., depth..., columns]`.
struct Weights {
  std::vector<Tensor> parts;    ///< Side by side, along the columns.
  std::optional<Tensor> scale;  ///< A factor for each element, the same all along the depth.

  DType dtype() const { return parts.front().dtype(); }
};

struct Packing {
  size_t batch_dims;
  int64_t width;

  /// If not 0, the depth is 3 by 3 taps and then the channels, and the taps are transformed for
  /// Winograd's method with this many outputs to a side.
  int winograd = 0;
};

struct Panels {
  Tensor tensor;

  /// For Winograd's method: the sum of the squares of each input channel's weights.
  std::vector<double> channel_energies;
};

/// Rearranges the matrices as `[batch..., panel, depth, width]`, with zeros after the last column.
/// While a result is in use, the same request gets it again, so all plans of a program share their
/// packed weights. Weights that can be unpacked again exactly are evicted.
Panels pack_panels(const Weights& weights, const Packing& packing, int threads);

}  // namespace fuseline::loops
