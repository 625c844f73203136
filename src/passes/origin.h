#pragma once

#include <charconv>
#include <string>
#include <string_view>

namespace fuseline {

/// The ATen node that a primitive was made for. The primitive holds it as the text of its
/// `source.scope`, as in `12:aten::linear`, so it lasts through printing, parsing and rewrites.
struct Origin {
  int place = -1;         ///< Among the nodes of the graph that was decomposed; -1 if unknown.
  std::string operation;  ///< Its kind, and its arguments if the primitive can fail.

  std::string str() const { return std::to_string(place) + ":" + operation; }

  static Origin parse(std::string_view scope) {
    Origin origin;
    const auto [rest, error] = std::from_chars(scope.begin(), scope.end(), origin.place);
    origin.operation = {rest + (error == std::errc() && rest != scope.end()), scope.end()};
    return origin;
  }
};

}  // namespace fuseline
