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
  const bool is_wide = dtype == DType::kInt64 || dtype == DType::kUInt8 || dtype == DType::kUInt32;
  const double limit = is_wide ? 0x1p63 : 0x1p31;
  return static_cast<int64_t>(std::abs(value) < limit ? value : -limit);
}

}  // namespace

Scalar Scalar::lowest(DType dtype) {
  if (is_floating(dtype)) return Scalar(-kInfinity).to(dtype);
  return Scalar(is_unsigned(dtype) ? 0 : ~highest(dtype).integer_).to(dtype);
}

Scalar Scalar::highest(DType dtype) {
  if (is_floating(dtype)) return Scalar(kInfinity).to(dtype);
  return Scalar(is_unsigned(dtype) ? -1 : INT64_MAX >> (64 - 8 * size_of(dtype))).to(dtype);
}

Scalar Scalar::load(DType dtype, const void* element) {
  if (is_complex(dtype)) {
    const DType part = real_dtype(dtype);
    const Scalar imag = load(part, static_cast<const char*>(element) + size_of(part));
    return Scalar(Complex(load(part, element).real_, imag.real_)).to(dtype);
  }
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
  if (is_complex(dtype_)) return to(real_dtype(dtype_)).bits();
  if (dtype_ == DType::kFloat64) return std::bit_cast<uint64_t>(real_);
  if (dtype_ == DType::kFloat32) return std::bit_cast<uint32_t>(static_cast<float>(real_));
  if (dtype_ == DType::kFloat16) return to_float16(static_cast<float>(real_));
  if (dtype_ == DType::kBFloat16) return to_bfloat16(static_cast<float>(real_));
  return integer_ & (UINT64_MAX >> (64 - 8 * size_of(dtype_)));
}

bool Scalar::has_same_bits(const Scalar& other) const {
  return bits() == other.bits() && Scalar(imag_).bits() == Scalar(other.imag_).bits();
}

Scalar Scalar::conjugate() const {
  return is_complex(dtype_) ? Scalar(Complex(real_, -imag_)).to(dtype_) : *this;
}

void Scalar::store(void* element) const {
  if (is_complex(dtype_)) {
    const DType part = real_dtype(dtype_);
    Scalar(real_).to(part).store(element);
    return Scalar(imag_).to(part).store(static_cast<char*>(element) + size_of(part));
  }
  const uint64_t word = bits();
  std::memcpy(element, &word, size_of(dtype_));
}

Scalar Scalar::to(DType dtype) const {
  if (dtype == dtype_) return *this;

  Scalar result;
  result.dtype_ = dtype;
  if (dtype == DType::kBool) {
    result.integer_ = real() != 0 || imag_ != 0;
  } else if (is_complex(dtype)) {
    result.real_ = to(real_dtype(dtype)).real_;
    result.imag_ = Scalar(imag_).to(real_dtype(dtype)).real_;
  } else if (is_integer(dtype)) {
    result.integer_ = wrap(is_inexact(dtype_) ? truncate(real_, dtype) : integer_, dtype);
  } else if (dtype == DType::kFloat64) {
    result.real_ = real();
  } else {
    result.real_ = is_inexact(dtype_) ? static_cast<float>(real_) : static_cast<float>(integer_);
    if (is_half(dtype)) result.real_ = from_half(dtype, result.bits());
  }
  return result;
}

std::string Scalar::str() const {
  if (is_complex(dtype_)) {
    const std::string imag = Scalar(imag_).str();
    return fmt::format("{}{}{}j", Scalar(real_).str(), imag[0] == '-' ? "" : "+", imag);
  }
  if (!is_floating(dtype_)) return std::to_string(integer_);
  if (std::isnan(real_)) return "nan";
  const std::string text = fmt::format("{}", real_);
  return text.find_first_of(".en") == std::string::npos ? text + "." : text;
}

}  // namespace fuseline
