#pragma once

#include <vector>

#include "fuseline/ir/graph.h"

namespace fuseline {

/// An argument whose sizes or strides a run has changed in place.
struct ReshapedArgument {
  Tensor before;
  Tensor after;
};

/// Runs a graph slowly and plainly, with none of the back end's code, and returns its outputs.
/// Writes reach the arguments, but not the graph's constants. A `Tensor` cannot change its layout,
/// so such changes are added to `reshaped`, if that is given.
std::vector<Datum> interpret(const Graph& source, const std::vector<Datum>& arguments,
                             std::vector<ReshapedArgument>* reshaped = nullptr);

/// Follows a run of the interpreter. Each function may throw, to end the run.
class RunWatcher {
 public:
  virtual ~RunWatcher() = default;

  /// `node`, which may be the tail of a block, is about to run.
  virtual void before(const Node& node, const std::vector<Datum>& arguments) = 0;
  virtual void defined(const Value& value, const Datum& contents) = 0;

  /// The results of a node that the interpreter does not support.
  virtual std::vector<Datum> stand_in(const Node& node, const std::vector<Datum>& arguments) = 0;
};

/// Runs a well-formed graph for `watcher` alone. Writes reach its arguments and its constants.
void watch(const Graph& graph, const std::vector<Datum>& arguments, RunWatcher& watcher);

}  // namespace fuseline
