#pragma once

#include <string>

#include "formats/input_file.h"
#include "ir/graph.h"

namespace fuseline {

/// A graph, and how the code that it came from was called.
struct Model {
  Graph graph;

  /// Empty, or JSON: the `names` of the parameters, their `arguments`, and the `result`. Each of
  /// those is null for an input or output of the graph, a constant such as `{"as_int": 3}`, or a
  /// container with a `kind`, its `items`, and perhaps their `keys`.
  std::string calling;
};

/// Reads a `.pt2` archive, or `NAME.ir` and, if that names weights, `NAME.safetensors` beside it.
/// The contents say which it is.
Model load_model(const std::string& path, Loading loading = Loading::kCopy);
Graph load(const std::string& path, Loading loading = Loading::kCopy);

/// Writes IR text and its weights. A failure while writing leaves the files that were there.
void save(const Graph& graph, const std::string& path);

}  // namespace fuseline
