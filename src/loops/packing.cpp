#include "loops/packing.h"

#include <cstring>
#include <map>
#include <mutex>
#include <tuple>

#include "loops/tile.h"
#include "loops/winograd.h"
#include "runtime/runtime.h"
#include "support/ranges.h"
#include "tensor/mapped_file.h"

namespace fuseline::loops {
namespace {

/// Columns that are copied together. Their rows may all fall in one set of L1, which has 8 ways.
constexpr int64_t kStreams = 8;

/// Channels that are transformed together, on the stack.
constexpr int64_t kChunkChannels = 32;
constexpr int64_t kMaxWinogradWidth =
    int64_t{Tile::kMaxVectors} * kAvx512.vector_bytes / sizeof(float);

constexpr int64_t kLeastTaskElements = 1 << 15;

/// Keeps the source alive, so that its address cannot come to mean other weights.
struct Packed {
  Weights source;
  Tensor panels;
};

Tensor dims_of(const Tensor& tensor, size_t first, size_t last) {
  const auto cut = [&](const Dims& all) {
    return Dims(all.begin() + static_cast<ptrdiff_t>(first),
                all.begin() + static_cast<ptrdiff_t>(last));
  };
  return tensor.view(cut(tensor.sizes()), cut(tensor.strides()));
}

/// The factor of each column of each matrix, in order.
std::vector<Scalar> factors_of(const Weights& weights, size_t batch_dims) {
  if (!weights.scale) return {};
  Dims sizes = weights.scale->sizes();
  std::fill(sizes.begin() + static_cast<ptrdiff_t>(batch_dims), sizes.end() - 1, 1);
  return weights.scale->view(sizes, weights.scale->strides()).values();
}

/// `T` is the weights' own type if they are scaled, and else any type of their size.
template <class T>
class Packer {
 public:
  Packer(const Weights& weights, const Packing& packing, const Tensor& panels)
      : packing_(packing),
        panels_(panels),
        factors_(mapped(factors_of(weights, packing.batch_dims),
                        [](const Scalar& factor) { return static_cast<T>(factor.real()); })) {
    for (const Tensor& part : weights.parts) {
      parts_.push_back({static_cast<const T*>(part.data()), columns_, part.sizes().back(),
                        part.strides().back(), dims_of(part, 0, packing.batch_dims).offsets(),
                        dims_of(part, packing.batch_dims, part.sizes().size() - 1).offsets()});
      columns_ += part.sizes().back();
    }
  }

  void run(int threads) {
    void* const self = this;
    const int64_t each = panels_.strides().end()[-3];
    runtime::parallel_for(
        [](void* const* arguments, int64_t begin, int64_t end) {
          for (int64_t panel = begin; panel < end; ++panel)
            static_cast<const Packer*>(*arguments)->pack(panel);
        },
        &self, panels_.numel() / each, (kLeastTaskElements + each - 1) / each, threads);
  }

 private:
  struct Part {
    const T* data;
    int64_t first;
    int64_t columns;
    int64_t column_stride;
    Dims batches;
    Dims depth;
  };

  /// Copies `count` steps of the depth from `start` on, for all the columns of a panel.
  void copy(int64_t panel, int64_t start, int64_t count, T* to) const {
    const int64_t width = packing_.width;
    const int64_t batch = panel / panels_.sizes().end()[-3];
    const int64_t first = panel % panels_.sizes().end()[-3] * width;
    if (first + width > columns_) std::fill_n(to, count * width, T());

    for (const Part& part : parts_) {
      const int64_t end = std::min(first + width, part.first + part.columns);
      const int64_t step = part.column_stride == 1 ? width : kStreams;
      for (int64_t column = std::max(first, part.first); column < end; column += step) {
        const T* from =
            part.data + part.batches[batch] + (column - part.first) * part.column_stride;
        copy_columns(from, part.column_stride, &part.depth[start], count,
                     std::min(step, end - column), to + column - first);
      }
    }
    if constexpr (std::is_floating_point_v<T>) {
      const int64_t used = factors_.empty() ? 0 : std::min(width, columns_ - first);
      const T* factors = factors_.data() + (used > 0 ? batch * columns_ + first : 0);
      for (int64_t k = 0; used > 0 && k < count; ++k) {
        for (int64_t column = 0; column < used; ++column) to[k * width + column] *= factors[column];
      }
    }
  }

