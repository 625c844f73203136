#include "fuseline/tensor/scalar.h"

#include <fmt/core.h>

#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "tensor/half.h"

namespace fuseline {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

float from_half(DType dtype, uint16_t bits) {
  return dtype == DType::kFloat16 ? from_float16(bits) : from_bfloat16(bits);
}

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
    result.real_ = from_half(dtype, bits);
  } else {
    result.integer_ = dtype == DType::kBool ? bits != 0 : wrap(bits, dtype);
  }
  return result;
}

uint64_t Scalar::bits() const {
  if (dtype_ == DType::kFloat64) return std::bit_cast<uint64_t>(real_);
  if (dtype_ == DType::kFloat32) return std::bit_cast<uint32_t>(static_cast<float>(real_));
  if (dtype_ == DType::kFloat16) return to_float16(static_cast<float>(real_));
  if (dtype_ == DType::kBFloat16) return to_bfloat16(static_cast<float>(real_));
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
    if (is_half(dtype)) result.real_ = from_half(dtype, result.bits());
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
