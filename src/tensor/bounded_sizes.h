#pragma once

// Sizes that a plan reads from its own tensors, such as the number of a mask's true elements. Each
// is a runtime symbol with an upper bound, and memory is set aside for that bound. Unlike other
// symbolic sizes it may be 0, and nothing can be assumed of it: see `runtime_symbol`.

#include "fuseline/tensor/int_expr.h"

namespace fuseline {

/// A runtime symbol from 0 to `most`.
IntExpr data_size(size_t number, const IntExpr& most);

/// Whether `expr` has such a size, and no other runtime symbol.
bool is_data_size(const IntExpr& expr);
bool has_data_size(const Shape& sizes);

/// At least `size` in any run, in terms of the sizes that are known before it.
IntExpr greatest_size(const IntExpr& size);
Shape greatest_size(const Shape& sizes);

}  // namespace fuseline
