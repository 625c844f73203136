#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "fuseline/executor/program.h"

namespace fuseline {

/// What one of the compiler's passes or stages did.
struct PassRecord {
  std::string name;
  double seconds;
  std::optional<size_t> nodes;       ///< How many there were afterwards, if it left a graph.
  std::map<std::string, int> kinds;  ///< How many nodes of each kind it added, or else removed.

  /// The lines that it changed, as `diff_lines` has them. For a pass that makes something new, all
  /// the lines of that, each marked with a space.
  std::string lines;
};

struct PassHistory {
  explicit PassHistory(const PassReplay& replay);

  std::vector<PassRecord> passes;
};

}  // namespace fuseline
