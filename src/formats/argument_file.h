#pragma once

// A graph's arguments in a safetensors file, under the names of its inputs. A number is a tensor
// without dimensions, a string its bytes, an empty list an empty tensor, and None is left out.
// Items are named as in `x.0`. A tensor that is not row-major or shares its memory comes with
// `NAME:place`: the number of that memory, its first byte there, and its strides.

#include <map>
#include <string>
#include <vector>

#include "fuseline/ir/graph.h"
#include "support/files.h"

namespace fuseline {

/// The inputs must have names of their own. The file appears when the result is committed.
PendingFile write_arguments(const std::string& path, const Graph& graph,
                            const std::vector<Datum>& arguments);

struct StoredArguments {
  std::map<const Value*, Datum> given;
  std::vector<std::string> unknown;  ///< The names in the file that fit no input.
};

StoredArguments read_arguments(const std::string& path, const Graph& graph);

}  // namespace fuseline
