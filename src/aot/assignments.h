#pragma once

#include "fuseline/ir/graph.h"

namespace fuseline::aot {

/// Turns each tensor that `prim::SetState` replaces into a constant that is written in place, with
/// an assertion that its sizes and dtype stay. Throws `Unsupported` for any other variable.
void assign_in_place(Graph& graph);

}  // namespace fuseline::aot
