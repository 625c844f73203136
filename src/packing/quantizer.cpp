#include "packing/quantizer.h"

#include <array>
#include <span>

#include "ops/primitive.h"
#include "packing/rounding.h"
#include "runtime/runtime.h"
#include "tensor/evictable_memory.h"
#include "tensor/half.h"
#include "tensor/mapped_file.h"

namespace fuseline::backend {
namespace {

uint8_t to_byte(float value) { return static_cast<uint8_t>(static_cast<int>(value)); }

template <class T>
float as_float(T value) {
  return static_cast<float>(value);
}

class Quantizer {
 public:
  Quantizer(const Quantization& request, const void* source, const QuantizedWeights& result)
      : request_(request), source_(source), result_(result) {
    const Tensor& weights = request.weights;
    offsets_ = weights
                   .view({weights.sizes().begin() + 1, weights.sizes().end()},
                         {weights.strides().begin() + 1, weights.strides().end()})
                   .offsets();
  }

  /// Narrows the outputs of the groups `[begin, end)`.
  void run(int64_t begin, int64_t end) const {
    const bool has_nibbles = request_.precision == Precision::kInt4;
    std::vector<ByOutput> rows(offsets_.size());
    std::vector<ByOutput> scales(has_nibbles ? rows.size() / kNibbleGroup : 0);
    for (int64_t first = begin * kOutputsAtOnce; first < end * kOutputsAtOnce;
         first += kOutputsAtOnce) {
      const int64_t count = std::min<int64_t>(kOutputsAtOnce, request_.weights.sizes()[0] - first);
      load(rows, first, count);
      if (request_.precision == Precision::kBFloat16) {
        store<to_bfloat16>(rows, result_.values, first, count);
        continue;
      }
      rotate(rows);
      ByOutput steps{};
      if (is_floating(request_.weights.dtype()))
        steps = has_nibbles ? round_to_4_bits(rows, scales) : round_to_8_bits(rows, request_);
      const auto sums = sums_of(rows, scales);
      store<to_byte>(has_nibbles ? paired(rows) : rows, result_.values, first, count);
      if (has_nibbles) store<to_byte>(scales, result_.group_scales, first, count);
      for (int lane = 0; lane < count; ++lane) {
        result_.scales.set(first + lane, steps[lane] / static_cast<float>(request_.rotation));
        result_.sums.set(first + lane, sums[lane]);
      }
    }
  }

 private:
  void load(std::vector<ByOutput>& rows, int64_t first, int64_t count) const {
    switch (request_.weights.dtype()) {
      case DType::kBFloat16: return load<uint16_t, from_bfloat16>(rows, first, count);
      case DType::kFloat16: return load<uint16_t, from_float16>(rows, first, count);
      case DType::kInt8: return load<int8_t, as_float<int8_t>>(rows, first, count);
      default: return load<float, as_float<float>>(rows, first, count);
    }
  }

  /// The lanes past the last output repeat it.
  template <class T, auto convert>
  void load(std::vector<ByOutput>& rows, int64_t first, int64_t count) const {
    std::array<const T*, kOutputsAtOnce> starts{};
    for (int64_t lane = 0; lane < kOutputsAtOnce; ++lane) {
      starts[lane] = static_cast<const T*>(source_) +
                     (first + std::min(lane, count - 1)) * request_.weights.strides()[0];
    }
    for (size_t k = 0; k < rows.size(); ++k) {
      for (int lane = 0; lane < kOutputsAtOnce; ++lane)
        rows[k][lane] = convert(starts[lane][offsets_[k]]);
    }
  }

  template <auto convert>
  static void store(std::span<const ByOutput> rows, const Tensor& to, int64_t first,
                    int64_t count) {
    constexpr size_t kRun = 64;
    auto* values = static_cast<decltype(convert(0))*>(to.address()) + first * rows.size();
    for (size_t start = 0; start < rows.size(); start += kRun) {
      const size_t end = std::min(start + kRun, rows.size());
      for (int lane = 0; lane < count; ++lane) {
        for (size_t k = start; k < end; ++k)
          values[lane * rows.size() + k] = convert(rows[k][lane]);
      }
    }
  }

