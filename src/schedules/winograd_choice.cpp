#include "schedules/winograd_choice.h"

#include "fuseline/support/ranges.h"
#include "packing/winograd.h"
#include "schedules/winograd_patches.h"
#include "tensor/guards.h"

namespace fuseline::backend {
namespace {

using DType::kFloat32;

/// The cycles of a core, by what it spends them on.
struct Cycles {
  double arithmetic;
  double memory;
  double transforms;

  double total() const {
    return std::max(arithmetic, memory) + std::min(arithmetic, memory) / 4 + transforms;
  }
};

/// `patches` have `outputs` to a side, or are single outputs if that is 0. Weights come from
/// memory, so a method with more points needs more patches to pay.
Cycles cycles_for(const Nest& nest, const Target& target, int64_t patches, int outputs) {
  const int64_t channels = pin(nest.convolution.value().channel.extent());
  const int64_t filters = pin(nest.axes[2].extent());
  const int64_t points = outputs > 0 ? Winograd::with_outputs(outputs).points() : 9;
  const double products_per_cycle =
      target.lanes(kFloat32) * DotProduct::multiply_add(kFloat32).per_cycle;
  const double weights_per_cycle = 1.0 * target.memory_bytes_per_cycle / size_of(kFloat32);
  const double transformed_per_cycle = target.lanes(kFloat32) / 4.0;

  const auto weights = static_cast<double>(points * channels * filters);
  const auto moved = static_cast<double>(outputs > 0 ? patches * points * (channels + filters) : 0);
  return {static_cast<double>(patches) * weights / products_per_cycle, weights / weights_per_cycle,
          moved / transformed_per_cycle};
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

  int best = 0;
  double least = cycles_for(nest, target, estimate(nest.axes[1].extent()), 0).total();
  for (const int outputs : {2, 4}) {
    const int64_t patches = estimate(product(WinogradPatches::count(convolution, outputs)));
    const double cycles = cycles_for(nest, target, patches, outputs).total();
    if (cycles < least) best = outputs;
    least = std::min(least, cycles);
  }
  return best;
}

bool has_whole_lines_of_patches(const Convolution& convolution, int outputs) {
  return convolution.image.extent() == 1 || floor_mod(convolution.spatial[0].outputs, outputs) == 0;
}

double winograd_patch_cycles(const Nest& nest, const Target& target, int outputs) {
  const Cycles cycles = cycles_for(nest, target, 1, outputs);
  return cycles.arithmetic + cycles.transforms;
}

}  // namespace fuseline::backend
