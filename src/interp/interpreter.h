#pragma once

#include <vector>

#include "ir/graph.h"

namespace fuseline {

/// Runs a graph slowly and plainly, with none of the back end's code, and returns its outputs.
/// Writes reach the arguments, but not the graph's constants.
std::vector<Datum> interpret(const Graph& source, const std::vector<Datum>& arguments);

}  // namespace fuseline
