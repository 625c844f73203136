#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "fuseline/executor/program.h"

namespace fuseline {

/// The programs of recorded graphs. Graphs that differ only in numbers, literal tensors and the
/// constant sizes of their inputs share one, in which the constants that have differed are inputs.
/// So Python code that is recorded again and again is still compiled only a few times.
class ProgramCache {
 public:
  /// Beyond this, the program that was asked for longest ago goes.
  static constexpr size_t kCapacity = 1024;

  struct Found {
    std::shared_ptr<Program> program;
    std::vector<Datum> constants;  ///< They come after the graph's own inputs.
  };

  /// Its programs share one store of packed weights.
  explicit ProgramCache(Options options);

  /// With `keeps_types`, the sizes in the types of the inputs stay binding.
  Found find(Graph graph, bool keeps_types);

  /// The compilations and their time, also of the programs that have gone.
  Stats stats() const;

  void clear();

 private:
  struct Entry {
    std::shared_ptr<Program> program;
    std::vector<Datum> first;    ///< Each use of a constant that may differ, in the first graph.
    std::vector<bool> is_input;  ///< For each of those uses, whether it has become an input.
    int64_t used_at = 0;
  };

  void retire(const Entry& entry);

  Options options_;
  std::map<std::string, Entry> entries_;  ///< By all that the graphs of one program agree in.
  int64_t clock_ = 0;

  std::vector<std::shared_ptr<Program>> retiring_;  ///< No longer found, but still in use.
  Stats retired_;
};

}  // namespace fuseline
