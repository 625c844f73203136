#pragma once

#include <algorithm>

#include "fuseline/tensor/tensor.h"

namespace fuseline::passes {

/// Folding never widens such a weight, however small it is, since dot products take it as it is.
inline bool is_quantized_matrix(const Tensor& tensor) {
  constexpr int64_t kLeastSize = 16;
  const auto is_long = [](int64_t size) { return size >= kLeastSize; };
  return tensor.dtype() == DType::kInt8 && std::ranges::count_if(tensor.sizes(), is_long) >= 2;
}

}  // namespace fuseline::passes
