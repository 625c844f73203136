#pragma once

// Primitives know neither complex numbers nor wide unsigned integers. A body may still ask for one
// on those, and gets primitives on the numbers that they are stored as: see `stored_dtype`.

#include <vector>

#include "ops/sym.h"

namespace fuseline::ops {

/// As `Tracer::emit`, where an operand or the result has such a dtype. Throws `Unsupported` if the
/// primitive has no meaning for it.
Sym emit_on_stored_forms(Tracer& tracer, const Primitive& primitive,
                         const std::vector<Sym>& operands, DType dtype, const Layout& layout);

}  // namespace fuseline::ops
