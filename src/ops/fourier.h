#pragma once

#include "ops/sym.h"

namespace fuseline::ops {

/// Which side of a transform is real. The other side of a real signal is half a spectrum.
enum class Spectrum : uint8_t { kWhole, kOfReal, kToReal };

/// A discrete Fourier transform. Output `k` is `scale` times the sum over `j` of input `j` times
/// `exp(sign * 2πi * j * k / length)`.
struct Transform {
  int64_t length;
  int sign;
  Spectrum kind = Spectrum::kWhole;
  double scale = 1;
};

/// The transform of a float32, float64 or complex tensor along `dim`. It has at least one element
/// there, and those that it lacks count as zeros. The result may have any strides.
Sym fourier_transform(const Sym& x, int64_t dim, const Transform& transform);

}  // namespace fuseline::ops
