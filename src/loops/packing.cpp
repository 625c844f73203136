#include "loops/packing.h"

#include <cstring>
#include <map>
#include <mutex>
#include <tuple>

#include <deque>
#include <numeric>
#include "loops/winograd.h"
#include "runtime/runtime.h"
#include "support/fork.h"
#include "support/ranges.h"
#include "tensor/evictable_memory.h"
#include "tensor/layout.h"
#include "tensor/mapped_file.h"

namespace fuseline::loops {
namespace {

/// Columns that are copied together. Their rows may all fall in one set of L1, which has 8 ways.
constexpr int64_t kStreams = 8;

/// Channels that are transformed together.
constexpr int64_t kChunkChannels = 32;

/// Steps of the depth that stay in the cache while their columns are filled in.
constexpr int64_t kBlockDepth = 512;

constexpr int64_t kLeastTaskElements = 1 << 15;

/// Keeps the source alive, so that its address cannot come to mean other weights.
struct Packed {
  Weights source;
  Panels panels;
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

/// `T` is the weights' own type if they are scaled, and else any type of their size. It does not
/// hold the weights, which must be leased while it packs them.
template <class T>
class Packer {
 public:
  Packer(const Weights& weights, const Packing& packing, const Tensor& panels)
      : packing_(packing),
        panels_(panels),
        factors_(mapped(factors_of(weights, packing.batch_dims),
                        [](const Scalar& factor) { return static_cast<T>(factor.real()); })) {
    for (const Tensor& part : weights.parts) {
      parts_.push_back({static_cast<T*>(part.address()), columns_, part.sizes().back(),
                        part.strides().back(), dims_of(part, 0, packing.batch_dims).offsets(),
                        dims_of(part, packing.batch_dims, part.sizes().size() - 1).offsets()});
      columns_ += part.sizes().back();
    }
  }

  /// Returns the channels' energies, for Winograd's method.
  std::vector<double> pack(const std::deque<TensorLease>& leases, int threads) {
    for (size_t part = 0; part < parts_.size(); ++part)
      parts_[part].source = static_cast<const T*>(leases[part].data());
    const int64_t channels = packing_.winograd > 0 ? std::ssize(parts_[0].depth) / 9 : 0;
    std::vector<float> by_panel(count_panels() * channels);
    for_each_panel(threads, [&](int64_t panel) {
      packing_.winograd > 0 ? transform(panel, &by_panel[panel * channels]) : pack_panel(panel);
    });
    std::vector<double> energies(channels);
    for (size_t index = 0; index < by_panel.size(); ++index)
      energies[index % channels] += by_panel[index];
    return energies;
  }

  /// Writes the weights of one part back to where they came from.
  void unpack(size_t part, int threads) const {
    for_each_panel(threads, [&](int64_t panel) { unpack_panel(panel, parts_[part]); });
  }

 private:
  struct Part {
    T* data;
    int64_t first;
    int64_t columns;
    int64_t column_stride;
    Dims batches;
    Dims depth;
    const T* source = nullptr;  ///< Where the elements are while they are packed.
  };

  int64_t panel_elements() const { return panels_.strides().end()[-3]; }
  int64_t count_panels() const { return panels_.numel() / panel_elements(); }
  T* start_of(int64_t panel) const {
    return static_cast<T*>(panels_.data()) + panel * panel_elements();
  }

  void for_each_panel(int threads, std::function<void(int64_t)> body) const {
    void* const argument = &body;
    runtime::parallel_for(
        [](void* const* arguments, int64_t begin, int64_t end, void*) {
          for (int64_t panel = begin; panel < end; ++panel)
            (*static_cast<decltype(body)*>(*arguments))(panel);
        },
        &argument, count_panels(), (kLeastTaskElements + panel_elements() - 1) / panel_elements(),
        threads);
  }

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
            part.source + part.batches[batch] + (column - part.first) * part.column_stride;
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

  void pack_panel(int64_t panel) const {
    const auto depth = std::ssize(parts_[0].depth);
    for (int64_t start = 0; start < depth; start += kBlockDepth) {
      copy(panel, start, std::min(kBlockDepth, depth - start),
           start_of(panel) + start * packing_.width);
    }
  }

  void unpack_panel(int64_t panel, const Part& part) const {
    const int64_t width = packing_.width;
    const int64_t batch = panel / panels_.sizes().end()[-3];
    const int64_t first = panel % panels_.sizes().end()[-3] * width;
    const int64_t end = std::min(first + width, part.first + part.columns);
    const auto depth = std::ssize(part.depth);
    for (int64_t start = 0; start < depth; start += kBlockDepth) {
      for (int64_t column = std::max(first, part.first); column < end; ++column) {
        const T* from = start_of(panel) + column - first;
        T* to = part.data + part.batches[batch] + (column - part.first) * part.column_stride;
        for (int64_t k = start; k < std::min(start + kBlockDepth, depth); ++k)
          to[part.depth[k]] = from[k * width];
      }
    }
  }

