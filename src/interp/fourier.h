#pragma once

#include "ops/primitive.h"

namespace fuseline::interp {

/// Computes a primitive of the kind `kFourier`, in float64.
void fourier(const Primitive& primitive, const Tensor& x, const Tensor& result);

}  // namespace fuseline::interp
