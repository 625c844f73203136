#pragma once

// The filters with which `interpolate` and `grid_sample` weigh the elements around a place.

#include <vector>

#include "ops/table.h"

namespace fuseline::ops {

enum class Filter : uint8_t { kNearest, kNearestExact, kLinear, kCubic, kLanczos };

/// What becomes of one dimension.
struct Resize {
  IntExpr size;
  std::optional<double> factor;
  bool aligns_corners = false;
};

/// The distance in the input between neighbours in the output, as eager computes it in `dtype`.
Sym step_of(const Sym& x, int64_t dim, const Resize& resize, DType dtype);

/// The cubic weights of four neighbours, for a place that is `share` past the second.
std::vector<Sym> cubic_weights(const Sym& share);

/// Their derivatives by that place.
std::vector<Sym> cubic_slopes(const Sym& share);

/// Resamples `dim` by a linear or a cubic filter. `x` is of float32, float64 or uint8.
Sym filtered(const Sym& x, int64_t dim, const Resize& resize, Filter filter);

/// Resamples `dim` by a filter that is widened as much as the dimension shrinks.
Sym antialiased(const Sym& x, int64_t dim, const Resize& resize, Filter filter);

}  // namespace fuseline::ops
