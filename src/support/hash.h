#pragma once

#include <cstddef>
#include <cstdint>

namespace fuseline {

/// Mixes `value` into `seed`; the order of the calls matters.
constexpr size_t hash_combine(size_t seed, uint64_t value) {
  const uint64_t mixed = (seed ^ value) * 0x9E3779B97F4A7C15ULL;
  return mixed ^ (mixed >> 29);
}

}  // namespace fuseline
