#pragma once

#include <string>
#include <vector>

#include "ir/graph.h"
#include "loops/kernel.h"
#include "loops/target.h"

namespace fuseline::loops {

/// Where a kernel's parameter points during a call.
struct Location {
  enum class Kind : uint8_t { kArgument, kConstant, kArena };

  Kind kind;
  IntExpr position;  ///< An index among the inputs and outputs or the constants, or a byte offset.
  int64_t offset = 0;  ///< In bytes, from there.
};

/// What to say when one of a kernel's checks fails.
struct Check {
  std::string complaint;  ///< If it is empty, an index is out of range.
  std::string operation;
  std::string whereabouts;
};

/// What a step does, for profiles and reports.
struct Work {
  std::string schedule;            ///< As in `matmul`.
  std::vector<const Node*> nodes;  ///< The primitives that it computes.
  IntExpr operations;              ///< Of arithmetic; a multiply-add counts as two.
  IntExpr bytes;                   ///< Of all that it reads and writes, each counted once.
};

struct Step {
  int kernel;
  std::vector<Location> parameters;
  std::vector<Check> checks;
  Work work;
};

/// All that a call does: kernels, in order, over the arguments, the constants and one arena.
struct Plan {
  std::vector<Kernel> kernels;  ///< No two are equal.
  std::vector<Step> steps;
  std::vector<Tensor> constants;
  IntExpr arena_bytes;

  std::string str() const;
};

/// Fuses, schedules and lays out a graph of primitives.
Plan make_plan(const Graph& primitives, const Target& target);

}  // namespace fuseline::loops
