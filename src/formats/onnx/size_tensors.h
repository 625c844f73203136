#pragma once

// ONNX computes with sizes as with any tensor. A plan needs them as ints, which it can keep
// dynamic. So a small tensor that is made of sizes stays a list of ints for as long as operators
// only rearrange it or do arithmetic on it.

#include <optional>
#include <string_view>

#include "formats/onnx/term.h"

namespace fuseline::onnx {

/// A tensor of ints or bools whose row-major elements are the ints `elements`.
Term tensor_of_sizes(DType dtype, const Dims& sizes, Terms elements);

/// The result of `aten::NAME` as such a tensor, if one is among its operands and that can be had.
std::optional<Term> compute_on_sizes(std::string_view name, const Terms& operands);

}  // namespace fuseline::onnx
