#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "fuseline/tensor/tensor.h"

namespace fuseline {

/// A file as read-only memory, which is resident only where it has been read. The file may be
/// deleted or replaced by a rename meanwhile. Writing into it changes the memory, and reading past
/// the end of one that was cut short raises `SIGBUS`.
class MappedFile {
 public:
  /// Throws `InvalidProgram`, naming the path, if it cannot be mapped.
  explicit MappedFile(const std::string& path);

  std::string_view bytes() const { return {static_cast<const char*>(pages_.get()), size_}; }

  /// A row-major tensor that starts at `data`, among `bytes()`, and keeps the mapping alive. It
  /// must not be written.
  Tensor tensor_at(const char* data, DType dtype, const Dims& sizes) const;

 private:
  std::shared_ptr<void> pages_;
  size_t size_ = 0;
};

/// An owner that keeps the memory of `tensor` alive, for a window at `start` that is taken to
/// share no memory with the others.
std::shared_ptr<void> owner_of_window(const Tensor& tensor, void* start);

/// Drops the resident pages of a tensor that lies in a `MappedFile`, and does nothing to any other.
/// The tensor stays valid; what is used again is read again.
void release_pages(const Tensor& tensor);

}  // namespace fuseline
