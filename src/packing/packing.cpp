#include "packing/packing.h"

#include <fmt/core.h>

#include "fuseline/support/ranges.h"
#include "packing/winograd.h"

namespace fuseline::backend {

bool Weights::can_interleave(int count) const {
  return !scale && all_of(parts, [&](const Tensor& part) {
    const size_t k = part.sizes().size() - 2;
    for (size_t dim = 0; dim < part.sizes().size(); ++dim) {
      if (dim != k && part.sizes()[dim] > 1 && part.strides()[dim] % count != 0) return false;
    }
    return part.strides()[k] == 1 && part.sizes()[k] % count == 0 &&
           reinterpret_cast<uintptr_t>(part.address()) % (count * size_of(part.dtype())) == 0;
  });
}

std::string Weights::str() const {
  const auto describe = [](const Tensor& part) {
    return fmt::format("{}[{}]", name_of(part.dtype()),
                       join(part.sizes(), [](int64_t size) { return std::to_string(size); }));
  };
  return join(parts, describe, " beside ") + (scale ? ", scaled" : "");
}

Dims Packing::sizes() const {
  const Dims& first = weights.parts.front().sizes();
  int64_t columns = 0;
  for (const Tensor& part : weights.parts) columns += part.sizes().back();
  int64_t k = 1;
  for (size_t dim = batch_dims; dim + 1 < first.size(); ++dim) k *= first[dim];
  if (winograd > 0) k = k / 9 * Winograd::with_outputs(winograd).points();

  Dims sizes(first.begin(), first.begin() + static_cast<ptrdiff_t>(batch_dims));
  append(sizes, Dims{(columns + width - 1) / width, k, width});
  return sizes;
}

std::vector<Scalar> Packing::factors() const {
  if (!weights.scale) return {};
  Dims sizes = weights.scale->sizes();
  std::fill(sizes.begin() + static_cast<ptrdiff_t>(batch_dims), sizes.end() - 1, 1);
  return weights.scale->view(sizes, weights.scale->strides()).values();
}

std::string Packing::str() const {
  return fmt::format("{} in panels of {} columns{}{}", weights.str(), width,
                     interleave > 1 ? fmt::format(", interleaved by {}", interleave) : "",
                     winograd > 0 ? fmt::format(", for Winograd's F({0}x{0})", winograd) : "");
}

}  // namespace fuseline::backend
