#pragma once

#include "ops/primitive.h"

namespace fuseline::interp {

/// `op` on single elements, in float64 or int64, rounded or wrapped once to `dtype`.
Scalar evaluate(ScalarOp op, DType dtype, const Scalar& a, const Scalar& b = {},
                const Scalar& c = {});

}  // namespace fuseline::interp
