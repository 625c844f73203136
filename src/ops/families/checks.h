#pragma once

// Checks of arguments that several families make. A value that is known is refused at once, with
// `InvalidProgram`. Any other is checked when the plan runs, so the checked value must be used.

#include <string>
#include <string_view>

#include "ops/table.h"

namespace fuseline::ops {

/// Refuses `dtype` unless `has_kernel`, which says whether eager has a kernel for it on the CPU.
void require_kernel(bool has_kernel, DType dtype);

/// The greatest finite value of a floating-point dtype.
double largest_finite(DType dtype);

/// `x`, all of which must lie in `[low, high]`. A NaN does not.
Sym within(const Sym& x, double low, double high, const std::string& complaint);

/// `number`, in its own dtype, which `dtype` must be able to hold. Every float dtype holds the
/// infinities and NaN, and an unsigned dtype holds the negative integers that wrap around in it.
Sym fitting(const Sym& number, DType dtype);

/// A number, or a tensor without dimensions, in the dtype of `x`, which must be able to hold it.
Sym fill_value(const Sym& x, const Arg& value);

/// An argument that is a list of exactly `count` ints, or one int that stands for all of them.
Shape exactly(const Arg& given, int64_t count, std::string_view what);

/// Refuses an indexed write if it reads a tensor of `operands`, which may be a list, from the
/// memory that it writes. Like eager, it sees that only for tensors without gaps, or for one
/// object.
void require_no_overlap(const Arg& target, const Arg& operands);

}  // namespace fuseline::ops
