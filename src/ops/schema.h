#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "fuseline/ir/datum.h"
#include "fuseline/ir/type.h"

namespace fuseline {

/// An argument or a result in a schema.
struct Parameter {
  std::string name;
  Type type;
  std::optional<Datum> default_value;
  bool accepts_single = false;  ///< `int[1]` also takes a lone int.
  bool aliased = false;         ///< Marked `(a)`: may share memory with the others so marked.
  bool written = false;         ///< Marked `(a!)`.
  bool keyword_only = false;    ///< Follows the `*`.
};

/// An operator's signature, as ATen declares it.
struct Schema {
  std::string text;
  std::string name;      ///< As in `aten::add`.
  std::string overload;  ///< As in `Tensor`; may be empty.
  std::vector<Parameter> arguments;
  std::vector<Parameter> results;
  bool variadic = false;          ///< Takes any further arguments.
  bool variadic_results = false;  ///< Returns any number of results.

  bool writes() const;
};

/// Reads one or more schemas, written one after the other.
std::vector<Schema> parse_schemas(std::string_view text);

}  // namespace fuseline
