#pragma once

#include <map>
#include <string>
#include <vector>

#include "executor/program.h"

namespace fuseline {

/// What one of the compiler's passes did.
struct PassRecord {
  std::string name;
  double seconds;
  size_t nodes;                      ///< How many there were afterwards.
  std::map<std::string, int> kinds;  ///< How many nodes of each kind it added, or else removed.

  /// The lines that it changed, as `diff_lines` has them. For a pass that makes a new graph, all
  /// of that graph's lines, each marked with a space.
  std::string lines;
};

struct PassHistory {
  explicit PassHistory(const PassReplay& replay);

  std::vector<PassRecord> passes;
};

}  // namespace fuseline
