#include "tensor/slabs.h"

#include <sys/mman.h>
#include <unistd.h>

#include "tensor/pages.h"

namespace fuseline {
namespace {

constexpr size_t kSlabBytes = 32 * kHugePage;

/// A smaller tensor is not worth a huge page, and a larger one has enough of its own.
constexpr size_t kLeastSlabTensor = size_t{96} << 10;
constexpr size_t kMostSlabTensor = kSlabBytes / 4;

}  // namespace

Tensor Slabs::empty(DType dtype, const Dims& sizes) {
  const size_t bytes = round_up(count_elements(sizes) * size_of(dtype), getpagesize());
  if (bytes < kLeastSlabTensor || bytes > kMostSlabTensor) return Tensor::empty(dtype, sizes);

  std::shared_ptr<char> slab = slab_.lock();
  if (!slab || used_ + bytes > kSlabBytes) {
    slab_ = slab = {map_pages(kSlabBytes), [](char* start) { munmap(start, kSlabBytes); }};
    prefer_huge_pages(slab.get(), kSlabBytes);
    used_ = 0;
  }
  char* data = slab.get() + used_;
  used_ += bytes;
  const auto release = [slab, bytes](void* start) { madvise(start, bytes, MADV_DONTNEED); };
  return {dtype, sizes, row_major_strides(sizes), data, std::shared_ptr<void>(data, release)};
}

}  // namespace fuseline
