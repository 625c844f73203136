#pragma once

#include <string>

#include "ir/graph.h"

namespace fuseline {

/// Reads `NAME.ir` and, if it names weights, `NAME.safetensors` beside it.
Graph load(const std::string& path);

/// Writes what `load` reads. A failure while writing leaves the files that were there.
void save(const Graph& graph, const std::string& path);

}  // namespace fuseline
