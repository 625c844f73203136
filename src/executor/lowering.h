#pragma once

#include <vector>

#include "executor/signature.h"
#include "loops/plan.h"
#include "passes/watcher.h"

namespace fuseline {

/// Runs the passes on ATen operators, for the calls of one signature.
void optimize_for(Graph& graph, const Signature& signature, const passes::Watcher& watcher);

/// A graph's way down to a plan, for one call and all others of its signature.
struct Lowering {
  /// `start` is called once there is a signature, before anything else is done.
  Lowering(const Graph& source, const std::vector<Datum>& arguments, const loops::Target& target,
           const Variation& variation = {}, const passes::Watcher& watcher = {},
           const std::function<void(Lowering&)>& start = {});

  // For `start` to set.
  bool may_split = false;     ///< What cannot be one plan gets an `obstacle`, and is not refused.
  bool has_fallback = false;  ///< So does what needs an operator that Fuseline lacks.

  Decomposer decomposer;  ///< Holds the graph of primitives.
  Signature signature;
  Graph optimized;
  std::vector<Arg> results;  ///< Each tensor views an input or an output of the primitives.
  std::vector<Arg> inputs;   ///< The arguments as the call leaves them.
  loops::Plan plan;

  /// The node in the body of `optimized` because of which there is no plan; or null.
  const Node* obstacle = nullptr;
};

}  // namespace fuseline
