// Both searches halve boxes, and drop those that interval arithmetic rules out.

#include "aot/size_space.h"

#include <algorithm>
#include <map>

#include "fuseline/support/ranges.h"

namespace fuseline::aot {
namespace {

using Range = IntExpr::Range;
using Relation = Guard::Relation;

/// About a second's worth. Only conditions on remainders need more than a few hundred.
constexpr int64_t kMostBoxes = 1 << 22;
constexpr int kMostRefinements = 1000;

/// Bounds stop here, far above any size, so that a sum of two cannot overflow.
constexpr int64_t kHuge = int64_t{1} << 61;

int64_t clamped_product(int64_t a, int64_t b) {
  int64_t product = 0;
  if (__builtin_mul_overflow(a, b, &product)) return (a < 0) == (b < 0) ? kHuge : -kHuge;
  return std::clamp(product, -kHuge, kHuge);
}

int64_t quotient(int64_t a, int64_t b) { return a / b - (a % b < 0 ? 1 : 0); }

Range over_corners(Range a, Range b, int64_t (*function)(int64_t, int64_t)) {
  const auto [low, high] = std::minmax({function(a.low, b.low), function(a.low, b.high),
                                        function(a.high, b.low), function(a.high, b.high)});
  return {low, high};
}

Range range_of(const IntExpr& expr, const Box& box);

Range range_of(const Atom& atom, const Box& box) {
  if (atom.kind == Atom::Kind::kSymbol) {
    const auto [index, is_negated] = Coordinate::of(atom);
    return is_negated ? Range{-box[index].high, -box[index].low} : box[index];
  }
  const Range left = range_of(atom.left, box);
  Range right = range_of(atom.right, box);
  if (atom.kind == Atom::Kind::kMinimum)
    return {std::min(left.low, right.low), std::min(left.high, right.high)};

  right = {std::max<int64_t>(right.low, 1), std::max<int64_t>(right.high, 1)};
  const Range whole = over_corners(left, right, quotient);
  if (atom.kind == Atom::Kind::kQuotient) return whole;
  if (right.low != right.high || whole.low != whole.high) return {0, right.high - 1};
  return {left.low - whole.low * right.low, left.high - whole.low * right.low};
}

Range range_of(const IntExpr& expr, const Box& box) {
  Range total{0, 0};
  const auto add = [&](int64_t low, int64_t high) {
    total = {std::clamp(total.low + low, -kHuge, kHuge),
             std::clamp(total.high + high, -kHuge, kHuge)};
  };
  for (const IntExpr::Term& term : expr.terms()) {
    Range part{term.coefficient, term.coefficient};
    for (const AtomPtr& factor : term.factors)
      part = over_corners(part, range_of(*factor, box), clamped_product);
    add(part.low, part.high);
  }
  const int64_t constant = std::clamp(expr.constant_term(), -2 * kHuge, 2 * kHuge);
  add(constant, constant);
  return total;
}

/// Whether it holds everywhere in the box, or nowhere. At a point, that is always known.
std::optional<bool> decide(const Guard& condition, const Box& box) {
  const auto [low, high] = range_of(condition.expr, box);
  const bool is_alike = condition.relation == Relation::kNotNegative
                            ? (low < 0) == (high < 0)
                            : low == high || low > 0 || high < 0;
  return is_alike ? std::optional(condition.accepts(low)) : std::nullopt;
}

bool is_ruled_out(const Conditions& conditions, const Box& box) {
  return any_of(conditions,
                [&](const Guard& condition) { return decide(condition, box) == false; });
}

/// The size in `expr` that has the widest range, unless each has one value.
std::optional<size_t> widest(const IntExpr& expr, const Box& box) {
  std::optional<size_t> found;
  int64_t width = 0;
  expr.for_each_atom([&](const AtomPtr& atom) {
    if (atom->kind != Atom::Kind::kSymbol) return;
    const size_t index = Coordinate::of(*atom).index;
    if (box[index].high - box[index].low <= width) return;
    width = box[index].high - box[index].low;
    found = index;
  });
  return found;
}

std::vector<Box> halves(const Box& box, size_t index) {
  std::vector<Box> both(2, box);
  both[0][index].high = box[index].low + (box[index].high - box[index].low) / 2;
  both[1][index].low = both[0][index].high + 1;
  return both;
}

Box box_at(const Dims& point) {
  return mapped(point, [](int64_t value) { return Range{value, value}; });
}

}  // namespace

IntExpr Coordinate::symbol(const std::string& name, IntExpr::Range range) const {
  return IntExpr(std::make_shared<Atom>(Atom{.kind = Atom::Kind::kSymbol,
                                             .range = range,
                                             .name = is_negated ? "-" + name : name,
                                             .serial = 2 * index + is_negated}));
}

Coordinate Coordinate::of(const Atom& symbol) {
  return {symbol.serial / 2, symbol.serial % 2 == 1};
}

Guard opposite(const Guard& condition) {
  if (condition.relation == Relation::kNotNegative)
    return {-condition.expr - 1, Relation::kNotNegative};
  return {condition.expr,
          condition.relation == Relation::kZero ? Relation::kNotZero : Relation::kZero};
}

int64_t value_at(const IntExpr& expr, const Dims& point) {
  return range_of(expr, box_at(point)).low;
}

bool hold_at(const Conditions& conditions, const Dims& point) {
  return !is_ruled_out(conditions, box_at(point));
}

Finding find_point(const Box& whole, const Conditions& conditions, const Dims& typical) {
  const auto contradicts = [&](const Guard& guard) {
    return contains(conditions, opposite(guard));
  };
  if (any_of(conditions, contradicts)) return {};

  std::vector<Box> pending{whole};
  for (int64_t visited = 0; !pending.empty(); ++visited) {
    if (visited == kMostBoxes) return {std::nullopt, false};
    const Box box = std::move(pending.back());
    pending.pop_back();
    if (is_ruled_out(conditions, box)) continue;

    // The newest condition is the likeliest to leave nothing, so its sizes are settled first.
    const auto open = std::find_if(conditions.rbegin(), conditions.rend(),
                                   [&](const Guard& condition) { return !decide(condition, box); });
    if (open == conditions.rend()) {
      Dims point;
      for (size_t index = 0; index < box.size(); ++index)
        point.push_back(std::clamp(typical[index], box[index].low, box[index].high));
      return {point};
    }
    const size_t index = widest(open->expr, box).value();
    std::vector<Box> both = halves(box, index);
    if (typical[index] <= both[0][index].high) std::swap(both[0], both[1]);
    append(pending, both);
  }
  return {};
}

int64_t upper_bound(const IntExpr& expr, const Box& whole, const Conditions& conditions) {
  // Among equal bounds the newest box comes first, which is the smallest.
  std::multimap<int64_t, Box> by_bound{{range_of(expr, whole).high, whole}};
  for (int round = 0; round < kMostRefinements && !by_bound.empty(); ++round) {
    const auto top = std::prev(by_bound.end());
    const std::optional<size_t> index = widest(expr, top->second);
    if (!index) break;
    const std::vector<Box> both = halves(top->second, *index);
    by_bound.erase(top);
    for (const Box& half : both) {
      if (!is_ruled_out(conditions, half)) by_bound.emplace(range_of(expr, half).high, half);
    }
  }
  return by_bound.empty() ? 0 : by_bound.rbegin()->first;
}

}  // namespace fuseline::aot
