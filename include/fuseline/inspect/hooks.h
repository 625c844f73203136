#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "fuseline/ir/graph.h"
#include "fuseline/passes/pass_manager.h"

namespace fuseline::passes {

/// What to do after each pass on a graph.
struct Hooks {
  bool verify = false;  ///< Fail unless the graph is well formed.
  bool time = false;    ///< Report how long the pass took.
  bool print = false;   ///< Report the graph.
  bool diff = false;    ///< Report the lines of the graph that changed.

  /// Interpret the graph on copies of these arguments, and fail if the pass changed its results or
  /// what it writes to them. Results are compared without their nesting in lists and tuples.
  std::optional<std::vector<Datum>> compare;

  /// If not empty, a failure saves here the graph that the failing pass was given.
  std::string reproducer;

  /// Takes the reports, in whole lines. If empty, they go to the standard error.
  std::function<void(const std::string&)> report;
};

/// The hooks that `wanted` asks for. They keep state, so they serve one run at a time.
std::vector<Hook<Graph>> make_hooks(const Hooks& wanted);

}  // namespace fuseline::passes
