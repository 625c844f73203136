#pragma once

#include <functional>
#include <string>
#include <vector>

#include "fuseline/ir/graph.h"

namespace fuseline {

/// What a caller sees of one run of a graph.
struct Observation {
  std::vector<Datum> results;    ///< With lists and tuples replaced by their items.
  std::vector<Datum> arguments;  ///< As the run left them.
};

/// Copies of `arguments`, which overlap as the originals do.
std::vector<Datum> copy_arguments(const std::vector<Datum>& arguments);

/// Calls `run`, or interprets `graph`, on copies of `arguments`.
using Runnable = std::function<std::vector<Datum>(const std::vector<Datum>&)>;
Observation observe(const Runnable& run, const std::vector<Datum>& arguments, uint64_t seed = 0);
Observation observe(const Graph& graph, const std::vector<Datum>& arguments, uint64_t seed = 0);

/// The first thing that differs by more than rounding; empty if nothing does.
std::string mismatch(const Observation& actual, const Observation& expected);

}  // namespace fuseline
