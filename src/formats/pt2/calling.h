#pragma once

#include <string>
#include <vector>

#include "formats/json.h"

namespace fuseline::pt2 {

/// Stands between the keys of a path. It is not a dot, since a key may have dots of its own.
inline constexpr char kKeySeparator = '\0';

/// How `forward` takes its arguments and returns its result, in trees of containers.
class Calling {
 public:
  /// `input_leaves` and `result_leaves` have null for each value of the graph, and a tagged
  /// constant for each that export baked in.
  Calling(const Json& graph_module, const Json::array_t& input_leaves,
          const Json::array_t& result_leaves);

  /// For each leaf of the arguments, the parameter and keys that lead to it.
  const std::vector<std::string>& input_paths() const { return input_paths_; }

  /// As `Model::calling` describes it.
  std::string text() const { return description_.dump(); }

 private:
  Json description_;
  std::vector<std::string> input_paths_;
};

}  // namespace fuseline::pt2