  void copy_columns(const T* __restrict from, int64_t stride, const int64_t* depth, int64_t count,
                    int64_t columns, T* __restrict to) const {
    for (int64_t k = 0; k < count; ++k, to += packing_.width) {
      const T* line = from + depth[k];
      if (stride == 1) {
        std::memcpy(to, line, columns * sizeof(T));
      } else if (columns == kStreams) {
        for (int64_t column = 0; column < kStreams; ++column) to[column] = line[column * stride];
      } else {
        for (int64_t column = 0; column < columns; ++column) to[column] = line[column * stride];
      }
    }
  }

  void pack(int64_t panel) const {
    T* to = static_cast<T*>(panels_.data()) + panel * panels_.strides().end()[-3];
    const auto depth = std::ssize(parts_[0].depth);
    if (packing_.winograd == 0) {
      // A stretch at a time, which stays in the cache while its columns are filled in.
      constexpr int64_t kStretch = 512;
      for (int64_t start = 0; start < depth; start += kStretch)
        copy(panel, start, std::min(kStretch, depth - start), to + start * packing_.width);
    } else if constexpr (std::is_same_v<T, float>) {
      const Winograd& method = Winograd::with_outputs(packing_.winograd);
      const int64_t channels = depth / 9;
      constexpr int64_t kRun = kChunkChannels * kMaxWinogradWidth;
      float taps[9 * kRun];
      for (int64_t start = 0; start < channels; start += kChunkChannels) {
        const int64_t count = std::min(kChunkChannels, channels - start);
        for (int64_t tap = 0; tap < 9; ++tap)
          copy(panel, tap * channels + start, count, taps + tap * kRun);
        method.transform_taps(taps, kRun, count * packing_.width, to + start * packing_.width,
                              channels * packing_.width);
      }
    }
  }

  const Packing& packing_;
  const Tensor& panels_;
  std::vector<T> factors_;
  std::vector<Part> parts_;
  int64_t columns_ = 0;
};

std::shared_ptr<Packed> make_packed(const Weights& weights, const Packing& packing, int threads) {
  const Tensor& first = weights.parts.front();
  int64_t columns = 0;
  for (const Tensor& part : weights.parts) columns += part.sizes().back();
  int64_t depth = dims_of(first, packing.batch_dims, first.sizes().size() - 1).numel();
  if (packing.winograd > 0) depth = depth / 9 * Winograd::with_outputs(packing.winograd).points();

  Dims sizes = dims_of(first, 0, packing.batch_dims).sizes();
  append(sizes, Dims{(columns + packing.width - 1) / packing.width, depth, packing.width});
  const Tensor panels = Tensor::empty(first.dtype(), sizes);
  const auto pack_as = [&](auto element) {
    Packer<decltype(element)>(weights, packing, panels).run(threads);
  };
  switch (first.dtype()) {
    case DType::kFloat32: pack_as(float()); break;
    case DType::kFloat64: pack_as(double()); break;
    case DType::kInt64: pack_as(int64_t()); break;
    case DType::kInt32: pack_as(int32_t()); break;
    default: size_of(first.dtype()) == 2 ? pack_as(uint16_t()) : pack_as(uint8_t());
  }
  for (const Tensor& part : weights.parts) release_pages(part);
  return std::make_shared<Packed>(Packed{weights, panels});
}

/// Each plan derives the scale anew, so that counts by its values, and the rest by where it lies.
Dims key_of(const Weights& weights, const Packing& packing) {
  Dims key{static_cast<int64_t>(weights.dtype()), static_cast<int64_t>(packing.batch_dims),
           packing.width, packing.winograd, std::ssize(weights.parts)};
  for (const Tensor& part : weights.parts) {
    append(key, Dims{reinterpret_cast<intptr_t>(part.data()), std::ssize(part.sizes())});
    append(key, part.sizes());
    append(key, part.strides());
  }
  for (const Scalar& factor : factors_of(weights, packing.batch_dims))
    key.push_back(static_cast<int64_t>(factor.bits()));
  return key;
}

}  // namespace

Tensor pack_panels(const Weights& weights, const Packing& packing, int threads) {
  static std::mutex mutex;
  static std::map<Dims, std::weak_ptr<Packed>> in_use;

  const std::lock_guard lock(mutex);
  std::erase_if(in_use, [](const auto& entry) { return entry.second.expired(); });
  std::weak_ptr<Packed>& entry = in_use[key_of(weights, packing)];
  std::shared_ptr<Packed> packed = entry.lock();
  if (!packed) entry = packed = make_packed(weights, packing, threads);

  const Tensor& panels = packed->panels;
  return {panels.dtype(), panels.sizes(), panels.strides(), panels.data(), packed};
}

}  // namespace fuseline::loops
