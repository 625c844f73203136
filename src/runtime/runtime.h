#pragma once

// The names of `interface.h`, as the rest of Fuseline uses them.

#include <cstdint>

#include "runtime/interface.h"

namespace fuseline::runtime {

using Task = FuselineTask;
using Context = FuselineContext;
using Entry = FuselineEntry;

inline constexpr auto& call = fuseline_call;
inline constexpr auto& parallel_for = fuseline_parallel_for;
inline constexpr auto& default_thread_count = fuseline_count_processors;

}  // namespace fuseline::runtime
