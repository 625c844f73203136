#pragma once

#include <string_view>
#include <unordered_map>
#include <vector>

#include "fuseline/tensor/tensor.h"

namespace fuseline::aot {

/// The memory of a tensor, from its first element to its last.
std::string_view bytes_of(const Tensor& tensor);

/// `bytes`, rounded up to whole cache lines.
int64_t padded(int64_t bytes);

/// The constants of all plans as one block. Equal ones are there once, each on a cache line.
class WeightImage {
 public:
  /// Returns the tensor's offset. It must outlive this object.
  int64_t add(const Tensor& tensor);

  int64_t size() const { return size_; }
  const std::vector<std::string_view>& pieces() const { return pieces_; }

 private:
  std::unordered_map<std::string_view, int64_t> offsets_;
  std::vector<std::string_view> pieces_;
  int64_t size_ = 0;
};

}  // namespace fuseline::aot
