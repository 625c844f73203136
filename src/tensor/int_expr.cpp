#include "fuseline/tensor/int_expr.h"

#include <algorithm>
#include <atomic>

#include "fuseline/support/error.h"
#include "fuseline/support/ranges.h"

namespace fuseline {
namespace {

using Term = IntExpr::Term;
using Range = IntExpr::Range;

int64_t wrapping_add(int64_t a, int64_t b) {
  return static_cast<int64_t>(static_cast<uint64_t>(a) + static_cast<uint64_t>(b));
}

int64_t wrapping_multiply(int64_t a, int64_t b) {
  return static_cast<int64_t>(static_cast<uint64_t>(a) * static_cast<uint64_t>(b));
}

bool is_unbounded(int64_t bound) { return bound == INT64_MIN || bound == INT64_MAX; }

int64_t bound_product(int64_t a, int64_t b) {
  if (a == 0 || b == 0) return 0;
  int64_t result = 0;
  if (!is_unbounded(a) && !is_unbounded(b) && !__builtin_mul_overflow(a, b, &result)) return result;
  return (a < 0) == (b < 0) ? INT64_MAX : INT64_MIN;
}

int64_t bound_sum(int64_t a, int64_t b, int64_t unbounded) {
  int64_t result = 0;
  return a == unbounded || b == unbounded || __builtin_add_overflow(a, b, &result) ? unbounded
                                                                                   : result;
}

Range range_product(Range a, Range b) {
  const auto [low, high] =
      std::minmax({bound_product(a.low, b.low), bound_product(a.low, b.high),
                   bound_product(a.high, b.low), bound_product(a.high, b.high)});
  return {low, high};
}

std::strong_ordering compare_factors(const Term& a, const Term& b) {
  return std::lexicographical_compare_three_way(
      a.factors.begin(), a.factors.end(), b.factors.begin(), b.factors.end(),
      [](const AtomPtr& x, const AtomPtr& y) { return x->compare(*y); });
}

bool is_leaf(const Atom& atom) { return atom.kind <= Atom::Kind::kVariable; }

bool mentions(const Atom& atom, const IntExpr& variable) {
  if (is_leaf(atom)) return atom.compare(*variable.atom()) == 0;
  return atom.left.depends_on(variable) || atom.right.depends_on(variable);
}

std::vector<IntExpr> leaves(const IntExpr& expr, Atom::Kind kind) {
  std::vector<IntExpr> found;
  expr.for_each_atom([&](const AtomPtr& atom) {
    if (atom->kind == kind) found.emplace_back(atom);
  });
  std::sort(found.begin(), found.end(), IntExpr::Order());
  found.erase(std::unique(found.begin(), found.end()), found.end());
  return found;
}

std::string atom_text(const Atom& atom) {
  switch (atom.kind) {
    case Atom::Kind::kQuotient:
      return fmt::format("div({}, {})", atom.left.str(), atom.right.str());
    case Atom::Kind::kRemainder:
      return fmt::format("mod({}, {})", atom.left.str(), atom.right.str());
    case Atom::Kind::kMinimum: return fmt::format("min({}, {})", atom.left.str(), atom.right.str());
    default: return atom.name;
  }
}

}  // namespace

std::strong_ordering Atom::compare(const Atom& other) const {
  if (this == &other) return std::strong_ordering::equal;
  if (kind != other.kind) return kind <=> other.kind;
  if (kind == Kind::kSymbol) return name <=> other.name;
  if (kind == Kind::kVariable) return serial <=> other.serial;
  const std::strong_ordering first = left.compare(other.left);
  return first != 0 ? first : right.compare(other.right);
}

IntExpr::IntExpr(AtomPtr atom)
    : terms_(std::make_shared<std::vector<Term>>(1, Term{1, {std::move(atom)}})) {}

IntExpr IntExpr::symbol(std::string name, std::optional<int64_t> hint,
                        std::weak_ptr<std::vector<Guard>> guards) {
  return IntExpr(std::make_shared<Atom>(Atom{.kind = Atom::Kind::kSymbol,
                                             .range = {1, INT64_MAX},
                                             .name = std::move(name),
                                             .hint = hint,
                                             .guards = std::move(guards)}));
}

IntExpr IntExpr::variable(std::string name, IntExpr extent) {
  static std::atomic<uint64_t> next_serial;
  const int64_t high = std::max<int64_t>(bound_sum(extent.range().high, -1, INT64_MAX), 0);
  return IntExpr(std::make_shared<Atom>(Atom{.kind = Atom::Kind::kVariable,
                                             .range = {0, high},
                                             .right = std::move(extent),
                                             .name = std::move(name),
                                             .serial = ++next_serial}));
}

IntExpr IntExpr::sum(int64_t constant, std::vector<Term> terms) {
  std::sort(terms.begin(), terms.end(),
            [](const Term& a, const Term& b) { return compare_factors(a, b) < 0; });
  IntExpr result = constant;
  std::vector<Term> merged;
  for (Term& term : terms) {
    if (term.factors.empty()) {
      result.constant_ = wrapping_add(result.constant_, term.coefficient);
    } else if (!merged.empty() && compare_factors(merged.back(), term) == 0) {
      merged.back().coefficient = wrapping_add(merged.back().coefficient, term.coefficient);
    } else {
      merged.push_back(std::move(term));
    }
  }
  std::erase_if(merged, [](const Term& term) { return term.coefficient == 0; });
  if (!merged.empty()) result.terms_ = std::make_shared<std::vector<Term>>(std::move(merged));
  return result;
}

const std::vector<Term>& IntExpr::terms() const {
  static const std::vector<Term> none;
  return terms_ ? *terms_ : none;
}

const Atom* IntExpr::atom() const {
  if (constant_ != 0 || terms().size() != 1) return nullptr;
  const Term& term = terms_->front();
  return term.coefficient == 1 && term.factors.size() == 1 ? term.factors[0].get() : nullptr;
}

const IntExpr& IntExpr::extent() const {
  const Atom* variable = atom();
  if (!variable || variable->kind != Atom::Kind::kVariable) {
    fail<InternalError>("{} is not a loop variable", str());
  }
  return variable->right;
}

Range IntExpr::range() const {
  Range total{constant_, constant_};
  for (const Term& term : terms()) {
    Range part{term.coefficient, term.coefficient};
    for (const AtomPtr& factor : term.factors) part = range_product(part, factor->range);
    total = {bound_sum(total.low, part.low, INT64_MIN),
             bound_sum(total.high, part.high, INT64_MAX)};
  }
  return total;
}

void IntExpr::for_each_atom(const std::function<void(const AtomPtr&)>& visit) const {
  for (const Term& term : terms()) {
    for (const AtomPtr& factor : term.factors) {
      visit(factor);
      if (is_leaf(*factor)) continue;
      factor->left.for_each_atom(visit);
      factor->right.for_each_atom(visit);
    }
  }
}

std::vector<IntExpr> IntExpr::variables() const { return leaves(*this, Atom::Kind::kVariable); }
std::vector<IntExpr> IntExpr::symbols() const { return leaves(*this, Atom::Kind::kSymbol); }

bool IntExpr::depends_on(const IntExpr& variable) const {
  return any_of(terms(), [&](const Term& term) {
    return any_of(term.factors, [&](const AtomPtr& factor) { return mentions(*factor, variable); });
  });
}

std::optional<IntExpr> IntExpr::stride_along(const IntExpr& variable) const {
  std::vector<Term> stride;
  for (const Term& term : terms()) {
    Term rest{term.coefficient, {}};
    for (const AtomPtr& factor : term.factors) {
      if (!mentions(*factor, variable)) {
        rest.factors.push_back(factor);
      } else if (!is_leaf(*factor)) {
        return std::nullopt;
      }
    }
    const size_t power = term.factors.size() - rest.factors.size();
    if (power > 1) return std::nullopt;
    if (power == 1) stride.push_back(std::move(rest));
  }
  return sum(0, std::move(stride));
}

IntExpr IntExpr::substitute(const Replacement& replacement) const {
  const auto rebuild = [&](const AtomPtr& atom) {
    if (is_leaf(*atom)) {
      std::optional<IntExpr> value = replacement(*atom);
      return value ? *std::move(value) : IntExpr(atom);
    }
    const IntExpr left = atom->left.substitute(replacement);
    const IntExpr right = atom->right.substitute(replacement);
    if (atom->kind == Atom::Kind::kMinimum) return min(left, right);
    return atom->kind == Atom::Kind::kQuotient ? floor_div(left, right) : floor_mod(left, right);
  };

  IntExpr total = constant_;
  for (const Term& term : terms()) {
    IntExpr part = term.coefficient;
    for (const AtomPtr& factor : term.factors) part *= rebuild(factor);
    total += part;
  }
  return total;
}

IntExpr IntExpr::substitute(const IntExpr& variable, const IntExpr& value) const {
  if (!depends_on(variable)) return *this;
  return substitute([&](const Atom& atom) {
    return atom.compare(*variable.atom()) == 0 ? std::optional(value) : std::nullopt;
  });
}

std::string IntExpr::str() const {
  std::string text;
  const auto add = [&](int64_t coefficient, const std::string& factors) {
    std::string number = std::to_string(coefficient);
    // The lowest number has no opposite that could be read back.
    const bool subtracts = coefficient < 0 && coefficient != INT64_MIN;
    if (subtracts) number.erase(0, 1);
    if (subtracts || !text.empty()) text += text.empty() ? "-" : (subtracts ? " - " : " + ");
    text += factors.empty() ? number : (number == "1" ? factors : number + "*" + factors);
  };
  for (const Term& term : terms()) {
    add(term.coefficient,
        join(term.factors, [](const AtomPtr& atom) { return atom_text(*atom); }, "*"));
  }
  if (constant_ != 0 || text.empty()) add(constant_, "");
  return text;
}

std::strong_ordering IntExpr::compare(const IntExpr& other) const {
  if (constant_ != other.constant_ || terms_ == other.terms_) return constant_ <=> other.constant_;
  return std::lexicographical_compare_three_way(
      terms().begin(), terms().end(), other.terms().begin(), other.terms().end(),
      [](const Term& a, const Term& b) {
        const std::strong_ordering factors = compare_factors(a, b);
        return factors != 0 ? factors : a.coefficient <=> b.coefficient;
      });
}

IntExpr operator+(const IntExpr& a, const IntExpr& b) {
  const int64_t constant = wrapping_add(a.constant_, b.constant_);
  if (a.is_constant() || b.is_constant()) {
    IntExpr result = a.is_constant() ? b : a;
    result.constant_ = constant;
    return result;
  }
  std::vector<Term> terms = *a.terms_;
  append(terms, *b.terms_);
  return IntExpr::sum(constant, std::move(terms));
}

IntExpr operator*(const IntExpr& a, const IntExpr& b) {
  const int64_t constant = wrapping_multiply(a.constant_, b.constant_);
  if (a.is_constant() && b.is_constant()) return constant;
  if (a == 1 || b == 1) return a == 1 ? b : a;

  std::vector<Term> terms;
  for (const Term& x : a.terms()) {
    terms.push_back({wrapping_multiply(x.coefficient, b.constant_), x.factors});
    for (const Term& y : b.terms()) {
      Term& both = terms.emplace_back(Term{wrapping_multiply(x.coefficient, y.coefficient), {}});
      std::merge(x.factors.begin(), x.factors.end(), y.factors.begin(), y.factors.end(),
                 std::back_inserter(both.factors),
                 [](const AtomPtr& p, const AtomPtr& q) { return p->compare(*q) < 0; });
    }
  }
  for (const Term& y : b.terms()) {
    terms.push_back({wrapping_multiply(y.coefficient, a.constant_), y.factors});
  }
  return IntExpr::sum(constant, std::move(terms));
}

IntExpr substitute(const IntExpr& expr, const std::vector<std::pair<IntExpr, IntExpr>>& values) {
  if (values.empty()) return expr;
  return expr.substitute([&](const Atom& atom) -> std::optional<IntExpr> {
    for (const auto& [variable, value] : values) {
      if (atom.compare(*variable.atom()) == 0) return value;
    }
    return std::nullopt;
  });
}

IntExpr product(const Shape& factors) {
  IntExpr result = 1;
  for (const IntExpr& factor : factors) result *= factor;
  return result;
}

std::string to_string(const Shape& shape) {
  return "[" + join(shape, [](const IntExpr& size) { return size.str(); }) + "]";
}

}  // namespace fuseline
