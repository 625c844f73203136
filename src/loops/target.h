#pragma once

#include "tensor/dtype.h"

namespace fuseline::loops {

/// What the schedules know of a processor, and of how they may use it.
struct Target {
  int vector_bytes;
  int vector_registers;
  int threads = 1;     ///< It only sizes the pieces of work; no result depends on it.
  bool exact = false;  ///< No rewrite may change the rounding.

  int lanes(DType dtype) const { return vector_bytes / size_of(dtype); }
};

inline constexpr Target kAvx2{32, 16};
inline constexpr Target kAvx512{64, 32};
inline constexpr Target kNeon{16, 32};

constexpr int kCacheLine = 64;

}  // namespace fuseline::loops
