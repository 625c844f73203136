#pragma once

#include "schedules/emitter.h"

namespace fuseline::backend {

/// Whether the nest's attention has a mask by which keys can be skipped.
bool has_masks(Emitter& emitter);

/// Emits a search of those masks for how many keys a block of `queries` needs; at least 1.
/// Keys after the last that a query can see add nothing, unless they or their values are not
/// finite.
IntExpr count_needed_keys(Emitter& emitter, const Scope& scope, const Span& queries, int lanes);

}  // namespace fuseline::backend
