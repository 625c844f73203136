#pragma once

#include "fuseline/ir/graph.h"
#include "ops/operator.h"

namespace fuseline {

/// What an operator may do besides computing its results.
struct Effects {
  /// Its alias marks say what is viewed and written. Null for an unknown operator, which may do
  /// anything.
  const Schema* schema = nullptr;
  Traits traits = kNoTraits;

  bool has(Traits trait) const { return (traits & trait) != 0; }

  /// Whether it matters even if nothing reads what it returns or writes.
  bool acts_outside() const { return !schema || has(kHasEffect | kRandom); }

  bool is_pure() const { return !acts_outside() && !schema->writes(); }
};

/// The effects of a node without blocks, from the table or else from its attribute `schema`. The
/// attributes `random=1`, `resizes=1` and `aliases=1` add `kRandom`, `kResizes` and `kMayAlias`.
Effects effects_of(const Node& node);

/// Whether `node`, or one within it, writes, draws random numbers or has any other effect.
bool has_effects(const Node& node);

}  // namespace fuseline