  void rotate(std::vector<ByOutput>& rows) const {
    for (size_t block = 0; block < rows.size(); block += request_.rotation) {
      for (int distance = 1; distance < request_.rotation; distance *= 2) {
        for (int index = 0; index < request_.rotation; ++index) {
          if (index & distance) continue;
          const ByOutput a = rows[block + index];
          const ByOutput b = rows[block + index + distance];
          for (int lane = 0; lane < kOutputsAtOnce; ++lane)
            rows[block + index][lane] = a[lane] + b[lane];
          for (int lane = 0; lane < kOutputsAtOnce; ++lane)
            rows[block + index + distance][lane] = a[lane] - b[lane];
        }
      }
    }
  }

  /// `scales` is empty unless there are groups.
  static std::array<int64_t, kOutputsAtOnce> sums_of(const std::vector<ByOutput>& rows,
                                                     const std::vector<ByOutput>& scales) {
    std::array<int64_t, kOutputsAtOnce> totals{};
    for (size_t first = 0; first < rows.size(); first += kNibbleGroup) {
      ByOutput sums{};
      for (size_t k = first; k < std::min(first + kNibbleGroup, rows.size()); ++k) {
        for (int lane = 0; lane < kOutputsAtOnce; ++lane) sums[lane] += rows[k][lane];
      }
      for (int lane = 0; lane < kOutputsAtOnce; ++lane)
        totals[lane] += static_cast<int64_t>(
            sums[lane] * (scales.empty() ? 1 : scales[first / kNibbleGroup][lane]));
    }
    return totals;
  }

  /// Puts the levels two to a byte, in the first half of `rows`.
  static std::span<const ByOutput> paired(std::vector<ByOutput>& rows) {
    for (size_t byte = 0; byte < rows.size() / 2; ++byte) {
      const ByOutput low = rows[byte / 4 * 8 + byte % 4];
      const ByOutput high = rows[byte / 4 * 8 + byte % 4 + 4];
      for (int lane = 0; lane < kOutputsAtOnce; ++lane)
        rows[byte][lane] = low[lane] + kNibbleZero + 16 * (high[lane] + kNibbleZero);
    }
    return std::span(rows).first(rows.size() / 2);
  }

  const Quantization& request_;
  const void* source_;
  const QuantizedWeights& result_;
  Dims offsets_;  ///< Where each step along K lies in an output's weights.
};

}  // namespace

QuantizedWeights quantize_weights(const Quantization& request, int threads) {
  Dims sizes = request.weights.sizes();
  QuantizedWeights result{.scales = Tensor::empty(DType::kFloat32, {sizes[0]}),
                          .sums = Tensor::empty(DType::kInt32, {sizes[0]})};
  if (request.precision == Precision::kInt4) {
    result.group_scales = Tensor::empty(DType::kInt8, {sizes[0], sizes.back() / kNibbleGroup});
    sizes.back() /= 2;
  }
  const DType dtype = request.precision == Precision::kBFloat16 ? DType::kBFloat16 : DType::kInt8;
  result.values = Tensor::empty_weight(dtype, sizes, row_major_strides(sizes));
  const TensorLease lease(request.weights, true);
  Quantizer quantizer(request, lease.data(), result);
  void* const argument = &quantizer;
  runtime::parallel_for([](void* const* arguments, int64_t begin, int64_t end,
                           void*) { static_cast<const Quantizer*>(*arguments)->run(begin, end); },
                        &argument, (sizes[0] + kOutputsAtOnce - 1) / kOutputsAtOnce, 1, threads);
  release_pages(request.weights);
  if (EvictableMemory* memory = request.weights.evictable()) memory->spill();
  return result;
}

}  // namespace fuseline::backend
