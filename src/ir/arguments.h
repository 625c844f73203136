#pragma once

#include <vector>

#include "ir/graph.h"

namespace fuseline {

/// `arguments` after Python's conversions to the inputs' types: an int to a float, a string to a
/// device, and between lists and tuples. Throws `InvalidProgram` unless they then have the kinds,
/// dtypes and sizes that `graph` declares, with one value for each named size. Declared strides
/// are not binding.
std::vector<Datum> conform_arguments(const Graph& graph, const std::vector<Datum>& arguments);

}  // namespace fuseline
