#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "fuseline/executor/precision.h"
#include "fuseline/ir/graph.h"

namespace fuseline {

struct BuildOptions {
  /// Starts the names of the files and of all that they declare, so it must suit C.
  std::string name = "model";

  /// Bounds of dynamic sizes and ints, by name, within those that the graph declares. The empty
  /// name stands for all the others. Equal bounds fix the value.
  std::map<std::string, int64_t> min;
  std::map<std::string, int64_t> max;

  /// By the inputs' names. A tensor gives the dtype and the sizes that its type lacks, and the
  /// value of a dynamic size that the code is tuned for. Any other value is built in, but for an
  /// int that has a range.
  std::map<std::string, Datum> examples;

  /// `x86_64-linux-gnu` or `aarch64-linux-gnu`; by default this machine's.
  std::string target;

  /// `avx2`, `avx512`, `neon` or `native`; by default the least that the target allows, and with a
  /// `precision` also the extensions that it gains from. Those may follow, as in `avx512+vnni`.
  std::string cpu;

  /// The number of threads that work is cut up for. A context may use any other.
  std::optional<int> threads;

  // These are as in `Options`.
  bool exact = false;
  Precision precision = Precision::kFull;
  std::vector<std::string> keep_float32;

  /// Names for the results, by their places: `1` is the graph's second output, and `1.0` the first
  /// item of that. The values of a dict have the names of its keys anyway.
  std::map<std::string, std::string> output_names;

  /// Throws `InvalidProgram` if the name, the target, the cpu or the threads cannot be used.
  void check() const;
};

struct BuildReport {
  std::vector<std::string> files;
  int64_t plans = 0;
  int64_t weight_bytes = 0;
  int64_t context_bytes = 0;
  int64_t stack_bytes = 0;

  /// On sizes within the bounds that the library does not serve.
  std::vector<std::string> notes;
};

/// Writes `NAME.h`, `libNAME.a`, `libNAME.so` and `NAME_example.c` to `folder`, which is made if
/// need be. It runs the C compiler that `CC` names. A failure leaves the folder as it was.
BuildReport build(const Graph& graph, const std::string& folder, const BuildOptions& options = {});

}  // namespace fuseline
