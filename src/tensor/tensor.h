#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "tensor/dtype.h"
#include "tensor/scalar.h"

namespace fuseline {

using Dims = std::vector<int64_t>;

/// The most dimensions and elements that a tensor may have.
constexpr size_t kMaxRank = 64;
constexpr int64_t kMaxElements = int64_t{1} << 48;

/// The product of `sizes`. Throws if one is negative or a limit is passed.
int64_t count_elements(const Dims& sizes);

Dims row_major_strides(const Dims& sizes);

/// Uninitialised memory for `count` elements, aligned to a cache line.
std::shared_ptr<void> allocate_elements(DType dtype, int64_t count);

/// A strided window on memory. Copies share the elements. Strides count elements.
class Tensor {
 public:
  Tensor() = default;

  /// Wraps memory that starts at `data` and stays valid while `owner`, if there is one, lives.
  Tensor(DType dtype, Dims sizes, Dims strides, void* data, std::shared_ptr<void> owner = nullptr);

  /// A tensor with memory of its own, uninitialised; row-major unless `strides` are given.
  static Tensor empty(DType dtype, const Dims& sizes);
  static Tensor empty(DType dtype, const Dims& sizes, const Dims& strides);

  /// A row-major tensor that holds `values`, converted to `dtype`.
  static Tensor from(DType dtype, const Dims& sizes, const std::vector<Scalar>& values);

  DType dtype() const { return dtype_; }
  const Dims& sizes() const { return sizes_; }
  const Dims& strides() const { return strides_; }
  int64_t numel() const { return count_elements(sizes_); }
  void* data() const { return data_; }
  const std::shared_ptr<void>& owner() const { return owner_; }

  /// The number of elements from the first to the last in memory, both included.
  int64_t span() const;

  /// Another window on the same memory, starting `offset` elements after this one.
  Tensor view(Dims sizes, Dims strides, int64_t offset = 0) const;

  /// The element `offset` elements after the first.
  Scalar at(int64_t offset) const { return Scalar::load(dtype_, address(offset)); }
  void set(int64_t offset, const Scalar& value) const { value.to(dtype_).store(address(offset)); }

  /// The offset of every element, in row-major order.
  Dims offsets() const;
  std::vector<Scalar> values() const;

  /// A copy with the same strides, in memory of its own.
  Tensor clone() const;

  /// This tensor if it is row-major, else a row-major copy.
  Tensor contiguous() const;

  /// Copies the elements of a tensor of the same dtype and sizes into this one.
  void assign(const Tensor& source) const;

  /// The dtype and sizes, as in `Float(2, 3)`.
  std::string str() const;

 private:
  char* address(int64_t offset) const {
    return static_cast<char*>(data_) + offset * size_of(dtype_);
  }

  DType dtype_ = DType::kFloat32;
  Dims sizes_;
  Dims strides_;
  void* data_ = nullptr;
  std::shared_ptr<void> owner_;
};

}  // namespace fuseline
