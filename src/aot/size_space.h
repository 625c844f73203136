#pragma once

// Questions about all the values that a model's dynamic sizes can take together.

#include <optional>
#include <string>
#include <vector>

#include "tensor/guards.h"

namespace fuseline::aot {

/// A range for each dynamic size.
using Box = std::vector<IntExpr::Range>;

/// All must hold. One that divides by a size comes after those that keep the divisor positive.
using Conditions = std::vector<Guard>;

/// The dynamic size number `index`, or its opposite, as a symbol of that range. The expressions
/// here are made of these alone.
struct Coordinate {
  size_t index;
  bool is_negated = false;

  IntExpr symbol(const std::string& name, IntExpr::Range range) const;
  static Coordinate of(const Atom& symbol);
};

Guard opposite(const Guard& condition);

int64_t value_at(const IntExpr& expr, const Dims& point);
bool hold_at(const Conditions& conditions, const Dims& point);

struct Finding {
  std::optional<Dims> point;
  bool is_certain = true;  ///< False if the search was given up.
};

/// A point of `box` at which the conditions hold, near `typical` if there is a choice.
Finding find_point(const Box& box, const Conditions& conditions, const Dims& typical);

/// At least the greatest value that `expr` has where the conditions hold, and nearly always that.
int64_t upper_bound(const IntExpr& expr, const Box& box, const Conditions& conditions);

}  // namespace fuseline::aot
