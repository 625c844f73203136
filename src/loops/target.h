#pragma once

#include "tensor/dtype.h"

namespace fuseline::loops {

/// What the schedules know of a processor.
struct Target {
  int vector_bytes;
  int vector_registers;

  int lanes(DType dtype) const { return vector_bytes / size_of(dtype); }
};

inline constexpr Target kAvx2{32, 16};
inline constexpr Target kAvx512{64, 32};
inline constexpr Target kNeon{16, 32};

constexpr int kCacheLine = 64;

}  // namespace fuseline::loops
