#include "interp/compare.h"

#include <fmt/core.h>

#include <cmath>
#include <complex>

#include "ir/printer.h"

namespace fuseline {
namespace {

double tolerance(DType dtype) {
  if (is_half(dtype)) return dtype == DType::kFloat16 ? 4e-3 : 3e-2;
  return real_dtype(dtype) == DType::kFloat32 ? 1e-4 : 1e-10;
}

bool is_nan(const Scalar& value) { return std::isnan(value.real()) || std::isnan(value.imag()); }

/// The C library's `hypot` would tie a wheel to glibc 2.35, and its `cabs` does not.
double magnitude(double real, double imag) { return std::abs(std::complex(real, imag)); }

Comparison compare_tensors(const Tensor& actual, const Tensor& expected) {
  if (actual.dtype() != expected.dtype() || actual.sizes() != expected.sizes()) {
    return {0, fmt::format("{} should be {}", actual.str(), expected.str())};
  }
  const std::vector<Scalar> got = actual.values();
  const std::vector<Scalar> wanted = expected.values();
  double scale = std::numeric_limits<double>::min();
  for (const Scalar& value : wanted) {
    const double size = magnitude(value.real(), value.imag());
    if (std::isfinite(size)) scale = std::max(scale, size);
  }

  Comparison result;
  for (size_t index = 0; index < got.size(); ++index) {
    const Scalar& a = got[index];
    const Scalar& b = wanted[index];
    if (a.has_same_bits(b) || (is_nan(a) && is_nan(b))) continue;
    const double difference = magnitude(a.real() - b.real(), a.imag() - b.imag()) / scale;
    if (!is_inexact(actual.dtype()) || !(difference <= tolerance(actual.dtype()))) {
      return {difference, fmt::format("element {} of {} is {} but should be {}", index,
                                      actual.str(), got[index].str(), wanted[index].str())};
    }
    result.difference = std::max(result.difference, difference);
  }
  return result;
}

}  // namespace

Comparison compare(const Datum& actual, const Datum& expected) {
  if (actual.is<Tensor>() && expected.is<Tensor>())
    return compare_tensors(actual.as<Tensor>(), expected.as<Tensor>());
  if (!actual.items() || !expected.items() || actual.items()->size() != expected.items()->size()) {
    if (actual.identical(expected)) return {};
    return {0, fmt::format("{} should be {}", literal_text(actual), literal_text(expected))};
  }

  Comparison result;
  for (size_t index = 0; index < actual.items()->size() && result.mismatch.empty(); ++index) {
    const Comparison part = compare((*actual.items())[index], (*expected.items())[index]);
    result = {std::max(result.difference, part.difference), part.mismatch};
  }
  return result;
}

}  // namespace fuseline
