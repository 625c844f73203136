#pragma once

#include "fusion/nest.h"
#include "target/target.h"

namespace fuseline::backend {

/// The outputs to a side of the fastest of Winograd's methods for the nest's convolution. It is 0
/// if none applies, or the plain method is faster. The methods round differently, so the number of
/// cores has no say in it.
int choose_winograd(const Nest& nest, const Target& target);

/// Whether every run of `outputs` lines of the result is one line of patches.
bool has_whole_lines_of_patches(const Convolution& convolution, int outputs);

/// Roughly the cycles that a core computes for, on one patch with `outputs` to a side.
double winograd_patch_cycles(const Nest& nest, const Target& target, int outputs);

}  // namespace fuseline::backend
