#pragma once

#include <string>
#include <string_view>

#include "fuseline/ir/graph.h"

namespace fuseline {

/// Reads a graph from TorchScript's IR text and verifies it. Throws `InvalidProgram`; a fault in
/// the text is reported with its line and column, after `origin` if that is given.
Graph parse(std::string_view text, const std::string& origin = "");

}  // namespace fuseline
