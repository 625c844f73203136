#include "tensor/guards.h"

#include "fuseline/support/ranges.h"
#include "tensor/bounded_sizes.h"

namespace fuseline {
namespace {

void record(const Guard& guard) {
  for (const IntExpr& symbol : guard.expr.symbols()) {
    const auto guards = symbol.atom()->guards.lock();
    require<Undecided>(guards != nullptr, "the size {} is not known", symbol.str());
    if (!contains(*guards, guard)) guards->push_back(guard);
  }
}

constexpr std::string_view kRuntimePrefix = "run.";

bool is_runtime_symbol(const Atom& atom) {
  return atom.kind == Atom::Kind::kSymbol && atom.range.low < 1 &&
         atom.name.starts_with(kRuntimePrefix);
}

/// The greatest value of `expr` in any iteration of the loops whose counters it has.
IntExpr greatest(IntExpr expr) {
  while (depends_on_run(expr)) {
    // An inner loop's extent may have the counter of an outer one.
    const Shape symbols = expr.symbols();
    const IntExpr counter = *std::ranges::max_element(symbols, {}, [](const IntExpr& symbol) {
      return is_runtime_symbol(*symbol.atom()) ? symbol.atom()->serial + 1 : 0;
    });
    const std::optional<IntExpr> stride = expr.stride_along(counter);
    require<Undecided>(stride && counter.range().low == 0,
                       "it needs an int that depends on the data");
    const IntExpr end = decide_less(*stride, 0) ? 0 : counter.atom()->right - 1;
    expr = expr.substitute([&](const Atom& atom) {
      return atom.compare(*counter.atom()) == 0 ? std::optional(end) : std::nullopt;
    });
  }
  return expr;
}

/// Whether `expr`, which has runtime symbols, is negative; it must be so always or never.
bool is_always_negative(const IntExpr& expr) {
  if (decide_less(greatest(expr), 0)) return true;
  require<Undecided>(!decide_less(0, greatest(-expr)), "{}",
                     is_data_size(expr) ? "it needs a size that depends on the data"
                                        : "the answer differs between a loop's iterations");
  return false;
}

}  // namespace

IntExpr runtime_symbol(size_t number, const std::optional<IntExpr>& extent) {
  Atom atom{.kind = Atom::Kind::kSymbol,
            .range = {INT64_MIN, INT64_MAX},
            .right = extent.value_or(0),
            .name = fmt::format("{}{}", kRuntimePrefix, number),
            .serial = number};
  if (extent) {
    const int64_t most = extent->range().high;
    atom.range = {0, most == INT64_MAX ? most : std::max<int64_t>(most, 2) - 1};
  }
  return IntExpr(std::make_shared<Atom>(std::move(atom)));
}

bool depends_on_run(const IntExpr& expr) {
  bool found = false;
  if (!expr.is_constant())
    expr.for_each_atom([&](const AtomPtr& atom) { found |= is_runtime_symbol(*atom); });
  return found;
}

bool depends_on_run(const Shape& shape) {
  return any_of(shape, [](const IntExpr& size) { return depends_on_run(size); });
}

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
  if (depends_on_run(difference)) {
    require<Undecided>(is_always_negative(difference) || is_always_negative(-difference),
                       "it needs an int that depends on the data");
    return false;
  }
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
  if (depends_on_run(a) || depends_on_run(b)) return is_always_negative(a - b);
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

bool may_be_zero(const IntExpr& size) {
  const Atom* atom = size.atom();
  return atom && atom->kind == Atom::Kind::kSymbol && atom->hint && atom->range.low == 0;
}

Shape settled(Shape sizes) {
  for (IntExpr& size : sizes) {
    if (size.is_constant() || may_be_zero(size)) continue;
    if (is_data_size(size)) {
      require<Undecided>(provably_at_most(0, size), "the size {} may be negative", size.str());
    } else if (decide_less(size, 1)) {
      size = pin(size);
    }
  }
  return sizes;
}

int64_t estimate(const IntExpr& expr) {
  if (expr.is_constant()) return expr.constant_term();
  // A plan outlives its first call, so a small first size says little about the later ones.
  static constexpr int64_t kLeastTypicalSize = 64;
  const IntExpr value = expr.substitute([](const Atom& atom) -> std::optional<IntExpr> {
    if (atom.kind == Atom::Kind::kVariable) return 0;
    if (is_data_size(IntExpr(std::make_shared<Atom>(atom))))
      return std::clamp<int64_t>(atom.range.high / 2, 2, 4 * kLeastTypicalSize);
    return std::max(atom.hint.value_or(0), kLeastTypicalSize);
  });
  return value.constant_term();
}

}  // namespace fuseline
