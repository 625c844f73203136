// The operations on `IntExpr` that reason with ranges: division, remainder, minimum and order.

#include <algorithm>
#include <numeric>

#include "fuseline/support/error.h"
#include "fuseline/support/ranges.h"
#include "fuseline/tensor/int_expr.h"

namespace fuseline {
namespace {

/// `std::gcd` cannot negate the lowest number, so half of that stands in for it.
int64_t common_divisor(int64_t a, int64_t b) {
  return std::gcd(a == INT64_MIN ? a / 2 : a, b == INT64_MIN ? b / 2 : b);
}

using Term = IntExpr::Term;

int64_t divide_down(int64_t a, int64_t b) { return a / b - (a % b < 0 ? 1 : 0); }

IntExpr make_atom(Atom::Kind kind, IntExpr::Range range, const IntExpr& a, const IntExpr& b) {
  return IntExpr(std::make_shared<Atom>(Atom{.kind = kind, .range = range, .left = a, .right = b}));
}

/// A dividend, written as `quotient * divisor + rest`.
struct Split {
  IntExpr quotient;
  IntExpr rest;
};

std::optional<Term> divide_term(Term term, const Term& divisor) {
  if (term.coefficient % divisor.coefficient != 0) return std::nullopt;
  term.coefficient /= divisor.coefficient;
  for (const AtomPtr& factor : divisor.factors) {
    const auto same = [&](const AtomPtr& other) { return other->compare(*factor) == 0; };
    const auto found = std::find_if(term.factors.begin(), term.factors.end(), same);
    if (found == term.factors.end()) return std::nullopt;
    term.factors.erase(found);
  }
  return term;
}

/// Takes out of `a` the terms that are multiples of `b`.
Split split_multiples(const IntExpr& a, const IntExpr& b) {
  Split split{b.is_constant() ? divide_down(a.constant_term(), b.constant_term()) : 0, a};
  split.rest += -split.quotient * b;
  const Term lead = b.is_constant() ? Term{b.constant_term(), {}} : b.terms().front();
  for (const Term& term : a.terms()) {
    const std::optional<Term> part = divide_term(term, lead);
    if (!part) continue;
    const IntExpr multiple = IntExpr::sum(0, {*part});
    const IntExpr rest = split.rest - multiple * b;
    if (rest.terms().size() < split.rest.terms().size()) split = {split.quotient + multiple, rest};
  }
  return split;
}

bool is_below(const IntExpr& a, const IntExpr& limit) {
  return provably_at_most(0, a) && provably_at_most(a + 1, limit);
}

/// The quotient and the remainder.
Split divide(const IntExpr& a, const IntExpr& b) {
  require<ExecutionError>(b != 0, "integer division by zero");
  if (b == 1 || b == -1) return {a * b, 0};
  if (a.is_constant() && b.is_constant()) {
    const int64_t rest = a.constant_term() % b.constant_term();
    const bool adjust = rest != 0 && (rest < 0) != (b.constant_term() < 0);
    return {a.constant_term() / b.constant_term() - (adjust ? 1 : 0), adjust ? rest + b : rest};
  }
  if (b.is_constant() && b.constant_term() < 0 && b != INT64_MIN) {
    const Split mirrored = divide(-a, -b);
    return {mirrored.quotient, -mirrored.rest};
  }

  const auto [whole, rest] = split_multiples(a, b);
  if (rest == 0 || is_below(rest, b)) return {whole, rest};
  // An index that counts from the end of a dynamic size leaves a negative rest.
  if (!b.is_constant() && rest.constant_term() < 0 && is_below(rest + b, b))
    return {whole - 1, rest + b};
  const IntExpr::Range range = rest.range();
  IntExpr::Range quotients{range.low < 0 ? INT64_MIN : 0, INT64_MAX};

  if (b.is_constant()) {
    const int64_t divisor = b.constant_term();
    if (range.low != INT64_MIN) quotients.low = divide_down(range.low, divisor);
    if (range.high != INT64_MAX) quotients.high = divide_down(range.high, divisor);
    if (quotients.low == quotients.high) return {whole + quotients.low, rest - b * quotients.low};
  }

  // (g * high + low) / (g * c) is high / c when 0 <= low < g.
  int64_t content = b.constant_term();
  for (const Term& term : b.terms()) content = common_divisor(content, term.coefficient);
  for (const Term& term : rest.terms()) {
    const int64_t common = common_divisor(term.coefficient, content);
    if (common == 1) continue;
    const auto [high, low] = split_multiples(rest, common);
    if (!is_below(low, common)) continue;
    const Split inner = divide(high, split_multiples(b, common).quotient);
    return {whole + inner.quotient, inner.rest * common + low};
  }

  const int64_t most = b.range().high;
  Split result{
      make_atom(Atom::Kind::kQuotient, quotients, rest, b),
      make_atom(Atom::Kind::kRemainder, {0, most == INT64_MAX ? most : most - 1}, rest, b)};
  if (const Atom* inner = rest.atom(); inner) {
    if (inner->kind == Atom::Kind::kQuotient) {
      result.quotient = floor_div(inner->left, inner->right * b);
    } else if (inner->kind == Atom::Kind::kRemainder &&
               split_multiples(inner->right, b).rest == 0) {
      result.rest = floor_mod(inner->left, b);
    }
  }
  return {whole + result.quotient, result.rest};
}

/// Whether `expr` is at least 0 wherever the loops over `variables` run.
/// There their extents are positive, so it does not matter if those are among its factors.
bool is_not_negative(IntExpr expr, const Shape& variables) {
  for (const IntExpr& variable : variables) {
    if (expr.range().low >= 0) break;
    if (variable.extent().is_constant()) continue;
    const Split split = split_multiples(expr, variable.extent());
    if (split.rest == 0) expr = split.quotient;
  }
  return expr.range().low >= 0;
}

/// Replaces each factor of each term for which `replacement` has a value.
template <class Replacement>
IntExpr with_factors(const IntExpr& expr, Replacement replacement) {
  IntExpr total = expr.constant_term();
  for (const Term& term : expr.terms()) {
    IntExpr part = term.coefficient;
    for (const AtomPtr& factor : term.factors)
      part *= replacement(*factor).value_or(IntExpr(factor));
    total += part;
  }
  return total;
}

/// The divisions that involve a loop variable; the others are done before any loop.
int count_divisions(const IntExpr& expr) {
  Shape seen;
  expr.for_each_atom([&](const AtomPtr& atom) {
    const bool divides =
        atom->kind == Atom::Kind::kQuotient || atom->kind == Atom::Kind::kRemainder;
    if (divides && !atom->left.variables().empty() && !contains(seen, IntExpr(atom)))
      seen.emplace_back(atom);
  });
  return static_cast<int>(seen.size());
}

/// A lower bound of `expr` in which no size is divided, where the quotients are subtracted: it
/// counts `c * div(x, c)` as `x`, which is at least as much.
IntExpr without_subtracted_quotients(const IntExpr& expr) {
  IntExpr total = expr.constant_term();
  for (const Term& term : expr.terms()) {
    IntExpr::Term rest = term;
    IntExpr dividends = 1;
    std::erase_if(rest.factors, [&](const AtomPtr& factor) {
      const bool is_whole = factor->kind == Atom::Kind::kQuotient && factor->right.is_constant() &&
                            rest.coefficient % factor->right.constant_term() == 0;
      if (!is_whole) return false;
      rest.coefficient /= factor->right.constant_term();
      dividends *= factor->left;
      return true;
    });
    const bool is_subtracted =
        term.coefficient < 0 &&
        all_of(term.factors, [](const AtomPtr& a) { return a->range.low >= 0; });
    total += is_subtracted ? IntExpr::sum(0, {rest}) * dividends : IntExpr::sum(0, {term});
  }
  return total;
}

/// Whether `expr` is at least 0 once a minimum that it subtracts is replaced by one of its
/// operands.
bool covers_a_minimum(const IntExpr& expr) {
  return any_of(expr.terms(), [&](const Term& term) {
    if (term.coefficient > 0 || term.factors.size() != 1) return false;
    const Atom& atom = *term.factors[0];
    if (atom.kind != Atom::Kind::kMinimum) return false;
    const IntExpr rest = expr - IntExpr::sum(0, {term});
    return (rest + atom.left * term.coefficient).range().low >= 0 ||
           (rest + atom.right * term.coefficient).range().low >= 0;
  });
}

}  // namespace

IntExpr recombined(const IntExpr& expr) {
  const int divisions = count_divisions(expr);
  if (divisions < 2) return expr;
  const IntExpr expanded = with_factors(expr, [](const Atom& atom) -> std::optional<IntExpr> {
    if (atom.kind != Atom::Kind::kRemainder || atom.left.variables().empty()) return std::nullopt;
    return atom.left - atom.right * floor_div(atom.left, atom.right);
  });
  return count_divisions(expanded) < divisions ? recombined(expanded) : expr;
}

IntExpr floor_div(const IntExpr& a, const IntExpr& b) { return divide(a, b).quotient; }
IntExpr floor_mod(const IntExpr& a, const IntExpr& b) { return divide(a, b).rest; }

IntExpr min(const IntExpr& a, const IntExpr& b) {
  if (provably_at_most(a, b)) return a;
  if (provably_at_most(b, a)) return b;
  const IntExpr::Range range{std::min(a.range().low, b.range().low),
                             std::min(a.range().high, b.range().high)};
  return a.compare(b) < 0 ? make_atom(Atom::Kind::kMinimum, range, a, b)
                          : make_atom(Atom::Kind::kMinimum, range, b, a);
}

bool provably_at_most(const IntExpr& a, const IntExpr& b) {
  if (a.range().high <= b.range().low) return true;
  if (a.is_constant() && b.is_constant()) return false;
  if (a == INT64_MAX || b == INT64_MIN || b == -INT64_MAX) return false;
  IntExpr slack = b - a;

  // The slack is least at one end of each variable along which it only grows or shrinks. Newer
  // variables go first, since their extents may name older ones.
  const Shape all = slack.variables();
  for (Shape left = all; slack.range().low < 0; left = slack.variables()) {
    std::optional<IntExpr> least;
    for (auto variable = left.rbegin(); !least && variable != left.rend(); ++variable) {
      const std::optional<IntExpr> stride = slack.stride_along(*variable);
      if (stride && is_not_negative(-*stride, all)) {
        least = slack.substitute(*variable, variable->extent() - 1);
      } else if (stride && is_not_negative(*stride, all)) {
        least = slack.substitute(*variable, 0);
      }
    }
    if (!least)
      return left.empty() &&
             (without_subtracted_quotients(slack).range().low >= 0 || covers_a_minimum(slack));
    slack = *least;
  }
  return true;
}

}  // namespace fuseline
