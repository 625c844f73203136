#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "fuseline/ir/graph.h"

namespace fuseline {

enum class Loading : uint8_t {
  kCopy,  ///< The graph no longer depends on its files.

  /// Large weights stay in their file, and take memory only while they are read. While the graph
  /// or a program of it lives, that file may be deleted or replaced by a rename, but not written.
  kMap,
};

/// A graph, and how the code that it came from was called.
struct Model {
  Graph graph;

  /// Empty, or JSON: the `names` of the parameters, their `arguments`, and the `result`. Each of
  /// those is null for an input or output of the graph, a constant such as `{"as_int": 3}`, or a
  /// container with a `kind`, its `items`, and perhaps their `keys`. A single result may have a
  /// `name`.
  ///
  /// A script has an input for each of its `parameters`, and one output. Its `recipe` says where
  /// that holds named tuples, objects or enums, and `converts` whether a parameter does.
  std::string calling;

  /// The names of the graph's outputs, if the file gives them.
  std::vector<std::string> output_names;

  /// The values of those inputs that a call may leave out, by their names.
  std::map<std::string, Datum> defaults;
};

/// For the name of an operator, the schemas of the overloads that a program's fallback could run,
/// each with whether it draws random numbers.
using ForeignSchemas = std::function<std::vector<std::pair<std::string, bool>>(const std::string&)>;

/// Reads a `.pt2` archive, an ONNX model, a TorchScript archive, or `NAME.ir` and, if that names
/// weights, `NAME.safetensors` beside it. The contents say which it is.
Model load_model(const std::string& path, Loading loading = Loading::kCopy,
                 const ForeignSchemas& foreign = {});
Graph load(const std::string& path, Loading loading = Loading::kCopy);

/// The files that loading `path` may read.
std::vector<std::string> files_of_model(const std::string& path);

/// Writes IR text and its weights. A failure while writing leaves the files that were there. It
/// refuses to replace a file of weights that was not saved with a graph of this name.
void save(const Graph& graph, const std::string& path);

}  // namespace fuseline
