#pragma once

#include "fuseline/ir/graph.h"

namespace fuseline::pt2 {

/// Marks the nodes with the default dtype that the graph was exported under. An archive does not
/// state it, but has it as the type of each float tensor that is made without floats or a dtype.
void restore_default_dtype(Graph& graph);

}  // namespace fuseline::pt2
