#pragma once

// The transforms of Winograd's method along one dimension, on vectors of channels.

#include <vector>

#include "loops/kernel_builder.h"
#include "packing/winograd.h"

namespace fuseline::backend {

/// Transforms `method.side()` neighbouring inputs into the values at the points.
std::vector<Register> transform_inputs(KernelBuilder& builder, const Winograd& method,
                                       const std::vector<Register>& inputs);

/// Transforms the element-wise products at the points into the outputs.
std::vector<Register> transform_products(KernelBuilder& builder, const Winograd& method,
                                         const std::vector<Register>& products);

}  // namespace fuseline::backend
