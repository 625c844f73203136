#include "fuseline/tensor/tensor.h"

#include <cstring>

#include "fuseline/support/error.h"
#include "fuseline/support/ranges.h"
#include "tensor/buffer_pool.h"
#include "tensor/evictable_memory.h"

namespace fuseline {
namespace {

std::string sizes_text(const Dims& sizes) {
  return join(sizes, [](int64_t size) { return std::to_string(size); });
}

int64_t span_of(const Dims& sizes, const Dims& strides) {
  if (count_elements(sizes) == 0) return 0;
  int64_t span = 1;
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    if (sizes[dim] == 1) continue;
    if (strides[dim] < 0 || strides[dim] > (kMaxElements - span) / (sizes[dim] - 1)) {
      fail("a tensor of sizes [{}] cannot have the strides [{}]", sizes_text(sizes),
           sizes_text(strides));
    }
    span += (sizes[dim] - 1) * strides[dim];
  }
  return span;
}

}  // namespace

int64_t count_elements(const Dims& sizes) {
  require(sizes.size() <= kMaxRank, "a tensor may have at most {} dimensions", kMaxRank);
  int64_t count = 1;
  for (const int64_t size : sizes) {
    if (size < 0) fail("the sizes [{}] include a negative one", sizes_text(sizes));
    if (size > kMaxElements / count) fail("the sizes [{}] are too large", sizes_text(sizes));
    count *= std::max<int64_t>(size, 1);
  }
  return contains(sizes, 0) ? 0 : count;
}

Dims row_major_strides(const Dims& sizes) {
  count_elements(sizes);
  Dims strides(sizes.size());
  int64_t stride = 1;
  for (size_t dim = sizes.size(); dim-- > 0;) {
    strides[dim] = stride;
    stride *= std::max<int64_t>(sizes[dim], 1);
  }
  return strides;
}

std::shared_ptr<void> allocate_elements(DType dtype, int64_t count) {
  require<ExecutionError>(count >= 0 && count <= kMaxElements,
                          "a tensor of {} elements is too large", count);
  return {BufferPool::for_tensors().take(count * size_of(dtype)),
          [](void* block) { BufferPool::for_tensors().give_back(block); }};
}

Tensor::Tensor(DType dtype, Dims sizes, Dims strides, void* data, std::shared_ptr<void> owner)
    : dtype_(dtype),
      sizes_(std::move(sizes)),
      strides_(std::move(strides)),
      data_(data),
      owner_(std::move(owner)) {
  require(sizes_.size() == strides_.size(), "a tensor needs as many strides as sizes");
}

Tensor Tensor::empty(DType dtype, const Dims& sizes) {
  return empty(dtype, sizes, row_major_strides(sizes));
}

Tensor Tensor::empty(DType dtype, const Dims& sizes, const Dims& strides) {
  require(sizes.size() == strides.size(), "a tensor needs as many strides as sizes");
  const int64_t span = span_of(sizes, strides);
  const std::shared_ptr<void> block = allocate_elements(dtype, span);
  Tensor tensor(dtype, sizes, strides, block.get(), block);
  tensor.provenance.storage_size = span;
  return tensor;
}

Tensor Tensor::empty_weight(DType dtype, const Dims& sizes, const Dims& strides) {
  const int64_t bytes = Tensor(dtype, sizes, strides, nullptr).span() * size_of(dtype);
  if (bytes < EvictableMemory::kLeastBytes) return empty(dtype, sizes, strides);
  const auto memory = std::make_shared<EvictableMemory>(bytes);
  Tensor tensor(dtype, sizes, strides, memory->start(), {memory, memory->start()});
  tensor.evictable_ = memory.get();
  return tensor;
}

void Tensor::pin() const { evictable_->pin(); }

Tensor Tensor::from(DType dtype, const Dims& sizes, const std::vector<Scalar>& values) {
  require(count_elements(sizes) == std::ssize(values), "{} values do not fill the sizes [{}]",
          values.size(), sizes_text(sizes));
  Tensor result = empty(dtype, sizes);
  for (int64_t index = 0; index < std::ssize(values); ++index) result.set(index, values[index]);
  return result;
}

int64_t Tensor::span() const { return span_of(sizes_, strides_); }

Tensor Tensor::view(Dims sizes, Dims strides, int64_t offset) const {
  Tensor result =
      reinterpreted(dtype_, std::move(sizes), std::move(strides), offset * size_of(dtype_), owner_);
  result.provenance = provenance;
  result.provenance.storage_offset += offset;
  return result;
}

Tensor Tensor::reinterpreted(DType dtype, Dims sizes, Dims strides, int64_t bytes,
                             std::shared_ptr<void> owner) const {
  Tensor result(dtype, std::move(sizes), std::move(strides), static_cast<char*>(data_) + bytes,
                std::move(owner));
  result.evictable_ = evictable_;
  return result;
}

Tensor Tensor::extent() const {
  int64_t lowest = 0;
  for (size_t dim = 0; dim < sizes_.size(); ++dim)
    lowest += std::min<int64_t>(strides_[dim], 0) * (sizes_[dim] - 1);
  const Dims distances = mapped(strides_, [](int64_t stride) { return std::abs(stride); });
  return view({span_of(sizes_, distances)}, {1}, lowest);
}

Tensor Tensor::storage() const {
  const int64_t offset = provenance.storage_offset;
  // PyTorch gives an empty tensor no address, so the rest of its storage cannot be found.
  return view({data_ ? std::max(provenance.storage_size, offset + span()) : 0}, {1}, -offset);
}

bool Tensor::is_same_object(const Tensor& other) const {
  return (owner_ || data_) && data_ == other.data_ && owner_ == other.owner_ &&
         provenance.object == other.provenance.object && dtype_ == other.dtype_ &&
         sizes_ == other.sizes_ && strides_ == other.strides_;
}

Dims Tensor::offsets() const {
  Dims offsets(numel());
  if (offsets.empty()) return offsets;
  int64_t filled = 1;
  for (size_t dim = sizes_.size(); dim-- > 0;) {
    for (int64_t index = filled; index < filled * sizes_[dim]; ++index) {
      offsets[index] = offsets[index - filled] + strides_[dim];
    }
    filled *= sizes_[dim];
  }
  return offsets;
}

std::vector<Scalar> Tensor::values() const {
  return mapped(offsets(), [&](int64_t offset) { return at(offset); });
}

Tensor Tensor::clone() const {
  Tensor copy = empty(dtype_, sizes_, strides_);
  if (numel() > 0) std::memcpy(copy.data_, TensorLease(*this).data(), span() * size_of(dtype_));
  copy.provenance.is_excerpt = provenance.is_excerpt || provenance.storage_offset != 0;
  copy.provenance.is_conjugate = provenance.is_conjugate;
  return copy;
}

Tensor Tensor::contiguous() const {
  if (strides_ == row_major_strides(sizes_) && !provenance.is_conjugate) return *this;
  Tensor copy = empty(dtype_, sizes_);
  copy.assign(*this);
  return copy;
}

void Tensor::assign(const Tensor& source) const {
  const Dims to = offsets();
  const Dims from = source.offsets();
  for (size_t index = 0; index < to.size(); ++index) {
    if (provenance.is_conjugate == source.provenance.is_conjugate) {
      std::memmove(element(to[index]), source.element(from[index]), size_of(dtype_));
    } else {
      set(to[index], source.at(from[index]));
    }
  }
}

std::string Tensor::str() const {
  return fmt::format("{}({})", info(dtype_).ir_name, sizes_text(sizes_));
}

}  // namespace fuseline
