#pragma once

#include <string>
#include <string_view>

#include "fuseline/ir/graph.h"

namespace fuseline {

/// `text` in double quotes, with C's escapes.
std::string quote(std::string_view text);

/// A constant as a graph's text has it.
std::string literal_text(const Datum& datum);

/// An attribute's value as a graph's text has it.
std::string attribute_text(const Attribute& attribute);

}  // namespace fuseline
