#pragma once

#include <vector>

#include "fuseline/tensor/tensor.h"

namespace fuseline {

/// Where a tensor starts within a run of tensors whose spans of memory overlap.
struct Placement {
  int first;     ///< The tensor that starts the run; itself if it overlaps none.
  int64_t byte;  ///< The distance from the start of that tensor.

  bool operator==(const Placement&) const = default;
};

/// A placement for each of `tensors`, of which some may be null.
std::vector<Placement> find_overlaps(const std::vector<const Tensor*>& tensors);

/// For each of `tensors`, the first that is the same object, which is often itself.
std::vector<int> find_twins(const std::vector<const Tensor*>& tensors);

}  // namespace fuseline
