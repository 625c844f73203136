#pragma once

// Passes on a graph of primitives. Each edits it in place, removes what it leaves unused, and
// returns whether it changed anything. The inputs and outputs keep their layouts.

#include "fuseline/passes/passes.h"

namespace fuseline::passes {

/// Computes what operators' bodies derive from weights alone, such as a batch norm's deviations.
bool fold_weights(Graph& graph);

/// Shrinks the maps, reductions and matmuls of which only a slice is read, as the first token or
/// the last position is. A matmul of fewer rows may add up its sums in another order.
bool skip_unused_rows(Graph& graph);

/// Lets a matmul or a convolution read narrow weights as they are stored, where it was given an
/// exact conversion of them.
bool keep_weights_narrow(Graph& graph);

/// Does the same for weights that are also scaled by output, as quantised ones are, by scaling the
/// sums instead. This changes the rounding.
bool move_weight_scales(Graph& graph);

/// Turns the scaling and shifting by channel that follows a convolution, as in a batch norm, into a
/// factor on its weights and one bias. This changes the rounding.
bool fold_norms(Graph& graph);

/// Makes one matmul of those that multiply one matrix by several weights, as the projections
/// before attention do.
bool merge_matmuls(Graph& graph);

/// Where neighbours in a batch of matmuls have few rows and one right matrix, as grouped heads do
/// when decoding, makes them the rows of one matmul. That matrix is then read once, and not copied.
bool stack_grouped_heads(Graph& graph);

/// Gives convolutions operands and results with the channels innermost, and keeps that layout
/// through all that follows them, as far as views allow. The back end depends on it.
bool choose_layouts(Graph& graph);

struct PrimitivePass {
  const char* name;
  bool (*run)(Graph&);
  bool is_exact = true;
};

/// The passes that follow decomposition, in the compiler's order.
inline constexpr PrimitivePass kPrimitivePasses[] = {
    {"cse", cse},
    {"dce", dce},
    {"fold_weights", fold_weights},
    {"skip_unused_rows", skip_unused_rows, false},
    {"keep_weights_narrow", keep_weights_narrow},
    {"move_weight_scales", move_weight_scales, false},
    {"fold_norms", fold_norms, false},
    {"merge_matmuls", merge_matmuls},
    {"stack_grouped_heads", stack_grouped_heads},
    {"choose_layouts", choose_layouts},
};

}  // namespace fuseline::passes
