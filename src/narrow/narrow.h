#pragma once

#include <set>

#include "fuseline/executor/precision.h"
#include "fuseline/ir/graph.h"
#include "packing/weight_store.h"
#include "target/target.h"

namespace fuseline::backend {

struct Narrowing {
  Precision precision;
  const std::set<int>& kept;  ///< The places of the ATen nodes that are to stay as they are.
  const Target& target;
  WeightStore& store;
};

/// Gives narrow weights to the float32 matmuls and convolutions that gain from them, and narrow
/// activations too if the target has a dot product for those. All else stays in floats.
/// `primitives` has no control flow, and its layouts are not chosen yet. Returns whether it changed
/// anything.
bool narrow(Graph& primitives, const Narrowing& narrowing);

/// Where a layer of narrow weights takes activations that were widened or dequantised for it, gives
/// it those as they were, if the target has a dot product for them. Sums of floats then round in
/// another way, so `exact` leaves those alone.
bool use_dot_products(Graph& primitives, const Target& target, WeightStore& store, bool exact);

}  // namespace fuseline::backend
