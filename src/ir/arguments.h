#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "fuseline/ir/graph.h"

namespace fuseline {

/// Declares the range, `min` to `max`, of the name in its attribute `size` or of its one input.
inline constexpr std::string_view kSizeRange = "prim::SizeRange";

/// What the `prim::SizeRange` nodes of a graph declare.
struct DeclaredRanges {
  explicit DeclaredRanges(const Graph& graph);

  /// The range of the size `name`; from 0 on if none is declared.
  IntExpr::Range of(const std::string& name) const;

  std::map<std::string, IntExpr::Range> sizes;

  /// The range of each int among the graph's inputs.
  std::map<const Value*, IntExpr::Range> integers;
};

/// A size as `factor * symbol + rest`.
struct LinearSize {
  IntExpr symbol;
  int64_t factor;
  IntExpr rest;

  /// Solves `size` for its one symbol that is not `known`, if it is linear in that.
  static std::optional<LinearSize> of(const IntExpr& size, const Shape& known);
};

/// The value of each name that follows from the sizes of `arguments`. They may contradict it.
std::map<std::string, int64_t> named_sizes(const Graph& graph, const std::vector<Datum>& arguments);

/// The type that `type` declares for item number `index` of a container.
Type element_type(const Type& type, size_t index);

/// `arguments` after Python's conversions to the inputs' types: an int to a float, a string to a
/// device, and between lists and tuples. Throws `InvalidProgram` unless they then have the kinds,
/// dtypes and sizes that `graph` declares, with one value for each named size, within its range.
/// Declared strides are not binding.
std::vector<Datum> conform_arguments(const Graph& graph, const std::vector<Datum>& arguments);

/// How messages refer to input number `index`, as in `%x`.
std::string input_name(const Graph& graph, size_t index);

}  // namespace fuseline
