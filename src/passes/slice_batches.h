#pragma once

#include "fuseline/ir/graph.h"
#include "target/target.h"

namespace fuseline::passes {

/// Where a batch of convolutions' results would outgrow the cache, puts their layers in a loop that
/// takes a few images at a time. The layouts must have been chosen. A graph with control flow or
/// writes is left alone. Returns whether it made a loop.
bool slice_batches(Graph& primitives, const backend::Caches& caches);

}  // namespace fuseline::passes