  /// Packs a panel for Winograd's method, and gives its share of each channel's energy.
  void transform(int64_t panel, float* energies) const {
    if constexpr (std::is_same_v<T, float>) {
      const Winograd& method = Winograd::with_outputs(packing_.winograd);
      const int64_t channels = std::ssize(parts_[0].depth) / 9;
      const int64_t width = packing_.width;
      const int64_t run = kChunkChannels * width;
      std::vector<float> taps(9 * run);
      std::vector<float> squares(run);
      for (int64_t start = 0; start < channels; start += kChunkChannels) {
        const int64_t count = std::min(kChunkChannels, channels - start);
        std::ranges::fill(squares, 0);
        for (int64_t tap = 0; tap < 9; ++tap) {
          float* tap_weights = &taps[tap * run];
          copy(panel, tap * channels + start, count, tap_weights);
          for (int64_t index = 0; index < count * width; ++index)
            squares[index] += tap_weights[index] * tap_weights[index];
        }
        for (int64_t channel = 0; channel < count; ++channel) {
          const float* row = &squares[channel * width];
          energies[start + channel] = std::reduce(row, row + width);
        }
        method.transform_taps(taps.data(), run, count * width, start_of(panel) + start * width,
                              channels * width);
      }
    }
  }

  Packing packing_;
  Tensor panels_;
  std::vector<T> factors_;
  std::vector<Part> parts_;
  int64_t columns_ = 0;
};

/// Whether the elements of `tensor` fill its extent, each in a place of its own.
bool is_dense(const Tensor& tensor) {
  Layout layout = Layout::of(tensor);
  for (IntExpr& stride : layout.strides) stride = std::abs(stride.constant_term());
  return layout.dense_order().has_value();
}

template <class T>
Panels pack_as(const Weights& weights, const Packing& packing, const Tensor& panels, int threads) {
  std::deque<TensorLease> leases;
  for (const Tensor& part : weights.parts) leases.emplace_back(part, true);
  const auto packer = std::make_shared<Packer<T>>(weights, packing, panels);
  std::vector<double> energies = packer->pack(leases, threads);
  for (size_t part = 0; part < leases.size(); ++part) {
    release_pages(weights.parts[part]);
    if (!weights.scale && packing.winograd == 0 && is_dense(weights.parts[part]))
      leases[part].allow_eviction([=] { packer->unpack(part, threads); });
  }
  return {panels, std::move(energies)};
}

Panels make_panels(const Weights& weights, const Packing& packing, int threads) {
  const Tensor& first = weights.parts.front();
  int64_t columns = 0;
  for (const Tensor& part : weights.parts) columns += part.sizes().back();
  int64_t depth = dims_of(first, packing.batch_dims, first.sizes().size() - 1).numel();
  if (packing.winograd > 0) depth = depth / 9 * Winograd::with_outputs(packing.winograd).points();

  Dims sizes = dims_of(first, 0, packing.batch_dims).sizes();
  append(sizes, Dims{(columns + packing.width - 1) / packing.width, depth, packing.width});
  const Tensor panels = Tensor::empty(first.dtype(), sizes);
  switch (first.dtype()) {
    case DType::kFloat32: return pack_as<float>(weights, packing, panels, threads);
    case DType::kFloat64: return pack_as<double>(weights, packing, panels, threads);
    case DType::kInt64: return pack_as<int64_t>(weights, packing, panels, threads);
    case DType::kInt32: return pack_as<int32_t>(weights, packing, panels, threads);
    default:
      return size_of(first.dtype()) == 2 ? pack_as<uint16_t>(weights, packing, panels, threads)
                                         : pack_as<uint8_t>(weights, packing, panels, threads);
  }
}

/// Each plan derives the scale anew, so that counts by its values, and the rest by where it lies.
Dims key_of(const Weights& weights, const Packing& packing) {
  Dims key{static_cast<int64_t>(weights.dtype()), static_cast<int64_t>(packing.batch_dims),
           packing.width, packing.winograd, std::ssize(weights.parts)};
  for (const Tensor& part : weights.parts) {
    append(key, Dims{reinterpret_cast<intptr_t>(part.address()), std::ssize(part.sizes())});
    append(key, part.sizes());
    append(key, part.strides());
  }
  for (const Scalar& factor : factors_of(weights, packing.batch_dims))
    key.push_back(static_cast<int64_t>(factor.bits()));
  return key;
}

}  // namespace

Panels pack_panels(const Weights& weights, const Packing& packing, int threads) {
  static std::mutex mutex;
  static std::map<Dims, std::weak_ptr<Packed>> in_use;

  const ForkGuard guard;
  const std::lock_guard lock(mutex);
  std::erase_if(in_use, [](const auto& entry) { return entry.second.expired(); });
  std::weak_ptr<Packed>& entry = in_use[key_of(weights, packing)];
  std::shared_ptr<Packed> packed = entry.lock();
  if (!packed)
    entry = packed =
        std::make_shared<Packed>(Packed{weights, make_panels(weights, packing, threads)});

  const Tensor& panels = packed->panels.tensor;
  return {{panels.dtype(), panels.sizes(), panels.strides(), panels.data(), packed},
          packed->panels.channel_energies};
}

}  // namespace fuseline::loops
