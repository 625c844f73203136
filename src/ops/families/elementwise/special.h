#pragma once

// What the special functions share. They are all computed in float64, so that a narrower result is
// rounded only once; it takes fewer terms of each series.

#include <string>
#include <string_view>

#include "ops/families/elementwise/series.h"
#include "ops/table.h"

namespace fuseline::ops {

/// `series` at the float64 `x`, as exactly as a result of `dtype` needs.
Sym evaluate(const Series& series, const Sym& x, DType dtype);

/// As an element-wise body: a function of a float64, and of the dtype that it is wanted in.
template <Sym (*function)(const Sym&, DType)>
Sym in_float64(const Sym& x) {
  return function(x.to(DType::kFloat64), x.dtype()).to(x.dtype());
}

/// The overloads of `special_NAME`, of two tensors or of a tensor and a number.
std::string special_of_two(std::string_view name);

}  // namespace fuseline::ops
