#pragma once

// The built-in passes by name, for a pass manager.

#include <string_view>
#include <vector>

#include "fuseline/ir/graph.h"
#include "fuseline/passes/pass_manager.h"

namespace fuseline::passes {

/// The pass `name`, as in `cse` or `remove_output=0`. Throws `InvalidProgram` if there is none.
Pass<Graph> named(std::string_view name);

struct PassSummary {
  std::string_view name;
  std::string_view purpose;
};

std::vector<PassSummary> summaries();

}  // namespace fuseline::passes
