#pragma once

#include "loops/emitter.h"

namespace fuseline::loops {

/// Emits a search of attention's masks for how many keys a block of `queries` needs; at least 1.
/// Keys after the last that a query can see add nothing, unless they or their values are not
/// finite.
IntExpr count_needed_keys(Emitter& emitter, const Scope& scope, const Span& queries, int lanes);

}  // namespace fuseline::loops
