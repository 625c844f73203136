#pragma once

#include <vector>

#include "fuseline/ir/graph.h"
#include "ops/argument.h"

namespace fuseline::passes {

/// Whether `graph` is more than straight code on tensors, for which `infer_types` is enough.
bool is_scripted(const Graph& graph);

/// `specialize`, for all calls whose arguments are like `patterns`. What it assumes of symbolic
/// sizes becomes their guards, and it pins float inputs through their own tracer.
bool specialize_for(Graph& graph, const std::vector<Arg>& patterns);

}  // namespace fuseline::passes
