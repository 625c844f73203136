#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "fuseline/tensor/dtype.h"
#include "fuseline/tensor/scalar.h"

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

class EvictableMemory;

/// What PyTorch knows of a tensor besides its memory and its layout.
struct Provenance {
  int64_t storage_offset = 0;
  int64_t storage_size = 0;  ///< In elements. The storage reaches at least to the tensor's end.

  /// It was copied out of a storage in which it did not come first, and the rest is lost.
  bool is_excerpt = false;

  /// Its elements are the complex conjugates of those in its memory, as after `conj`.
  bool is_conjugate = false;

  /// Tells apart the objects that have one owner, as a view of all elements is from its base.
  uint64_t object = 0;
};

/// A strided window on memory. Copies share the elements. Strides count elements.
class Tensor {
 public:
  Tensor() = default;

  /// Wraps memory that starts at `data` and stays valid while `owner`, if there is one, lives.
  Tensor(DType dtype, Dims sizes, Dims strides, void* data, std::shared_ptr<void> owner = nullptr);

  /// A tensor with memory of its own, uninitialised; row-major unless `strides` are given.
  static Tensor empty(DType dtype, const Dims& sizes);
  static Tensor empty(DType dtype, const Dims& sizes, const Dims& strides);

  /// The same for a weight, which is to be filled through `address()`. If it is large, it gives up
  /// its memory once a packed copy holds its elements: see `EvictableMemory`.
  static Tensor empty_weight(DType dtype, const Dims& sizes, const Dims& strides);

  /// A row-major tensor that holds `values`, converted to `dtype`.
  static Tensor from(DType dtype, const Dims& sizes, const std::vector<Scalar>& values);

  DType dtype() const { return dtype_; }
  const Dims& sizes() const { return sizes_; }
  const Dims& strides() const { return strides_; }
  int64_t numel() const { return count_elements(sizes_); }
  const std::shared_ptr<void>& owner() const { return owner_; }

  /// The first element. The pointer stays valid for as long as the owner lives.
  void* data() const {
    if (evictable_) pin();
    return data_;
  }

  /// The same place, to be compared and not read, since a weight may have been evicted from it.
  void* address() const { return data_; }
  EvictableMemory* evictable() const { return evictable_; }

  /// The number of elements from the first to the last in memory, both included.
  int64_t span() const;

  /// Another window on the same memory, starting `offset` elements after this one.
  Tensor view(Dims sizes, Dims strides, int64_t offset = 0) const;

  /// A window of any dtype that starts `bytes` after this one, and has `owner` to keep it alive.
  Tensor reinterpreted(DType dtype, Dims sizes, Dims strides, int64_t bytes,
                       std::shared_ptr<void> owner) const;

  /// The memory from the lowest element to the highest, as a vector. Strides may be negative.
  Tensor extent() const;

  /// All of the storage, as a vector.
  Tensor storage() const;

  /// Whether the two are one object in PyTorch's sense.
  bool is_same_object(const Tensor& other) const;

  /// The element `offset` elements after the first.
  Scalar at(int64_t offset) const { return seen(Scalar::load(dtype_, element(offset))); }
  void set(int64_t offset, const Scalar& value) const {
    seen(value.to(dtype_)).store(element(offset));
  }

  /// The offset of every element, in row-major order.
  Dims offsets() const;
  std::vector<Scalar> values() const;

  /// A copy with the same strides, in memory of its own.
  Tensor clone() const;

  /// This tensor if it is row-major and no conjugate, else a row-major copy.
  Tensor contiguous() const;

  /// Copies the elements of a tensor of the same dtype and sizes into this one.
  void assign(const Tensor& source) const;

  /// The dtype and sizes, as in `Float(2, 3)`.
  std::string str() const;

  Provenance provenance;

 private:
  void pin() const;
  Scalar seen(const Scalar& value) const {
    return provenance.is_conjugate ? value.conjugate() : value;
  }
  char* element(int64_t offset) const {
    return static_cast<char*>(data()) + offset * size_of(dtype_);
  }

  DType dtype_ = DType::kFloat32;
  Dims sizes_;
  Dims strides_;
  void* data_ = nullptr;
  std::shared_ptr<void> owner_;
  EvictableMemory* evictable_ = nullptr;  ///< The owner keeps it alive.
};

}  // namespace fuseline
