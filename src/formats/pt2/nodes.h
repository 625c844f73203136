#pragma once

#include <vector>

#include "formats/graph_builder.h"
#include "formats/json.h"

namespace fuseline::pt2 {

/// Appends the nodes of a serialised graph, given a value for each of its inputs, and returns its
/// outputs. An operator that Fuseline lacks becomes a node all the same, so that all are named at
/// once when the graph is run.
std::vector<Value*> import_nodes(const Json& graph, const std::vector<Value*>& inputs,
                                 GraphBuilder& builder);

}  // namespace fuseline::pt2
