#pragma once

#include <vector>

#include "ops/sym.h"

namespace fuseline::ops {

/// For each dimension of `x`, the coordinates of its elements that are not zero. It reads a size.
std::vector<Sym> nonzero_coordinates(const Sym& x);

}  // namespace fuseline::ops
