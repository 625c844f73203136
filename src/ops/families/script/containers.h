#pragma once

#include <optional>
#include <string>
#include <vector>

#include "ops/argument.h"

namespace fuseline::ops {

/// `item`, after a check that `container` may take it in: nothing holds itself or nests too deep.
const Arg& admitted(const Arg& container, const Arg& item);

/// The message for a `raise`, whose class may be empty, or as in `builtins.ValueError`.
std::string raised_text(const std::string& message, const std::string& kind);

/// The positions that a Python slice picks among `length` items.
Dims slice_positions(int64_t length, std::optional<int64_t> start, std::optional<int64_t> end,
                     std::optional<int64_t> step);

}  // namespace fuseline::ops
