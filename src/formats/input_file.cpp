#include "formats/input_file.h"

#include <algorithm>
#include <cstring>
#include <filesystem>

#include "support/files.h"

namespace fuseline {
namespace {

/// Smaller tensors are copied out of a mapped file, which aligns them to a cache line.
constexpr size_t kLeastMappedBytes = 64 << 10;

/// A stream need never end.
constexpr size_t kMostStreamedBytes = size_t{1} << 30;

}  // namespace

InputFile::InputFile(std::string path, Loading loading)
    : path_(std::move(path)), loading_(loading) {
  std::error_code ignored;  // Reading says what is wrong.
  if (std::filesystem::is_regular_file(path_, ignored)) {
    bytes_ = mapping_.emplace(path_).bytes();
  } else {
    bytes_ = streamed_ = read_file(path_, kMostStreamedBytes);
  }
}

Tensor InputFile::tensor_at(const char* start, DType dtype, const Dims& sizes,
                            int alignment) const {
  const size_t count = count_elements(sizes) * size_of(dtype);
  const bool is_aligned =
      reinterpret_cast<uintptr_t>(start) % std::max(size_of(dtype), alignment) == 0;
  if (mapping_ && loading_ == Loading::kMap && is_aligned && count >= kLeastMappedBytes)
    return mapping_->tensor_at(start, dtype, sizes);
  Tensor tensor = Tensor::empty_weight(dtype, sizes, row_major_strides(sizes));
  std::memcpy(tensor.address(), start, count);
  release({start, count});
  return tensor;
}

void InputFile::release(std::string_view part) const {
  if (mapping_) release_pages(mapping_->tensor_at(part.data(), DType::kUInt8, {std::ssize(part)}));
}

}  // namespace fuseline
