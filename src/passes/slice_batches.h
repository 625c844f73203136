#pragma once

#include "fuseline/ir/graph.h"
#include "target/target.h"

namespace fuseline::passes {

/// Where a batch of convolutions' results would outgrow the cache, puts their layers in a loop that
/// takes a few images at a time. `primitives` has no control flow, and its layouts are chosen.
/// Returns whether it made a loop.
bool slice_batches(Graph& primitives, const backend::Caches& caches);

}  // namespace fuseline::passes
