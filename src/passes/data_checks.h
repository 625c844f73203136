#pragma once

// Eager raises an error for a bad index, divisor or probability even if the result is never used.
// So an operator that checks its data must run, as far as is needed for that.

#include <vector>

#include "fuseline/ir/graph.h"
#include "ops/argument.h"

namespace fuseline {

/// Whether `primitive`, which may fail, does so on what the program gives an operator with these
/// `arguments`. Many operators also gather by indices of their own making, which are never bad.
bool checks_arguments(const Primitive& primitive, const std::vector<Arg>& arguments);

/// Whether `node`, or one within it, is known from its types to check its data.
bool checks_data(const Node& node);

/// Each of `checks` holds the primitives of one operator that check its arguments. Where the
/// results of `primitives` need none of those, this sets their `is_check`.
void keep_unused_checks(const Graph& primitives, const std::vector<std::vector<Node*>>& checks);

}  // namespace fuseline
