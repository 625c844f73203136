#pragma once

// What Python code has asked about sizes stands in its graph as assertions, and in the types of the
// inputs. A plan takes those into its signature. This file answers the same question for a call
// that has no plan yet.

#include <optional>
#include <string>
#include <vector>

#include "fuseline/ir/graph.h"
#include "ops/argument.h"
#include "passes/type_tracer.h"

namespace fuseline {

inline constexpr std::string_view kAssertion = "aten::_assert_scalar";

/// Runs operators on types, also those that check or read data without depending on its values.
class ShapeTracer : public TypeTracer {
 public:
  IntExpr read_integer(const Sym& /*tensor*/) override { return runtime_symbol(symbols_++); }
  void check(const Sym& /*condition*/, const std::string& /*message*/) override {}

 private:
  size_t symbols_ = 0;
};

/// Whether a number within `value`, or a tensor's size, is known only when the program runs.
bool needs_data(const Arg& value);

/// Why `graph` is not right for `arguments`, as far as their sizes, strides and ints can tell;
/// nothing if it is. It reads no element.
std::optional<std::string> objection(const Graph& graph, const std::vector<Datum>& arguments);

}  // namespace fuseline
