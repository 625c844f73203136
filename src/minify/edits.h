#pragma once

// Each edit proposes smaller cases to the search, until it has no more.

#include "minify/search.h"

namespace fuseline::minify {

/// Looks for a short run of operators that fails alone, by halves.
void find_window(Search& search);

/// Looks for the shortest prefix that fails, by halves.
void cut_suffix(Search& search);

/// Returns a single computed value, with only what it needs.
void return_one_value(Search& search);

/// Removes runs of operators, in blocks too. What they computed becomes inputs.
void cut_operators(Search& search);

/// Turns constant tensors into inputs.
void cut_weights(Search& search);

/// Drops dead operators, unused inputs, outputs, and the results of branches and loops.
void drop_parts(Search& search);

/// Replaces a branch by one of its blocks, and a loop by one turn or none.
void open_blocks(Search& search);

/// Replaces an operator's result by one of its operands.
void bypass_operators(Search& search);

/// Makes tensors smaller, and with them the whole numbers that operators take.
void shrink_sizes(Search& search);

/// Gives the inputs' dynamic sizes their present values.
void fix_dynamic_sizes(Search& search);

/// Zeroes tensors of integers, which as indices would keep other tensors large.
void clear_indices(Search& search);

/// Makes elements zero, one or whole, and strides row-major.
void simplify_values(Search& search);

}  // namespace fuseline::minify
