#pragma once

#include <string>
#include <vector>

#include "aot/flat_graph.h"
#include "executor/backend.h"

namespace fuseline::aot {

/// What to say when a check fails. That of an index has its numbers in between.
struct Failure {
  int status;
  int check;
  bool is_index;
  std::string before;
  std::string after;
};

/// Machine code for the sizes at which its conditions hold.
struct Variant {
  size_t machine = 0;  ///< The place of its back end among the model's.
  Conditions conditions;
  std::string entry_name;
  codegen::Code object;
  Shape symbols;  ///< What the entry point takes as its sizes.
  bool needs_seed = false;
  std::vector<Tensor> constants;
  std::vector<Shape> output_sizes;  ///< A size that depends on the data is given by its bound.

  /// After the outputs, the entry point takes this many int64s that it measures. For each of the
  /// outputs' sizes in turn, this has the number of the one that holds it, or -1.
  int64_t measured_count = 0;
  Dims measured_places;
  std::vector<Failure> failures;
};

/// Sizes that the program itself rejects.
struct Refusal {
  Conditions conditions;
  std::string message;
};

/// A graph, compiled by each back end for all sizes within its bounds.
struct BuiltModel {
  BuiltModel(FlatGraph graph, const std::vector<Backend>& backends, const std::string& name);

  FlatGraph flat;
  std::vector<Port> outputs;
  std::vector<Variant> variants;
  std::vector<Refusal> refusals;
  int64_t arena_bytes = 0;
  int64_t scratch_bytes = 0;  ///< The scratch memory that each thread needs.
  Dims first_point;           ///< The sizes that the first variant was made for.

  /// False if there may be sizes that neither a variant nor a refusal covers.
  bool is_complete = true;
};

}  // namespace fuseline::aot
