#pragma once

#include <cstdint>
#include <string_view>

namespace fuseline {

/// What the weights of matmuls and convolutions, and their activations, are rounded to.
enum class Precision : uint8_t {
  kFull,  ///< Nothing is rounded, so results are eager's.
  kBFloat16,
  kInt8,
  kInt4,  ///< Only weights have 4 bits, and only those of matmuls. All else is as with `kInt8`.
};

/// `bfloat16`, `int8` or `int4`. Throws `InvalidProgram` for any other name.
Precision precision_named(std::string_view name);

}  // namespace fuseline
