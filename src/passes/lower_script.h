#pragma once

// TorchScript has two front ends: that of live objects, in Python, and the reader of archives. Both
// write down its nodes as they are, and `lower_script` makes a graph of Fuseline's from those.

#include <string_view>
#include <vector>

#include "fuseline/ir/graph.h"
#include "ops/schema.h"

namespace fuseline::passes {

/// A front end finds out which module is meant, and gives the whole path as the attribute `name`.
/// The input of a read is the value that the attribute starts with, and that of a write the new
/// one.
inline constexpr std::string_view kGetModuleAttribute = "prim::GetModuleAttr";
inline constexpr std::string_view kSetModuleAttribute = "prim::SetModuleAttr";

/// The overloads that only TorchScript has, and that `lower_script` rewrites. A node of one names
/// it in the attribute `overload`, like any node of an overload that the table lacks.
const std::vector<Schema>& script_overloads();

/// Rewrites TorchScript's own operators, and then the attributes of modules.
void lower_script(Graph& graph);

/// The second of those steps. An attribute that the code changes becomes state, and any other the
/// value that it starts with.
void lower_module_attributes(Graph& graph);

}  // namespace fuseline::passes
