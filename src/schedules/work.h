#pragma once

// How much a nest does, for profiles.

#include <span>

#include "schedules/emitter.h"

namespace fuseline::backend {

/// The arithmetic that the program asks for, however a schedule gets its result.
IntExpr count_operations(const Emitter& emitter);

/// The bytes of `buffer` that the nest touches, each counted once.
IntExpr count_bytes(const Emitter& emitter, int buffer);

/// The places of the ATen nodes that the nests compute some of, in order.
std::vector<int> source_nodes(std::span<const Nest> nests);

}  // namespace fuseline::backend
