#pragma once

#include <string>

#include "packing/weight_store.h"
#include "schedules/schedule.h"

namespace fuseline::backend {

/// A program in which each buffer that asks for a packing has its `constant`.
struct PackedProgram : ScheduledProgram {
  /// A line for each of those buffers. The rest is as it was scheduled.
  std::string str() const;
};

/// Takes the packed weights from `store`, which makes those that it lacks on `threads` threads.
PackedProgram pack(ScheduledProgram program, WeightStore& store, int threads);

}  // namespace fuseline::backend
