#pragma once

// The 16-bit floats, as their bits. Encoding rounds to the nearest, and halves to the even one.

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>

namespace fuseline {

inline float from_bfloat16(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

inline uint16_t to_bfloat16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  return std::isnan(value) ? (bits >> 16 & 0x8000) | 0x7FC0
                           : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

/// A float16 has a sign, 5 bits of exponent and 10 of fraction. Its magnitude is a whole number of
/// units, of 2^-24 in the two lowest exponents and of twice as much in each higher one.
inline constexpr int kFloat16Infinity = 0x7C00;

inline double float16_unit(int doublings) { return 0x1p-24 * static_cast<double>(1 << doublings); }

inline float from_float16(uint16_t bits) {
  const int magnitude = bits & 0x7FFF;
  const int doublings = std::max((magnitude >> 10) - 1, 0);
  auto value = static_cast<float>((magnitude - (doublings << 10)) * float16_unit(doublings));
  if (magnitude >= kFloat16Infinity) value = magnitude == kFloat16Infinity ? INFINITY : NAN;
  return bits & 0x8000 ? -value : value;
}

inline uint16_t to_float16(float value) {
  const int sign = std::signbit(value) ? 0x8000 : 0;
  if (std::isnan(value)) return sign | kFloat16Infinity | 0x200;
  if (std::abs(value) >= 0x1p16F) return sign | kFloat16Infinity;
  const int exponent = static_cast<int>(std::bit_cast<uint32_t>(value) >> 23 & 0xFF) - 127;
  const int doublings = std::max(exponent + 14, 0);
  const double units = std::nearbyint(std::abs(value) / float16_unit(doublings));
  return sign | ((doublings << 10) + static_cast<int>(units));
}

}  // namespace fuseline
