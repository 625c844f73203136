#pragma once

// What several families' factories share.

#include <string>
#include <string_view>

#include "ops/argument.h"

namespace fuseline::ops {

/// ATen's number for `torch.preserve_format`.
inline constexpr int64_t kPreserveFormat = 1;

/// `checked_cast`, but that a lone 16-bit float takes a number that is too large as an infinity.
Sym cast_for_filling(Tracer& tracer, const Arg& value, DType dtype, const Layout& layout);

/// A factory's schema whose dtype is int64 by default.
std::string of_integers(std::string schema);

/// The overloads of `name` whose start and end are numbers or tensors, with `more` after the steps.
std::string between_ends(std::string_view name, std::string_view more = {});

}  // namespace fuseline::ops
