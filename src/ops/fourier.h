#pragma once

#include "ops/sym.h"

namespace fuseline::ops {

/// A discrete Fourier transform. Output `k` is `scale` times the sum over `j` of input `j` times
/// `exp(sign * 2πi * j * k / length)`.
struct Fourier {
  int64_t length;
  int sign;
  int64_t outputs;  ///< How many of the first outputs are wanted.
  double scale = 1;
  bool is_real = false;  ///< Whether only their real parts are.
};

/// The transform of a float32, float64 or complex tensor along `dim`, where it has from 1 to
/// `length` elements. Those that it lacks count as zeros. The result may have any strides.
Sym fourier_transform(const Sym& x, int64_t dim, const Fourier& transform);

}  // namespace fuseline::ops
