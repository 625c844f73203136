#pragma once

#include <vector>

#include "executor/signature.h"
#include "loops/plan.h"
#include "passes/watcher.h"

namespace fuseline {

/// A graph's way down to a plan, for one call and all others of its signature.
struct Lowering {
  /// `start` is called once there is a signature, before anything else is done.
  Lowering(const Graph& source, const std::vector<Datum>& arguments, const loops::Target& target,
           const Variation& variation = {}, const passes::Watcher& watcher = {},
           const std::function<void(Lowering&)>& start = {});

  Decomposer decomposer;  ///< Holds the graph of primitives.
  Signature signature;
  Graph optimized;
  std::vector<Arg> results;  ///< Each tensor views an input or an output of the primitives.
  std::vector<Arg> inputs;   ///< The arguments as the call leaves them.
  loops::Plan plan;
};

}  // namespace fuseline
