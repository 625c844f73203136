#pragma once

// The control flow of a graph of primitives. Its blocks have neither inputs nor outputs: what
// leaves a block, or lasts from one iteration to the next, is written to memory from outside it.

#include <string_view>

#include "fuseline/ir/graph.h"
#include "fuseline/support/ranges.h"

namespace fuseline::control {

/// Runs its first block if its operand, a bool without dimensions, holds, and else its second.
inline constexpr std::string_view kIf = "fl::if";

/// Runs its block with the runtime symbol `counter` at 0, 1, 2, ... below the size `iterations`. If
/// it has an operand, only while that memory holds true.
inline constexpr std::string_view kLoop = "fl::loop";

/// Gives the runtime symbol `size` the value of its operand, an int64 without dimensions.
inline constexpr std::string_view kRead = "fl::read";

/// Ends the call with the error `message`.
inline constexpr std::string_view kRaise = "fl::raise";

/// Memory whose contents are not defined.
inline constexpr std::string_view kEmpty = "fl::empty";

inline bool is_control(std::string_view kind) {
  return kind == kIf || kind == kLoop || kind == kRead || kind == kRaise || kind == kEmpty;
}

inline bool has_control(const Graph& primitives) {
  return any_of(primitives.nodes(), [](const Node* node) { return is_control(node->kind); });
}

}  // namespace fuseline::control
