#pragma once

#include <string>

#include "fuseline/ir/graph.h"

namespace fuseline {

/// A drawing of `graph` in Graphviz's DOT language: a box for each node, an arrow for each use,
/// and a frame around each block. Constants are written into the boxes that use them.
std::string to_dot(const Graph& graph);

}  // namespace fuseline
