#pragma once

#include "fusion/nest.h"
#include "target/target.h"

namespace fuseline::backend {

/// The outputs to a side of the fastest of Winograd's methods for the nest's convolution. It is 0
/// if none applies, or the plain method is faster. The methods round differently, so the number of
/// cores has no say in it.
int choose_winograd(const Nest& nest, const Target& target);

}  // namespace fuseline::backend
