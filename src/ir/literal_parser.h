#pragma once

// Parsers for the types, sizes and constants within a text.

#include <optional>

#include "fuseline/ir/datum.h"
#include "fuseline/ir/type.h"
#include "ir/scanner.h"

namespace fuseline {

Type parse_type(Scanner& scanner);
IntExpr parse_size(Scanner& scanner);

/// Reads a constant and converts it to `type`, as `1` to `True`. Returns nothing, and may have
/// consumed text, if what comes is not a constant that Fuseline knows.
std::optional<Datum> parse_literal(Scanner& scanner, const Type& type);

}  // namespace fuseline
