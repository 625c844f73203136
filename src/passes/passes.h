#pragma once

// Each pass edits a well-formed graph in place, and returns whether it changed anything.

#include <span>
#include <string_view>

#include "ir/graph.h"

namespace fuseline::passes {

/// Gives each value outside branches and loops the type that follows from the types of the graph's
/// inputs, and turns the sizes, ranks and dtypes that are then known into constants. Throws
/// `InvalidProgram` if an operator refuses its arguments.
bool infer_types(Graph& graph);

/// Replaces pure operators on constants by their results. It leaves those whose results the caller
/// would see, and those that make much from little, such as a large `arange`.
bool fold_constants(Graph& graph);

/// Merges pure operators that have the same inputs, unless both results could be returned.
bool cse(Graph& graph);

/// Removes the nodes that have no effect and whose results are unused.
bool dce(Graph& graph);

/// Moves an element-wise operator whose only tensor is the result of a cat onto the cat's inputs,
/// if they are known to share one dtype and the result has no other use.
bool move_across_cat(Graph& graph);

/// All of the above, in the order that the compiler runs them.
bool optimize(Graph& graph);

struct NamedPass {
  std::string_view name;
  bool (*run)(Graph&);
};

std::span<const NamedPass> all();
const NamedPass& named(std::string_view name);

}  // namespace fuseline::passes
