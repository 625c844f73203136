#pragma once

#include <numbers>

#include "fuseline/tensor/tensor.h"

namespace fuseline {

/// `exp(2πi * turns / length)`, exactly where that lies on an axis.
inline Complex root_of_unity(int64_t turns, int64_t length) {
  constexpr Complex kAxes[] = {{1, 0}, {0, 1}, {-1, 0}, {0, -1}};
  turns = (turns % length + length) % length;
  // The angle from the nearest axis is small, and so is its rounding error.
  const int64_t axis = (4 * turns + length / 2) / length;
  const double rest = static_cast<double>(4 * turns - axis * length) / static_cast<double>(length);
  return kAxes[axis % 4] * std::polar(1.0, std::numbers::pi / 2 * rest);
}

/// The limits of one `fl::fourier`: its length, and the prime factors of that.
inline constexpr int64_t kLongestFourier = 8192;
inline constexpr int64_t kLargestRadix = 23;

/// Factors of a positive `length`: as many 8s as there are, then 4s, and then primes in order.
inline Dims radices_of(int64_t length) {
  Dims radices;
  // Two passes of 4 are faster than one of 8 and one of 2.
  for (; length % 8 == 0 && length % 32 != 16; length /= 8) radices.push_back(8);
  for (; length % 4 == 0; length /= 4) radices.push_back(4);
  for (int64_t prime = 2; prime * prime <= length; ++prime) {
    for (; length % prime == 0; length /= prime) radices.push_back(prime);
  }
  if (length > 1) radices.push_back(length);
  return radices;
}

inline bool has_small_radices(int64_t length) {
  return length == 1 || radices_of(length).back() <= kLargestRadix;
}

}  // namespace fuseline
