#pragma once

#include <cstdint>
#include <string_view>

namespace fuseline {

/// What the weights of matmuls and convolutions, and their activations, are rounded to.
enum class Precision : uint8_t {
  kFull,  ///< Nothing is rounded, so results are eager's.
  kBFloat16,
  kInt8,
};

/// `bfloat16` or `int8`. Throws `InvalidProgram` for any other name.
Precision precision_named(std::string_view name);

}  // namespace fuseline
