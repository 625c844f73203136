#pragma once

#include <numeric>

#include "ops/sym.h"

namespace fuseline::ops {

/// The dimensions from `first` up to `last`.
inline Dims dims_between(int64_t first, int64_t last) {
  Dims dims(last - first);
  std::iota(dims.begin(), dims.end(), first);
  return dims;
}

/// The vector `along` as a tensor whose dimension `dim` of `rank` it fills.
inline Sym lying_along(Sym along, int64_t dim, int64_t rank) {
  for (int64_t later = dim + 1; later < rank; ++later) along = along.unsqueeze(-1);
  return along;
}

}  // namespace fuseline::ops
