#pragma once

#include <string>
#include <vector>

#include "plan/pack.h"

namespace fuseline::backend {

/// Where a buffer lies during a call.
struct Location {
  enum class Kind : uint8_t { kArgument, kConstant, kArena };

  Kind kind = Kind::kArena;
  IntExpr position;  ///< An index among the arguments or the constants, or a byte offset.
};

/// All that a call does: kernels, over the arguments, the constants and one arena.
struct Plan : ScheduledProgram {
  std::vector<Location> locations;  ///< One for each buffer.
  std::vector<Tensor> constants;
  IntExpr arena_bytes;
  int64_t scratch_bytes = 0;  ///< The most that a kernel needs for each thread.

  std::string str() const;
};

/// Gives a place to each buffer that is used. Temporaries share the arena where they are not alive
/// at once.
Plan plan_memory(PackedProgram program);

}  // namespace fuseline::backend
