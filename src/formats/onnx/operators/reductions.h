#pragma once

#include "formats/onnx/term.h"

namespace fuseline::onnx {

/// Unlike ATen's, it keeps the digits of a result that is close to 0, as ONNX's tests ask.
Term log_softmax(const Term& x, int64_t axis);

}  // namespace fuseline::onnx
