#pragma once

// The rows of `target/dot_products.cpp`: as instructions, and by their meaning.

#include "codegen/vec.h"

namespace fuseline::codegen {

/// Adds to a whole register of `sums` by a row for vectors. The operands come in pairs: a few
/// elements of the left matrix, and a vector of the right one.
Vec dot_product(const backend::DotProduct& dot, const Vec& sums, const std::vector<Vec>& operands);

}  // namespace fuseline::codegen
