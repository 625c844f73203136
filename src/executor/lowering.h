#pragma once

#include <vector>

#include "executor/backend.h"
#include "executor/signature.h"

namespace fuseline {

/// A graph's way down to primitives, for one call and all others of its signature. Each step may
/// add guards to the signature, even one that fails.
struct Lowering {
  /// Makes the signature.
  Lowering(const Graph& source, const std::vector<Datum>& arguments,
           const Variation& variation = {});

  /// Runs the passes on ATen operators.
  void optimize(const passes::Watcher& watcher = {});

  /// Makes the graph of primitives. If the graph cannot be one plan, it throws `Undecided` or, for
  /// an operator that Fuseline lacks, `Unsupported`. `decomposer.obstacle()` is then to blame.
  void decompose(const passes::Watcher& watcher = {});

  /// Takes both steps, and then those of the back end.
  Compiled compile(const Backend& backend, codegen::Format format,
                   const passes::Watcher& watcher = {},
                   std::string entry_name = std::string(codegen::kEntryName));

  Decomposer decomposer;  ///< It holds the graph of primitives.
  Signature signature;
  Graph optimized;
  std::vector<Arg> results;  ///< Each tensor views an input or an output of the primitives.
  std::vector<Arg> inputs;   ///< The arguments as the call leaves them.
};

}  // namespace fuseline
