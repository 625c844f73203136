#pragma once

// Each pass edits a well-formed graph in place, and returns whether it changed anything.

#include <cstdint>

#include "fuseline/ir/graph.h"

namespace fuseline::passes {

/// Evaluates all that the types of the inputs decide: sizes, flags and branches. Containers give
/// way to their items, and short loops are unrolled. What depends on the data stays, with its
/// types. The graph gets new nodes, unless it is straight code on tensors, which is left as it is.
bool specialize(Graph& graph);

/// Spells three idioms of TorchScript in a way that `specialize` can follow for any sizes: an item
/// of an unbound tensor as a `select`, a `while` that only counts as a `for`, and arithmetic on
/// sizes that the tracer has wrapped in tensors as arithmetic on ints.
bool rewrite_idioms(Graph& graph);

/// Makes a loop write rows of one tensor, where it appended to a list that is then stacked.
bool stack_in_place(Graph& graph);

/// Moves out of loops what gives the same result in each iteration, and cannot fail.
bool hoist_invariants(Graph& graph);

/// Gives each value outside branches and loops the type that follows from the types of the graph's
/// inputs, and turns the sizes, ranks and dtypes that are then known into constants. Throws
/// `InvalidProgram` if an operator refuses its arguments.
bool infer_types(Graph& graph);

/// Replaces pure operators on constants by their results. It leaves those whose results the caller
/// would see, and those that make much from little, such as a large `arange`.
bool fold_constants(Graph& graph);

/// Merges equal operators without effects, unless a write between them may reach an input, either
/// result may be written later, or both could be returned.
bool cse(Graph& graph);

/// Removes unused nodes without effects, and writes that nothing reads.
bool dce(Graph& graph);

/// Moves an element-wise operator whose only tensor is the result of a cat onto the cat's inputs,
/// if they are known to share one dtype and the result has no other use.
bool move_across_cat(Graph& graph);

/// Spells `unique` as a sort and a `unique_consecutive`. An operator whose size depends on the data
/// runs twice, to count and to fill, and this keeps the sort out of that.
bool sort_before_unique(Graph& graph);

/// All of the above, in the order that the compiler runs them.
bool optimize(Graph& graph);

// The passes below prepare a graph for deployment. They change what it returns.

/// Removes output number `index`. What computed it stays, for `dce` to remove.
bool remove_output(Graph& graph, int64_t index);

/// Returns a tuple in place of each list that the graph makes item by item, or as a constant. It
/// leaves a list that could be changed after it is made, and lists within other outputs.
bool list_outputs_to_tuples(Graph& graph);

/// Replaces tuples by their items: where they are read, through branches and loops, and in the
/// outputs. The inputs stay as they are, and so does a tuple that an operator needs whole.
bool lower_tuples(Graph& graph);

}  // namespace fuseline::passes
