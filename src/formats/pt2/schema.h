#pragma once

// The small types of PyTorch's serialisation schema, as Fuseline's.

#include <optional>
#include <string>

#include "formats/json.h"
#include "fuseline/ir/graph.h"

namespace fuseline::pt2 {

/// One of the schema's unions, which is an object with one field.
struct Tagged {
  explicit Tagged(const Json& object);

  const std::string& tag;
  const Json& value;
};

/// A `ScalarType`'s name in a graph's text. Fuseline may lack that dtype.
std::string_view dtype_name(const Json& scalar_type);

/// The value of an argument that is a constant and not a list.
std::optional<Datum> constant_of(const Tagged& argument);

/// The name of an argument that is a tensor or a symbolic number, else null.
const std::string* name_of(const Tagged& argument);

/// The items of an argument that is a list, each as an argument of its own.
std::optional<Json::array_t> list_items(const Tagged& argument);

/// The type of a `TensorMeta`. A symbolic size becomes a `*`.
TensorType tensor_type(const Json& meta);

/// The line and the module that made a node.
Source source_of(const Json& node);

}  // namespace fuseline::pt2
