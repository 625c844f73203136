#pragma once

// A view of the passes that the compiler runs. Unlike a pass manager, these functions let an error
// keep its type, since it is about the program.

#include <functional>
#include <string>
#include <vector>

#include "ir/graph.h"
#include "passes/pass_manager.h"

namespace fuseline {
class Arg;
}

namespace fuseline::passes {

/// Is shown the graph after each pass. It may be empty.
using Watcher = std::function<void(const Graph&, const PassOutcome&)>;

/// Runs `pass`, and returns what that does.
bool run_watched(std::string name, const std::function<bool(Graph&)>& pass, Graph& graph,
                 const Watcher& watcher);

/// `optimize`, with each of its passes shown to `watcher`; for arguments like `patterns`, if given.
bool optimize_watched(Graph& graph, const Watcher& watcher,
                      const std::vector<Arg>* patterns = nullptr);

}  // namespace fuseline::passes
