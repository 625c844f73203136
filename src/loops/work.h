#pragma once

// How much a nest does, for profiles.

#include "loops/nest.h"

namespace fuseline::loops {

/// The arithmetic that the program asks for, however a schedule gets its result.
IntExpr count_operations(const Nest& nest);

/// The bytes that a kernel of `nest` touches in the buffers `used`, each counted once.
IntExpr count_bytes(const Nest& nest, const std::vector<Buffer>& buffers,
                    const std::vector<int>& used);

}  // namespace fuseline::loops
