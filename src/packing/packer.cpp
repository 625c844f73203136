#include "packing/packer.h"

#include <cstring>
#include <deque>
#include <numeric>

#include "fuseline/support/ranges.h"
#include "fuseline/tensor/layout.h"
#include "packing/winograd.h"
#include "runtime/runtime.h"
#include "tensor/evictable_memory.h"
#include "tensor/mapped_file.h"

namespace fuseline::backend {
namespace {

/// Columns that are copied together. Their rows may all fall in one set of L1, which has 8 ways.
constexpr int64_t kStreams = 8;

/// Channels that are transformed together.
constexpr int64_t kChunkChannels = 32;

/// Steps along K whose columns are all filled in before the next steps are begun.
constexpr int64_t kChunkRows = 512;

constexpr int64_t kLeastTaskElements = 1 << 15;

Tensor dims_of(const Tensor& tensor, size_t first, size_t last) {
  const auto cut = [&](const Dims& all) {
    return Dims(all.begin() + static_cast<ptrdiff_t>(first),
                all.begin() + static_cast<ptrdiff_t>(last));
  };
  return tensor.view(cut(tensor.sizes()), cut(tensor.strides()));
}

/// `T` is the weights' own type if they are scaled, and else any type of their size. It does not
/// hold the weights, which must be leased while it packs them.
template <class T>
class Packer {
 public:
  Packer(const Packing& packing, const Tensor& panels)
      : width_(packing.width),
        winograd_(packing.winograd),
        panels_(panels),
        factors_(mapped(packing.factors(),
                        [](const Scalar& factor) { return static_cast<T>(factor.real()); })) {
    for (const Tensor& part : packing.weights.parts) {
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
    const int64_t channels = winograd_ > 0 ? std::ssize(parts_[0].rows) / 9 : 0;
    std::vector<float> by_panel(count_panels() * channels);
    for_each_panel(threads, [&](int64_t panel) {
      winograd_ > 0 ? transform(panel, &by_panel[panel * channels]) : pack_panel(panel);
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
    Dims rows;                  ///< The offset of each step along K.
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

  /// Copies `count` steps along K from `start` on, for all the columns of a panel.
  void copy(int64_t panel, int64_t start, int64_t count, T* to) const {
    const int64_t batch = panel / panels_.sizes().end()[-3];
    const int64_t first = panel % panels_.sizes().end()[-3] * width_;
    if (first + width_ > columns_) std::fill_n(to, count * width_, T());

    for (const Part& part : parts_) {
      const int64_t end = std::min(first + width_, part.first + part.columns);
      const int64_t step = part.column_stride == 1 ? width_ : kStreams;
      for (int64_t column = std::max(first, part.first); column < end; column += step) {
        const T* from =
            part.source + part.batches[batch] + (column - part.first) * part.column_stride;
        copy_columns(from, part.column_stride, &part.rows[start], count,
                     std::min(step, end - column), to + column - first);
      }
    }
    if constexpr (std::is_floating_point_v<T>) {
      const int64_t used = factors_.empty() ? 0 : std::min(width_, columns_ - first);
      const T* factors = factors_.data() + (used > 0 ? batch * columns_ + first : 0);
      for (int64_t k = 0; used > 0 && k < count; ++k) {
        for (int64_t column = 0; column < used; ++column)
          to[k * width_ + column] *= factors[column];
      }
    }
  }

  void copy_columns(const T* __restrict from, int64_t stride, const int64_t* rows, int64_t count,
                    int64_t columns, T* __restrict to) const {
    for (int64_t k = 0; k < count; ++k, to += width_) {
      const T* line = from + rows[k];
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
    const auto rows = std::ssize(parts_[0].rows);
    for (int64_t start = 0; start < rows; start += kChunkRows) {
      copy(panel, start, std::min(kChunkRows, rows - start), start_of(panel) + start * width_);
    }
  }

  void unpack_panel(int64_t panel, const Part& part) const {
    const int64_t batch = panel / panels_.sizes().end()[-3];
    const int64_t first = panel % panels_.sizes().end()[-3] * width_;
    const int64_t end = std::min(first + width_, part.first + part.columns);
    const auto rows = std::ssize(part.rows);
    for (int64_t start = 0; start < rows; start += kChunkRows) {
      for (int64_t column = std::max(first, part.first); column < end; ++column) {
        const T* from = start_of(panel) + column - first;
        T* to = part.data + part.batches[batch] + (column - part.first) * part.column_stride;
        for (int64_t k = start; k < std::min(start + kChunkRows, rows); ++k)
          to[part.rows[k]] = from[k * width_];
      }
    }
  }

  /// Packs a panel for Winograd's method, and gives its share of each channel's energy.
  void transform(int64_t panel, float* energies) const {
    if constexpr (std::is_same_v<T, float>) {
      const Winograd& method = Winograd::with_outputs(winograd_);
      const int64_t channels = std::ssize(parts_[0].rows) / 9;
      const int64_t run = kChunkChannels * width_;
      std::vector<float> taps(9 * run);
      std::vector<float> squares(run);
      for (int64_t start = 0; start < channels; start += kChunkChannels) {
        const int64_t count = std::min(kChunkChannels, channels - start);
        std::ranges::fill(squares, 0);
        for (int64_t tap = 0; tap < 9; ++tap) {
          float* tap_weights = &taps[tap * run];
          copy(panel, tap * channels + start, count, tap_weights);
          for (int64_t index = 0; index < count * width_; ++index)
            squares[index] += tap_weights[index] * tap_weights[index];
        }
        for (int64_t channel = 0; channel < count; ++channel) {
          const float* row = &squares[channel * width_];
          energies[start + channel] = std::reduce(row, row + width_);
        }
        method.transform_taps(taps.data(), run, count * width_, start_of(panel) + start * width_,
                              channels * width_);
      }
    }
  }

  int64_t width_;
  int winograd_;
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

Tensor importances_of(const std::vector<double>& energies) {
  if (energies.empty()) return {};
  const double most = std::max(std::ranges::max(energies), 1e-300);
  return Tensor::from(DType::kFloat32, {std::ssize(energies)},
                      mapped(energies, [&](double energy) { return Scalar(energy / most); }));
}

template <class T>
PackedWeights pack_as(const Packing& packing, Slabs& memory, int threads) {
  const Weights& weights = packing.weights;
  const Tensor panels = memory.empty(weights.dtype(), packing.sizes());
  std::deque<TensorLease> leases;
  for (const Tensor& part : weights.parts) leases.emplace_back(part, true);
  const auto packer = std::make_shared<Packer<T>>(packing, panels);
  const std::vector<double> energies = packer->pack(leases, threads);
  for (size_t part = 0; part < leases.size(); ++part) {
    release_pages(weights.parts[part]);
    if (!weights.scale && packing.winograd == 0 && is_dense(weights.parts[part]))
      leases[part].allow_eviction([=] { packer->unpack(part, threads); });
  }
  return {panels, importances_of(energies)};
}

/// Neighbours along K are moved together, as the elements of a matrix of wider integers.
PackedWeights pack_interleaved(const Packing& packing, Slabs& memory, int threads) {
  const bool is_int32 = packing.interleave * size_of(packing.weights.dtype()) == 4;
  Packing words = packing;
  words.interleave = 1;
  for (Tensor& part : words.weights.parts) {
    Dims sizes = part.sizes();
    Dims strides = part.strides();
    sizes.end()[-2] /= packing.interleave;
    for (int64_t& stride : strides) stride /= packing.interleave;
    strides.end()[-2] = 1;
    part = part.reinterpreted(is_int32 ? DType::kInt32 : DType::kInt16, sizes, strides, 0,
                              part.owner());
  }
  const Tensor panels = pack_weights(words, memory, threads).panels;
  const Dims sizes = packing.sizes();
  return {panels.reinterpreted(packing.weights.dtype(), sizes, row_major_strides(sizes), 0,
                               panels.owner())};
}

}  // namespace

PackedWeights pack_weights(const Packing& packing, Slabs& memory, int threads) {
  if (packing.interleave > 1) return pack_interleaved(packing, memory, threads);
  switch (const DType dtype = packing.weights.dtype()) {
    case DType::kFloat32: return pack_as<float>(packing, memory, threads);
    case DType::kFloat64: return pack_as<double>(packing, memory, threads);
    case DType::kInt64: return pack_as<int64_t>(packing, memory, threads);
    case DType::kInt32: return pack_as<int32_t>(packing, memory, threads);
    default:
      return size_of(dtype) == 2 ? pack_as<uint16_t>(packing, memory, threads)
                                 : pack_as<uint8_t>(packing, memory, threads);
  }
}

}  // namespace fuseline::backend
