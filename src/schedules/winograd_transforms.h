#pragma once

// The transforms of Winograd's method along one dimension, on vectors of channels.

#include <vector>

#include "loops/kernel_builder.h"
#include "packing/winograd.h"

namespace fuseline::backend {

/// From `method.side()` neighbouring inputs to the values at the points.
std::vector<Register> transform_inputs(KernelBuilder& builder, const Winograd& method,
                                       const std::vector<Register>& inputs);

/// From the products at the points to the outputs.
std::vector<Register> transform_products(KernelBuilder& builder, const Winograd& method,
                                         const std::vector<Register>& products);

}  // namespace fuseline::backend
