#pragma once

// An archive has expressions as Python's source, which is parsed here and never run: sizes in the
// form `Add(Integer(1), Symbol('s0'))`, and guards in the form `L['x'].size()[0] % 2 == 0`.

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "formats/graph_builder.h"

namespace fuseline::pt2 {

/// What the names in an expression stand for. Each function throws if it does not know the name.
struct Names {
  std::function<Value*(const std::string& symbol)> symbol;

  /// Takes the keys that lead to an input: `d` and `0` for `L['d'][0]`.
  std::function<Value*(const std::vector<std::string>& keys)> input;
};

/// Appends the nodes that compute `text`.
Value* import_expression(std::string_view text, const Names& names, GraphBuilder& builder);

/// A size as a sum of symbols with constant factors, if it is one.
std::optional<IntExpr> linear_size(std::string_view text);

}  // namespace fuseline::pt2
