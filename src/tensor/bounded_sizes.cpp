#include "tensor/bounded_sizes.h"

#include "fuseline/support/ranges.h"
#include "tensor/guards.h"

namespace fuseline {
namespace {

constexpr std::string_view kDataSuffix = ".size";

IntExpr bound_of_factor(const AtomPtr& atom) {
  if (!depends_on_run(IntExpr(atom))) return IntExpr(atom);
  switch (atom->kind) {
    case Atom::Kind::kMinimum: return min(greatest_size(atom->left), greatest_size(atom->right));
    case Atom::Kind::kQuotient:
      return floor_div(greatest_size(atom->left), depends_on_run(atom->right) ? 1 : atom->right);
    default: return greatest_size(atom->right) - 1;
  }
}

}  // namespace

IntExpr data_size(size_t number, const IntExpr& most) {
  Atom atom = *runtime_symbol(number, greatest_size(most) + 1).atom();
  atom.name += kDataSuffix;
  return IntExpr(std::make_shared<Atom>(std::move(atom)));
}

bool is_data_size(const IntExpr& expr) {
  return depends_on_run(expr) && all_of(expr.symbols(), [](const IntExpr& symbol) {
           return !depends_on_run(symbol) || symbol.atom()->name.ends_with(kDataSuffix);
         });
}

bool has_data_size(const Shape& sizes) { return any_of(sizes, is_data_size); }

IntExpr greatest_size(const IntExpr& size) {
  if (!depends_on_run(size)) return size;
  IntExpr total = size.constant_term();
  for (const IntExpr::Term& term : size.terms()) {
    const IntExpr part = IntExpr::sum(0, {term});
    const bool is_monotonic = term.coefficient > 0 && all_of(term.factors, [](const AtomPtr& atom) {
                                return atom->range.low >= 0;
                              });
    if (!depends_on_run(part)) {
      total += part;
    } else if (is_monotonic) {
      total += product(mapped(term.factors, bound_of_factor)) * term.coefficient;
    } else {
      require<Undecided>(part.range().high != INT64_MAX, "the size {} has no bound", size.str());
      total += part.range().high;
    }
  }
  return total;
}

Shape greatest_size(const Shape& sizes) {
  return mapped(sizes, [](const IntExpr& size) { return greatest_size(size); });
}

}  // namespace fuseline
