#pragma once

// The schemas that several families' factories share.

#include <string>
#include <string_view>

namespace fuseline::ops {

/// A factory's schema whose dtype is int64 by default.
std::string of_integers(std::string schema);

/// The overloads of `name` whose start and end are numbers or tensors, with `more` after the steps.
std::string between_ends(std::string_view name, std::string_view more = {});

}  // namespace fuseline::ops
