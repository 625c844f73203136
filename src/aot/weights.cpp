#include "aot/weights.h"

#include "fuseline/support/error.h"
#include "target/target.h"

namespace fuseline::aot {
namespace {

/// Code reaches data by signed 32-bit offsets, across the weights and the rest of its program.
constexpr int64_t kMostBytes = 2'000'000'000;

}  // namespace

std::string_view bytes_of(const Tensor& tensor) {
  if (tensor.numel() == 0) return {};
  return {static_cast<const char*>(tensor.data()),
          static_cast<size_t>(tensor.span()) * size_of(tensor.dtype())};
}

int64_t padded(int64_t bytes) {
  return (bytes + backend::kAlignment - 1) / backend::kAlignment * backend::kAlignment;
}

int64_t WeightImage::add(const Tensor& tensor) {
  static constexpr char kZeros[backend::kAlignment] = {};
  const std::string_view bytes = bytes_of(tensor);
  const auto [place, is_new] = offsets_.try_emplace(bytes, size_);
  if (is_new) {
    pieces_.push_back(bytes);
    pieces_.emplace_back(kZeros, padded(std::ssize(bytes)) - bytes.size());
    size_ += padded(std::ssize(bytes));
    require<Unsupported>(size_ <= kMostBytes, "a library cannot hold more than 2 GB of weights");
  }
  return place->second;
}

}  // namespace fuseline::aot
