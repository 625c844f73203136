#include "fuseline/tensor/scalar.h"

#include <fmt/core.h>

#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

namespace fuseline {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// A 16-bit floating-point format: a sign, an exponent and `fraction_bits` more.
struct HalfFormat {
  int fraction_bits;

  explicit HalfFormat(DType dtype) : fraction_bits(dtype == DType::kFloat16 ? 10 : 7) {}

  int infinity() const { return 0x7FFF >> fraction_bits << fraction_bits; }
  int least_exponent() const { return 2 - (1 << (14 - fraction_bits)); }

  double decode(uint16_t bits) const {
    const int magnitude = bits & 0x7FFF;
    const int steps = std::max((magnitude >> fraction_bits) - 1, 0);
    double value =
        std::ldexp(magnitude - (steps << fraction_bits), least_exponent() + steps - fraction_bits);
    if (magnitude >= infinity()) value = magnitude == infinity() ? kInfinity : std::nan("");
    return bits & 0x8000 ? -value : value;
  }

  uint16_t encode(double value) const {
    const int sign = std::signbit(value) ? 0x8000 : 0;
    if (std::isnan(value)) return sign | infinity() | 1 << (fraction_bits - 1);
    if (std::isinf(value)) return sign | infinity();
    const int exponent = std::max(std::ilogb(value), least_exponent());
    const double units = std::nearbyint(std::ldexp(std::abs(value), fraction_bits - exponent));
    const int magnitude =
        ((exponent - least_exponent()) << fraction_bits) + static_cast<int>(units);
    return sign | std::min(magnitude, infinity());
  }
};

int64_t wrap(uint64_t value, DType dtype) {
  const int spare = 64 - 8 * size_of(dtype);
  if (is_unsigned(dtype)) return static_cast<int64_t>(value << spare >> spare);
  return static_cast<int64_t>(value << spare) >> spare;
}

int64_t truncate(double value, DType dtype) {
  const double limit = dtype == DType::kInt64 || dtype == DType::kUInt8 ? 0x1p63 : 0x1p31;
  return static_cast<int64_t>(std::abs(value) < limit ? value : -limit);
}

}  // namespace

Scalar Scalar::lowest(DType dtype) {
  if (is_floating(dtype)) return Scalar(-kInfinity).to(dtype);
  return Scalar(is_unsigned(dtype) ? 0 : ~highest(dtype).integer_).to(dtype);
}

Scalar Scalar::highest(DType dtype) {
  if (is_floating(dtype)) return Scalar(kInfinity).to(dtype);
  return Scalar(is_unsigned(dtype) ? 255 : INT64_MAX >> (64 - 8 * size_of(dtype))).to(dtype);
}

Scalar Scalar::load(DType dtype, const void* element) {
  uint64_t bits = 0;
  std::memcpy(&bits, element, size_of(dtype));

  Scalar result;
  result.dtype_ = dtype;
  if (dtype == DType::kFloat64) {
    result.real_ = std::bit_cast<double>(bits);
  } else if (dtype == DType::kFloat32) {
    result.real_ = std::bit_cast<float>(static_cast<uint32_t>(bits));
  } else if (is_half(dtype)) {
    result.real_ = HalfFormat(dtype).decode(bits);
  } else {
    result.integer_ = dtype == DType::kBool ? bits != 0 : wrap(bits, dtype);
  }
  return result;
}

uint64_t Scalar::bits() const {
  if (dtype_ == DType::kFloat64) return std::bit_cast<uint64_t>(real_);
  if (dtype_ == DType::kFloat32) return std::bit_cast<uint32_t>(static_cast<float>(real_));
  if (is_half(dtype_)) return HalfFormat(dtype_).encode(real_);
  return integer_ & (UINT64_MAX >> (64 - 8 * size_of(dtype_)));
}

void Scalar::store(void* element) const {
  const uint64_t word = bits();
  std::memcpy(element, &word, size_of(dtype_));
}

Scalar Scalar::to(DType dtype) const {
  if (dtype == dtype_) return *this;

  Scalar result;
  result.dtype_ = dtype;
  if (dtype == DType::kBool) {
    result.integer_ = real() != 0;
  } else if (is_integer(dtype)) {
    result.integer_ = wrap(is_floating(dtype_) ? truncate(real_, dtype) : integer_, dtype);
  } else if (dtype == DType::kFloat64) {
    result.real_ = real();
  } else {
    result.real_ = is_floating(dtype_) ? static_cast<float>(real_) : static_cast<float>(integer_);
    if (is_half(dtype)) result.real_ = HalfFormat(dtype).decode(result.bits());
  }
  return result;
}

std::string Scalar::str() const {
  if (!is_floating(dtype_)) return std::to_string(integer_);
  if (std::isnan(real_)) return "nan";
  const std::string text = fmt::format("{}", real_);
  return text.find_first_of(".en") == std::string::npos ? text + "." : text;
}

}  // namespace fuseline
