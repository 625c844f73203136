#pragma once

#include <string>
#include <vector>

#include "ir/graph.h"

namespace fuseline {

/// What a caller sees of one run of a graph.
struct Observation {
  std::vector<Datum> results;    ///< With lists and tuples replaced by their items.
  std::vector<Datum> arguments;  ///< As the run left them.
};

/// Interprets `graph` on copies of `arguments`, which overlap as the originals do.
Observation observe(const Graph& graph, const std::vector<Datum>& arguments, uint64_t seed = 0);

/// The first thing that differs by more than rounding; empty if nothing does.
std::string mismatch(const Observation& actual, const Observation& expected);

}  // namespace fuseline
