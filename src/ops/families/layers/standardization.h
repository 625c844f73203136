#pragma once

// What the norms share.

#include <optional>

#include "ops/table.h"

namespace fuseline::ops {

/// `x`, which must be of a floating-point dtype, in the dtype of the computation.
Sym widened_float(const Sym& x);

/// The mean over `dims`, which stay with size 1.
Sym mean_over(const Sym& x, const Dims& dims);

Sym inverse_root(const Sym& square, const Sym& eps);

struct Standardized {
  Sym value;
  Sym mean;
  Sym variance;  ///< Without Bessel's correction.
  Sym inverse_deviation;
};

Standardized standardize(const Sym& x, const Dims& dims, const Sym& eps);

/// A weight or a statistic of the sizes `expected`, ready to be combined with `x`.
std::optional<Sym> parameter(const std::optional<Sym>& given, const Sym& x, const Shape& expected,
                             int64_t trailing = 0);
std::optional<Sym> per_channel(const std::optional<Sym>& given, const Sym& x);

Sym affine(const Sym& x, const std::optional<Sym>& weight, const std::optional<Sym>& bias);

}  // namespace fuseline::ops
