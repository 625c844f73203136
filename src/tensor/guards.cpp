#include "tensor/guards.h"

#include "support/ranges.h"

namespace fuseline {
namespace {

void record(const Guard& guard) {
  for (const IntExpr& symbol : guard.expr.symbols()) {
    const auto guards = symbol.atom()->guards.lock();
    require<Undecided>(guards != nullptr, "the size {} is not known", symbol.str());
    if (!contains(*guards, guard)) guards->push_back(guard);
  }
}

}  // namespace

int64_t hinted_value(const IntExpr& expr) {
  const IntExpr value = expr.substitute([](const Atom& atom) {
    require<Undecided>(atom.hint.has_value(), "the size {} is not known", atom.name);
    return atom.hint;
  });
  return value.constant_term();
}

bool Guard::accepts(int64_t value) const {
  if (relation == Relation::kNotNegative) return value >= 0;
  return (value == 0) == (relation == Relation::kZero);
}

bool decide_equal(const IntExpr& a, const IntExpr& b) {
  const IntExpr difference = a - b;
  if (difference.is_constant()) return difference == 0;
  if (difference.range().low > 0 || difference.range().high < 0) return false;
  const bool equal = hinted_value(difference) == 0;
  record({difference, equal ? Guard::Relation::kZero : Guard::Relation::kNotZero});
  return equal;
}

bool decide_equal(const Shape& a, const Shape& b) {
  return std::equal(a.begin(), a.end(), b.begin(), b.end(),
                    [](const IntExpr& x, const IntExpr& y) { return decide_equal(x, y); });
}

bool decide_less(const IntExpr& a, const IntExpr& b) {
  if (provably_at_most(b, a)) return false;
  if (a.range().high < b.range().low || provably_at_most(a + 1, b)) return true;
  const bool less = hinted_value(a) < hinted_value(b);
  record({less ? b - a - 1 : a - b, Guard::Relation::kNotNegative});
  return less;
}

int64_t pin(const IntExpr& expr) {
  if (expr.is_constant()) return expr.constant_term();
  const int64_t value = hinted_value(expr);
  record({expr - value, Guard::Relation::kZero});
  return value;
}

Dims pin(const Shape& shape) {
  return mapped(shape, [](const IntExpr& size) { return pin(size); });
}

Shape settled(Shape sizes) {
  for (IntExpr& size : sizes) {
    if (!size.is_constant() && decide_less(size, 1)) size = pin(size);
  }
  return sizes;
}

int64_t estimate(const IntExpr& expr) {
  if (expr.is_constant()) return expr.constant_term();
  // A plan outlives its first call, so a small first size says little about the later ones.
  static constexpr int64_t kLeastTypicalSize = 64;
  const IntExpr value = expr.substitute([](const Atom& atom) -> std::optional<IntExpr> {
    if (atom.kind == Atom::Kind::kVariable) return 0;
    return std::max(atom.hint.value_or(0), kLeastTypicalSize);
  });
  return value.constant_term();
}

}  // namespace fuseline
