#pragma once

// Small steps with dimensions, which bodies of many families take.

#include <numeric>

#include "ops/sym.h"

namespace fuseline::ops {

/// The dimensions from `first` up to `last`.
inline Dims dims_between(int64_t first, int64_t last) {
  Dims dims(last - first);
  std::iota(dims.begin(), dims.end(), first);
  return dims;
}

/// The sizes of those dimensions of `x`.
inline Shape sizes_between(const Sym& x, int64_t first, int64_t last) {
  return {x.sizes().begin() + first, x.sizes().begin() + last};
}

/// The sizes of `x` without its last `count`, and then `more`.
inline Shape ending_in(const Sym& x, int64_t count, const Shape& more) {
  Shape sizes = sizes_between(x, 0, x.rank() - count);
  sizes.insert(sizes.end(), more.begin(), more.end());
  return sizes;
}

/// The sum over `dims`, which are dropped.
inline Sym summed(const Sym& x, const Dims& dims) {
  return reduce(ScalarOp::kAdd, x, dims).drop(dims);
}

/// The vector `along` as a tensor whose dimension `dim` of `rank` it fills.
inline Sym lying_along(const Sym& along, int64_t dim, int64_t rank) {
  return extended(along, along.rank() + rank - dim - 1);
}

/// The slice of `x` at `index` along `dim`, without that dimension.
inline Sym slice_at(const Sym& x, int64_t dim, const IntExpr& index) {
  return x.narrow(dim, index, 1).drop({x.wrap(dim)});
}

}  // namespace fuseline::ops
