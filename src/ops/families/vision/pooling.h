#pragma once

#include "ops/table.h"

namespace fuseline::ops {

/// The last `count` dimensions of `x`, which has channels and perhaps a batch before them. Only the
/// batch may be empty, and the channels unless it `needs_channels`.
Dims spatial_dims(const Sym& x, int64_t count, bool needs_channels = true);

}  // namespace fuseline::ops
