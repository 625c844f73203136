#pragma once

#include <string>
#include <string_view>

#include "ir/graph.h"
#include "ir/scanner.h"

namespace fuseline {

/// Reads a graph from TorchScript's IR text and verifies it. Throws `InvalidProgram`; a fault in
/// the text is reported with its line and column, after `origin` if that is given.
Graph parse(std::string_view text, const std::string& origin = "");

Type parse_type(Scanner& scanner);
IntExpr parse_size(Scanner& scanner);

/// Reads a constant and converts it to `type`, as `1` to `True`. Returns nothing, and may have
/// consumed text, if what comes is not a constant that Fuseline knows.
std::optional<Datum> parse_literal(Scanner& scanner, const Type& type);

}  // namespace fuseline
