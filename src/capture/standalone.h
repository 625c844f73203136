#pragma once

// A graph that is saved or built cannot go back to its Python code. So it holds its weights and its
// state, and has a branch for each size of 0 or 1 at which the code does something else.

#include <string>
#include <vector>

#include "fuseline/ir/graph.h"

namespace fuseline {

/// `graph`, with these weights and numbers, each with its name, in place of its last inputs.
Graph with_weights(const Graph& graph, const std::vector<std::pair<std::string, Datum>>& weights);

/// The calls in which one size of an input has a certain value.
struct SpecialSize {
  size_t input;
  int64_t dim;
  int64_t value;
};

/// A graph that does what `variant` does at the `special` size, and else what `general` does. They
/// have the same inputs, and the same kinds of outputs.
Graph with_variant(const Graph& general, const Graph& variant, const SpecialSize& special);

}  // namespace fuseline
