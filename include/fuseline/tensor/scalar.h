#pragma once

#include <complex>
#include <cstdint>
#include <string>

#include "fuseline/tensor/dtype.h"

namespace fuseline {

using Complex = std::complex<double>;

/// One element of any dtype.
class Scalar {
 public:
  Scalar() = default;
  Scalar(bool value) : dtype_(DType::kBool), integer_(value) {}
  Scalar(int value) : integer_(value) {}
  Scalar(int64_t value) : integer_(value) {}
  Scalar(double value) : dtype_(DType::kFloat64), real_(value) {}
  Scalar(Complex value) : dtype_(DType::kComplex128), real_(value.real()), imag_(value.imag()) {}

  /// The least and greatest values of a dtype; for floats, the infinities.
  static Scalar lowest(DType dtype);
  static Scalar highest(DType dtype);

  static Scalar load(DType dtype, const void* element);
  void store(void* element) const;

  DType dtype() const { return dtype_; }
  double real() const { return is_inexact(dtype_) ? real_ : static_cast<double>(integer_); }
  double imag() const { return imag_; }
  int64_t integer() const { return is_inexact(dtype_) ? to(DType::kInt64).integer_ : integer_; }

  /// The bytes that `store` writes, in the low end of a word; of a complex number, its real part's.
  uint64_t bits() const;
  bool has_same_bits(const Scalar& other) const;

  Scalar conjugate() const;

  /// Converts as eager PyTorch does on x86: integers wrap, floats round to nearest, and a float
  /// that no integer can hold becomes the lowest 32-bit or 64-bit integer before it wraps.
  Scalar to(DType dtype) const;

  /// Text that reads back to the same value. A float always has a point or an exponent, and a
  /// complex number is written as in `1.-2.j`.
  std::string str() const;

 private:
  DType dtype_ = DType::kInt64;
  int64_t integer_ = 0;
  double real_ = 0;
  double imag_ = 0;
};

}  // namespace fuseline
