#include "interp/fourier.h"

#include "ops/roots_of_unity.h"
#include "tensor/guards.h"

namespace fuseline::interp {
namespace {

using Signal = std::vector<Complex>;

/// Cooley and Tukey's recursion. The length of `x` divides that of `roots`.
Signal transformed(const Signal& x, const Signal& roots) {
  const auto length = std::ssize(x);
  if (length == 1) return x;
  const int64_t radix = radices_of(length).front();
  Signal result(length);
  for (int64_t first = 0; first < radix; ++first) {
    Signal part;
    for (int64_t j = first; j < length; j += radix) part.push_back(x[j]);
    part = transformed(part, roots);
    for (int64_t k = 0; k < length; ++k)
      result[k] +=
          part[k % std::ssize(part)] * roots[first * k % length * (std::ssize(roots) / length)];
  }
  return result;
}

}  // namespace

void fourier(const Primitive& primitive, const Tensor& x, const Tensor& result) {
  const int64_t length = pin(primitive.size);
  Signal roots(length);
  for (int64_t turns = 0; turns < length; ++turns)
    roots[turns] = root_of_unity(primitive.dims[0] * turns, length);

  const std::vector<Scalar> given = x.values();
  const Dims places = result.offsets();
  const int64_t parts = x.sizes()[3];
  const bool is_to_real = result.sizes()[3] == 1;
  auto from = given.begin();
  for (auto to = places.begin(); to != places.end();) {
    Signal signal(length);
    for (int64_t j = 0; j < x.sizes()[2]; ++j, from += parts) {
      const bool is_real = parts == 1 || (is_to_real && 2 * j % length == 0);
      signal[j] = {from[0].real(), is_real ? 0 : from[1].real()};
      if (is_to_real) signal[(length - j) % length] = std::conj(signal[j]);
    }
    signal = transformed(signal, roots);
    for (int64_t k = 0; k < result.sizes()[2]; ++k) {
      result.set(*to++, signal[k].real() * primitive.literal.real());
      if (!is_to_real) result.set(*to++, signal[k].imag() * primitive.literal.real());
    }
  }
}

}  // namespace fuseline::interp
