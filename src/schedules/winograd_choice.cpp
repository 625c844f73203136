#include "schedules/winograd_choice.h"

#include "fuseline/support/ranges.h"
#include "packing/winograd.h"
#include "schedules/winograd_patches.h"
#include "tensor/guards.h"

namespace fuseline::backend {
namespace {

using DType::kFloat32;

/// Roughly the cycles of a core, if `patches` each take `points` products for a pair of a channel
/// and a filter. Weights come from memory, so a method with more points needs more patches to pay.
double cycles_for(const Target& target, int64_t patches, int64_t points, int64_t channels,
                  int64_t filters, bool transforms) {
  const double products_per_cycle =
      target.lanes(kFloat32) * DotProduct::multiply_add(kFloat32).per_cycle;
  const double weights_per_cycle = 1.0 * target.memory_bytes_per_cycle / size_of(kFloat32);
  const double transformed_per_cycle = target.lanes(kFloat32) / 4.0;

  const auto weights = static_cast<double>(points * channels * filters);
  const double arithmetic = static_cast<double>(patches) * weights / products_per_cycle;
  const double memory = weights / weights_per_cycle;
  const double moved =
      transforms ? static_cast<double>(patches * points * (channels + filters)) : 0;
  return std::max(arithmetic, memory) + std::min(arithmetic, memory) / 4 +
         moved / transformed_per_cycle;
}

}  // namespace

int choose_winograd(const Nest& nest, const Target& target) {
  const Convolution& convolution = nest.convolution.value();
  const std::optional<Weights>& weights = nest.gemm.value().weights;
  const auto is_plain = [](const Convolution::SpatialAxis& axis) {
    return axis.taps == 3 && axis.stride == 1 && axis.dilation == 1;
  };
  if (!weights || weights->dtype() != kFloat32 || nest.gemm.value().left.dtype != kFloat32 ||
      nest.gemm.value().sums != kFloat32 || convolution.spatial.size() != 2 ||
      !all_of(convolution.spatial, is_plain) || nest.axes[0].extent() != 1)
    return 0;

  const int64_t channels = pin(convolution.channel.extent());
  const int64_t filters = pin(nest.axes[2].extent());
  int best = 0;
  double least = cycles_for(target, estimate(nest.axes[1].extent()), 9, channels, filters, false);
  for (const int outputs : {2, 4}) {
    const double cycles =
        cycles_for(target, estimate(product(WinogradPatches::count(convolution, outputs))),
                   Winograd::with_outputs(outputs).points(), channels, filters, true);
    if (cycles < least) best = outputs;
    least = std::min(least, cycles);
  }
  return best;
}

}  // namespace fuseline::backend
