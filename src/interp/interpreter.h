#pragma once

#include <vector>

#include "ir/graph.h"

namespace fuseline {

/// Runs a graph slowly and plainly, with none of the back end's code, and returns its outputs.
/// Writes reach the arguments, but not the graph's constants.
std::vector<Datum> interpret(const Graph& source, const std::vector<Datum>& arguments);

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
