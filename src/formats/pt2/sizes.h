#pragma once

#include <string>
#include <vector>

#include "formats/graph_builder.h"
#include "formats/json.h"

namespace fuseline::pt2 {

/// A leaf of the arguments.
struct UserInput {
  std::string path;  ///< One of `Calling::input_paths`.
  Value* value;      ///< An input of the graph, or the constant that export baked in.

  /// The serialised size of each dimension of a tensor, or the one value of a symbolic int.
  Json::array_t measures;
};

/// States what export assumed of `inputs`: as names in their types where a size is a sum of
/// symbols, as ranges of those names, and as assertions for the rest.
void declare_sizes(const Json& program, const std::vector<UserInput>& inputs,
                   GraphBuilder& builder);

}  // namespace fuseline::pt2
