#pragma once

#include <unordered_map>
#include <unordered_set>

#include "minify/search.h"

namespace fuseline::minify {

/// A change to a graph's structure, which is carried out on a copy.
struct Rewrite {
  /// A new rewrite changes nothing.
  explicit Rewrite(const Subject& base)
      : base(base), outputs(base.graph.outputs().begin(), base.graph.outputs().end()) {}

  /// The copy, if it is valid and smaller.
  Candidate apply() const;

  const Subject& base;
  std::vector<const Value*> outputs;

  /// Those of their results that are still needed become inputs, or constants if they are no
  /// tensors, with what they held. A node stays if that is not known.
  std::unordered_set<const Node*> removed;

  /// Values that give way to others, or to these contents.
  std::unordered_map<const Value*, const Value*> forwarded;
  std::unordered_map<const Value*, Datum> fixed;

  /// Nodes that give way to the nodes of one of their blocks.
  std::unordered_map<const Node*, const Block*> inlined;

  /// Unused inputs, and results of branches and loops. Inputs that lose their last use go too.
  std::unordered_set<const Value*> dropped;

  /// Whether operators that lose their last use go too.
  bool sweeps = true;
};

/// Whether nothing uses any result of `node`.
bool is_unused(const Node& node);

}  // namespace fuseline::minify
