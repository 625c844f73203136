#include "loops/packing.h"

#include <cstring>
#include <map>
#include <mutex>
#include <tuple>

#include "tensor/mapped_file.h"

namespace fuseline::loops {
namespace {

/// Keeps the source alive, so that its address cannot come to mean other weights.
struct Packed {
  Tensor source;
  Tensor panels;
};

template <size_t kBytes>
void pack(const Tensor& matrices, const Tensor& panels) {
  const int64_t depth = matrices.sizes().end()[-2];
  const int64_t columns = matrices.sizes().back();
  const int64_t depth_stride = matrices.strides().end()[-2];
  const int64_t column_stride = matrices.strides().back();
  const int64_t width = panels.sizes().back();
  const Dims starts = matrices
                          .view({matrices.sizes().begin(), matrices.sizes().end() - 2},
                                {matrices.strides().begin(), matrices.strides().end() - 2})
                          .offsets();

  auto* to = static_cast<char*>(panels.data());
  for (const int64_t start : starts) {
    for (int64_t first = 0; first < columns; first += width) {
      const int64_t count = std::min(width, columns - first);
      for (int64_t k = 0; k < depth; ++k, to += width * kBytes) {
        const char* from = static_cast<const char*>(matrices.data()) +
                           (start + first * column_stride + k * depth_stride) * kBytes;
        for (int64_t column = 0; column < count; ++column) {
          std::memcpy(to + column * kBytes, from + column * column_stride * kBytes, kBytes);
        }
        if (count < width) std::memset(to + count * kBytes, 0, (width - count) * kBytes);
      }
    }
  }
}

std::shared_ptr<Packed> make_packed(const Tensor& matrices, int64_t width) {
  Dims sizes = matrices.sizes();
  sizes.insert(sizes.end() - 2, (sizes.back() + width - 1) / width);
  sizes.back() = width;
  const Tensor panels = Tensor::empty(matrices.dtype(), sizes);
  switch (size_of(matrices.dtype())) {
    case 1: pack<1>(matrices, panels); break;
    case 2: pack<2>(matrices, panels); break;
    case 4: pack<4>(matrices, panels); break;
    default: pack<8>(matrices, panels);
  }
  release_pages(matrices);
  return std::make_shared<Packed>(Packed{matrices, panels});
}

}  // namespace

Tensor pack_panels(const Tensor& matrices, int64_t width) {
  using Key = std::tuple<const void*, DType, Dims, Dims, int64_t>;
  static std::mutex mutex;
  static std::map<Key, std::weak_ptr<Packed>> in_use;

  const std::lock_guard lock(mutex);
  std::erase_if(in_use, [](const auto& entry) { return entry.second.expired(); });
  std::weak_ptr<Packed>& entry =
      in_use[{matrices.data(), matrices.dtype(), matrices.sizes(), matrices.strides(), width}];
  std::shared_ptr<Packed> packed = entry.lock();
  if (!packed) entry = packed = make_packed(matrices, width);

  const Tensor& panels = packed->panels;
  return {panels.dtype(), panels.sizes(), panels.strides(), panels.data(), packed};
}

}  // namespace fuseline::loops
