#include "packing/quantizer.h"

#include <array>
#include <bit>
#include <cmath>
#include <cstring>

#include "runtime/runtime.h"
#include "target/dot_products.h"
#include "tensor/evictable_memory.h"
#include "tensor/mapped_file.h"

namespace fuseline::backend {
namespace {

/// This many outputs are taken side by side, so that each loop over them becomes a few vectors.
constexpr int kOutputs = 16;
using Lanes = std::array<float, kOutputs>;

constexpr float kLargestValue = 127;

/// The share of the error so far that each rounding tries to make up for.
constexpr float kDiffusion = 0.2F;

/// Adding this and subtracting it again rounds a float of less than 2^22 to the nearest integer.
constexpr float kRounder = 0x1.8p23F;

uint16_t to_bfloat16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  return std::isnan(value) ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

class Quantizer {
 public:
  Quantizer(const Quantization& request, const void* source, const QuantizedWeights& result)
      : request_(request), source_(static_cast<const char*>(source)), result_(result) {
    const Tensor& weights = request.weights;
    offsets_ = weights
                   .view({weights.sizes().begin() + 1, weights.sizes().end()},
                         {weights.strides().begin() + 1, weights.strides().end()})
                   .offsets();
  }

  /// Narrows the outputs of the groups `[begin, end)`.
  void run(int64_t begin, int64_t end) const {
    std::vector<Lanes> rows(offsets_.size());
    for (int64_t first = begin * kOutputs; first < end * kOutputs; first += kOutputs) {
      const int64_t count = std::min<int64_t>(kOutputs, request_.weights.sizes()[0] - first);
      load(rows, first, count);
      if (request_.dtype == DType::kBFloat16) {
        store<uint16_t>(rows, first, count, to_bfloat16);
        continue;
      }
      rotate(rows);
      const Lanes steps = choose_steps(rows);
      divide(rows, steps);
      const Lanes sums = round(rows);
      store<int8_t>(rows, first, count, [](float value) { return static_cast<int8_t>(value); });
      for (int lane = 0; lane < count; ++lane) {
        result_.scales.set(first + lane, steps[lane] / static_cast<float>(request_.rotation));
        result_.sums.set(first + lane, sums[lane]);
      }
    }
  }

 private:
  /// Lanes past the last output repeat it.
  void load(std::vector<Lanes>& rows, int64_t first, int64_t count) const {
    const DType dtype = request_.weights.dtype();
    std::array<const char*, kOutputs> starts{};
    for (int64_t lane = 0; lane < kOutputs; ++lane) {
      starts[lane] = source_ + (first + std::min(lane, count - 1)) * request_.weights.strides()[0] *
                                   size_of(dtype);
    }
    for (size_t k = 0; k < rows.size(); ++k) {
      const int64_t offset = offsets_[k] * size_of(dtype);
      for (int lane = 0; lane < kOutputs; ++lane) {
        if (dtype == DType::kFloat32) {
          std::memcpy(&rows[k][lane], starts[lane] + offset, sizeof(float));
        } else {
          rows[k][lane] = static_cast<float>(Scalar::load(dtype, starts[lane] + offset).real());
        }
      }
    }
  }

  template <class T, class Convert>
  void store(const std::vector<Lanes>& rows, int64_t first, int64_t count, Convert convert) const {
    constexpr size_t kRun = 64;
    T* values = static_cast<T*>(result_.values.address()) + first * rows.size();
    for (size_t start = 0; start < rows.size(); start += kRun) {
      const size_t end = std::min(start + kRun, rows.size());
      for (int lane = 0; lane < count; ++lane) {
        for (size_t k = start; k < end; ++k)
          values[lane * rows.size() + k] = convert(rows[k][lane]);
      }
    }
  }

  void rotate(std::vector<Lanes>& rows) const {
    for (size_t block = 0; block < rows.size(); block += request_.rotation) {
      for (int distance = 1; distance < request_.rotation; distance *= 2) {
        for (int index = 0; index < request_.rotation; ++index) {
          if (index & distance) continue;
          const Lanes a = rows[block + index];
          const Lanes b = rows[block + index + distance];
          for (int lane = 0; lane < kOutputs; ++lane) rows[block + index][lane] = a[lane] + b[lane];
          for (int lane = 0; lane < kOutputs; ++lane)
            rows[block + index + distance][lane] = a[lane] - b[lane];
        }
      }
    }
  }

