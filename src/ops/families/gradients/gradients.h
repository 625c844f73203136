#pragma once

// What the `*_backward` operators share. They compute in the widened dtype, and round once.

#include "ops/families/axes.h"
#include "ops/table.h"

namespace fuseline::ops {

/// `grad`, widened, which must be a floating-point tensor of these sizes.
Sym incoming(const Sym& grad, const Shape& sizes);

/// The tuple of `gradients`, with None for each that an `output_mask` does not ask for.
Arg masked_gradients(const Dims& mask, const std::vector<std::function<Sym()>>& gradients);

/// The reverse of a gather: zeros, with `size` elements along `dim`, to which each of `values` is
/// added at its place in `index`. That is broadcast to them.
Sym scattered(const Sym& values, int64_t dim, const Sym& index, const IntExpr& size);

}  // namespace fuseline::ops
