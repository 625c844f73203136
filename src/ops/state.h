#pragma once

#include <functional>

#include "ir/graph.h"

namespace fuseline {

/// Whether one of the table's operators in `graph` writes in place.
bool writes(const Graph& graph);

/// Gives the tensor constants that `may_be_written` picks memory of their own, so that writing them
/// leaves the graphs that shared them as they were. Those that were one tensor stay one.
void copy_state(const Graph& graph, const std::function<bool(const Value*)>& may_be_written);

}  // namespace fuseline
