#pragma once

#include "ops/table.h"

namespace fuseline::ops {

/// An operator's arguments. A transposed convolution cuts the padding off its result.
struct Geometry : Primitive::Window {
  int64_t groups;
};

Geometry geometry_of(int64_t count, const Dims& stride, const Dims& padding, const Dims& dilation,
                     int64_t groups);

/// `x` with constant sizes from `first` up to `last`.
Sym with_pinned_sizes(const Sym& x, int64_t first, int64_t last);

/// The primitive, with a row-major result in the dtype of the computation. The batch may be empty.
Sym convolve(const Sym& x, const Sym& weight, const Primitive::Window& window);

/// `weight` is `[channels, filters of a group, taps...]`. The result may be a view.
Sym convolve_transposed(const Sym& x, const Sym& weight, const Geometry& geometry);

}  // namespace fuseline::ops
