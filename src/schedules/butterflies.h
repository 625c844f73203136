#pragma once

// Short Fourier transforms as straight code on registers.

#include <vector>

#include "loops/kernel_builder.h"

namespace fuseline::backend {

struct ComplexRegister {
  Register real;
  Register imag;
};

class Butterflies {
 public:
  using Number = ComplexRegister;

  /// `sign` is that of the transform's exponent.
  Butterflies(KernelBuilder& builder, DType dtype, int sign)
      : builder_(builder), dtype_(dtype), sign_(sign) {}

  /// The transform of a power of two or a prime number of `inputs`.
  std::vector<Number> transform(const std::vector<Number>& inputs) const;

  Number add(const Number& a, const Number& b) const;
  Number subtract(const Number& a, const Number& b) const;
  Number multiply(const Number& a, const Number& b) const;
  Number conjugate(const Number& a) const;

  /// `a + i * b` if `sign` is 1, and `a - i * b` if it is -1.
  Number add_turned(const Number& a, const Number& b, int sign) const;

 private:
  std::vector<Number> transform_by_halves(const std::vector<Number>& inputs) const;
  std::vector<Number> transform_odd(const std::vector<Number>& inputs) const;

  /// `sum + factor * a`.
  Number add_scaled(const Number& sum, const Number& a, double factor) const;
  Register literal(double value) const { return builder_.literal(Scalar(value).to(dtype_)); }

  KernelBuilder& builder_;
  DType dtype_;
  int sign_;
};

}  // namespace fuseline::backend
