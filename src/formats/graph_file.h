#pragma once

#include <string>

#include "ir/graph.h"

namespace fuseline {

enum class Loading : uint8_t {
  kCopy,  ///< The graph no longer depends on its files.

  /// Large weights stay in their file, and take memory only while they are read. While the graph
  /// or a program of it lives, that file may be deleted or replaced by a rename, but not written.
  kMap,
};

/// Reads `NAME.ir` and, if it names weights, `NAME.safetensors` beside it.
Graph load(const std::string& path, Loading loading = Loading::kCopy);

/// Writes what `load` reads. A failure while writing leaves the files that were there.
void save(const Graph& graph, const std::string& path);

}  // namespace fuseline