  /// The greatest magnitude that the positive weights of one 16-bit sum add up to, or the negative.
  static Lanes largest_short_sum(const std::vector<Lanes>& rows) {
    Lanes largest{};
    for (size_t run = 0; run < rows.size(); run += kBoundedRun) {
      for (const size_t first : {run, run + 2}) {
        Lanes above{};
        Lanes below{};
        for (const size_t k : {first, first + 1, first + 4, first + 5}) {
          for (int lane = 0; lane < kOutputs; ++lane) {
            above[lane] += std::max(rows[k][lane], 0.0F);
            below[lane] -= std::min(rows[k][lane], 0.0F);
          }
        }
        for (int lane = 0; lane < kOutputs; ++lane)
          largest[lane] = std::max(largest[lane], std::max(above[lane], below[lane]));
      }
    }
    return largest;
  }

  /// The distance between neighbouring values of each output.
  Lanes choose_steps(const std::vector<Lanes>& rows) const {
    Lanes largest{};
    Lanes poison{};
    for (const Lanes& row : rows) {
      for (int lane = 0; lane < kOutputs; ++lane) {
        largest[lane] = std::max(largest[lane], std::abs(row[lane]));
        poison[lane] += row[lane] * 0;
      }
    }

    // Rounding moves each of the four weights of a sum by less than 1, or by a half without nudges.
    // No weight is clipped, since even a few would cost more than the finer grid gains.
    if (request_.is_bounded) largest = largest_short_sum(rows);
    const float top =
        request_.is_bounded ? kWeightBound - (request_.diffuses ? 3 : 1.25F) : kLargestValue;
    Lanes steps;
    for (int lane = 0; lane < kOutputs; ++lane)
      steps[lane] = std::max(largest[lane] / top, 0x1p-126F) + poison[lane];
    return steps;
  }

  /// An output whose step is NaN gets zeros.
  static void divide(std::vector<Lanes>& rows, const Lanes& steps) {
    for (Lanes& row : rows) {
      for (int lane = 0; lane < kOutputs; ++lane) {
        const float value = row[lane] / steps[lane];
        row[lane] = value == value ? value : 0;
      }
    }
  }

  /// Rounds each channel's taps in turn, each by less than 1, and returns the sums of the results.
  Lanes round(std::vector<Lanes>& rows) const {
    constexpr float kLargestNudge = 0.49F;
    const float diffusion = request_.diffuses ? kDiffusion : 0;
    const size_t channels = request_.weights.sizes().back();
    Lanes errors{};
    Lanes sums{};
    for (size_t channel = 0; channel < channels; ++channel) {
      for (size_t k = channel; k < rows.size(); k += channels) {
        for (int lane = 0; lane < kOutputs; ++lane) {
          const float exact = rows[k][lane];
          const float nudge =
              std::min(std::max(errors[lane] * diffusion, -kLargestNudge), kLargestNudge);
          const float whole = exact + nudge + kRounder - kRounder;
          errors[lane] += exact - whole;
          sums[lane] += whole;
          rows[k][lane] = whole;
        }
      }
    }
    return sums;
  }

  const Quantization& request_;
  const char* source_;
  const QuantizedWeights& result_;
  Dims offsets_;  ///< Where each step along K lies in an output's weights.
};

}  // namespace

QuantizedWeights quantize_weights(const Quantization& request, int threads) {
  const Dims& sizes = request.weights.sizes();
  const QuantizedWeights result{
      Tensor::empty_weight(request.dtype, sizes, row_major_strides(sizes)),
      Tensor::empty(DType::kFloat32, {sizes[0]}), Tensor::empty(DType::kInt32, {sizes[0]})};
  const TensorLease lease(request.weights, true);
  Quantizer quantizer(request, lease.data(), result);
  void* const argument = &quantizer;
  runtime::parallel_for([](void* const* arguments, int64_t begin, int64_t end,
                           void*) { static_cast<const Quantizer*>(*arguments)->run(begin, end); },
                        &argument, (sizes[0] + kOutputs - 1) / kOutputs, 1, threads);
  release_pages(request.weights);
  if (EvictableMemory* memory = request.weights.evictable()) memory->spill();
  return result;
}

}  // namespace fuseline::backend
