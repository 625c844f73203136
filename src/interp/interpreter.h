#pragma once

#include <vector>

#include "ir/graph.h"

namespace fuseline {

/// Runs `graph` slowly and plainly, with none of the back end's code, and returns its outputs.
std::vector<Datum> interpret(const Graph& graph, const std::vector<Datum>& arguments);

}  // namespace fuseline
