#pragma once

#include <utility>

#include "fuseline/ir/graph.h"

namespace fuseline {

/// Makes the users of `value` use a new constant in its place, which takes over its name.
inline void replace_by_constant(Graph& graph, Value* value, const Datum& datum) {
  Value* constant = graph.create_constant(datum)->insert_before(value->node())->output();
  constant->name = std::exchange(value->name, {});
  if (datum.items() && value->type.kind() == constant->type.kind()) constant->type = value->type;
  value->replace_all_uses_with(constant);
}

}  // namespace fuseline
