#pragma once

#include "tensor/tensor.h"

namespace fuseline::loops {

/// Rearranges constant matrices `[batch..., depth, columns]` as `[batch..., panel, depth, width]`,
/// with zeros after the last column. While a result is in use, the same request gets it again, so
/// all plans of a program share their packed weights.
Tensor pack_panels(const Tensor& matrices, int64_t width);

}  // namespace fuseline::loops
