#pragma once

// What Python holds of the parts of a graph.

#include <string_view>
#include <vector>

#include "bindings.h"
#include "fuseline/support/error.h"
#include "fuseline/support/ranges.h"

namespace fuseline::python {

template <class Part>
struct Handle {
  std::shared_ptr<Graph> graph;
  Part* part;

  Part* operator->() const { return part; }

  /// The part, which must belong to `owner`.
  Part* in(const std::shared_ptr<Graph>& owner) const {
    require(graph == owner, "this belongs to another graph");
    return part;
  }
};

using NodeHandle = Handle<Node>;
using ValueHandle = Handle<Value>;
using BlockHandle = Handle<Block>;

template <class Part>
std::vector<Handle<Part>> handles(const std::shared_ptr<Graph>& graph,
                                  const std::vector<Part*>& parts) {
  return mapped(parts, [&](Part* part) { return Handle<Part>{graph, part}; });
}

Type type_from_text(std::string_view text);

/// A Python value as a constant, with a copy of any tensor that is not already a weight.
Datum owned(nb::handle object);

}  // namespace fuseline::python
