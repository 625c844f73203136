#pragma once

#include <string>
#include <string_view>

namespace fuseline {

/// The lines to remove from `before`, marked `-`, and to add, marked `+`, that give `after`.
/// It takes O(n log n) time, and is the shortest such list where no line is repeated.
std::string diff_lines(std::string_view before, std::string_view after);

}  // namespace fuseline
