#pragma once

#include <map>
#include <set>
#include <vector>

#include "fuseline/ir/graph.h"

namespace fuseline::backend {

/// Primitives in a row, without control flow between them, as a graph of their own.
struct Cutout {
  Graph graph;

  /// The memory behind each input, and then each output: a first version in the whole graph.
  std::vector<const Value*> memories;
};

/// Cuts segments out of a graph of primitives with control flow.
class SegmentCutter {
 public:
  explicit SegmentCutter(const Graph& primitives);

  /// A segment takes constants and literals along, unless they are written. It returns all that it
  /// makes and something else needs.
  Cutout cut(const std::vector<Node*>& nodes) const;

  /// The first version of the memory that `value` is or views.
  const Value* memory_of(const Value* value) const { return memories_[value->id()]; }

 private:
  bool is_repeatable(const Value* memory) const;

  std::vector<const Value*> memories_;
  std::set<const Value*> written_;

  /// The nodes that use each memory, other than views.
  std::multimap<const Value*, const Node*> users_;
};

}  // namespace fuseline::backend
