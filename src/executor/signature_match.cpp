// What each call does with a signature. It allocates nothing, unless it is asked for words.

#include <deque>
#include "executor/signature.h"
#include "fuseline/support/ranges.h"
#include "ir/printer.h"

namespace fuseline {
namespace {

using enum Measure::Kind;

/// Computes expressions from the values of their symbols. Arithmetic wraps around.
struct Evaluation {
  int64_t of(const IntExpr& expr) {
    int64_t total = expr.constant_term();
    if (expr.is_constant()) return total;
    for (const IntExpr::Term& term : expr.terms()) {
      int64_t part = term.coefficient;
      for (const AtomPtr& factor : term.factors)
        overflows |= __builtin_mul_overflow(part, of(*factor), &part);
      overflows |= __builtin_add_overflow(total, part, &total);
    }
    return total;
  }

  int64_t of(const Atom& atom) {
    if (atom.kind == Atom::Kind::kSymbol) return values[index_of(atom)];
    const int64_t left = of(atom.left);
    const int64_t right = of(atom.right);
    if (atom.kind == Atom::Kind::kMinimum) return std::min(left, right);
    // A guard that comes earlier keeps a divisor positive, unless it has wrapped around.
    overflows |= right <= 0;
    if (right <= 0) return 0;
    const int64_t rest = left % right;
    if (atom.kind == Atom::Kind::kRemainder) return rest < 0 ? rest + right : rest;
    return left / right - (rest < 0 ? 1 : 0);
  }

  /// A symbol from a node's attribute is not the signature's own, and has only its name.
  size_t index_of(const Atom& symbol) const {
    if (symbol.serial != 0) return symbol.serial - 1;
    const auto found = std::ranges::find(symbols, IntExpr::symbol(symbol.name));
    require(found != symbols.end(), "no input has the size {}", symbol.name);
    return found - symbols.begin();
  }

  const Shape& symbols;
  const Dims& values;
  bool overflows = false;
};

std::string describe(const Datum& argument) {
  if (argument.is<Tensor>()) return argument.as<Tensor>().str();
  return argument.items() ? fmt::format("a sequence of {} items", argument.items()->size())
                          : literal_text(argument);
}

}  // namespace

template <bool explains>
class Signature::Matcher {
 public:
  Matcher(const Signature& signature, Binding& binding)
      : signature_(signature), binding_(binding), evaluation_{signature.symbols_, binding.sizes} {}

  bool match(const std::vector<Datum>& arguments) {
    binding_.arguments.clear();
    binding_.tensors.clear();
    binding_.integers.clear();
    binding_.sizes.assign(signature_.symbols_.size(), 0);
    if (!match(signature_.patterns_, arguments)) return false;
    for (const Equation& equation : signature_.equations_) {
      if (!solve(equation)) return false;
    }
    if (!signature_.overlaps_.empty() &&
        signature_.overlaps_of(binding_.tensors) != signature_.overlaps_)
      return differs([] { return "the tensors overlap in another way"; });
    if (!signature_.twins_.empty() && find_twins(binding_.tensors) != signature_.twins_)
      return differs([] { return "other tensors are one object"; });
    for (size_t place = 0; place < signature_.margins_.size(); ++place) {
      const Tensor* tensor = binding_.tensors[place];
      if (Margins::of(tensor) != signature_.margins_[place]) {
        return differs(
            [&] { return signature_.leaf_names_[place] + " lies elsewhere in its storage"; });
      }
      if (tensor) binding_.arguments[place] = tensor->storage().data();
    }
    const auto holds = [&](const Guard& guard) {
      return guard.accepts(evaluation_.of(guard.expr)) || differs([&] { return violated(guard); });
    };
    return all_of(*signature_.guards_, holds) &&
           (!evaluation_.overflows || differs([] { return "its conditions overflow 64 bits"; }));
  }

  std::conditional_t<explains, std::string, None> reason;

 private:
  bool differs([[maybe_unused]] const auto& in_words) {
    if constexpr (explains) reason = in_words();
    return false;
  }

  bool differs(const Measure& measure, int64_t actual, const IntExpr& expected) {
    return differs([&] {
      return fmt::format("{} is {}, not {}", name_of(measure), actual, with_values(expected));
    });
  }

  std::string name_of(const Measure& measure) const {
    if (measure.kind == kInteger) return signature_.integer_names_[measure.place];
    return fmt::format("{}.{}({})", signature_.leaf_names_[measure.place],
                       measure.kind == kSize ? "size" : "stride", measure.dim);
  }

  /// As in `2*n, where n = 3 (%x.size(0))`.
  std::string with_values(const IntExpr& expr, const std::string& suffix = "") const {
    std::vector<std::string> known;
    for (const Equation& equation : signature_.equations_) {
      const Atom* symbol = equation.symbol;
      if (!symbol || binding_.sizes[symbol->serial - 1] == 0) continue;
      if (!expr.depends_on(signature_.symbols_[symbol->serial - 1])) continue;
      known.push_back(fmt::format("{} = {} (from {})", symbol->name,
                                  binding_.sizes[symbol->serial - 1], name_of(equation.measure)));
    }
    return expr.str() + suffix + (known.empty() ? "" : ", where " + join(known, std::identity()));
  }

  std::string violated(const Guard& guard) const {
    constexpr const char* kRelations[] = {" == 0", " != 0", " >= 0"};
    return "the plan assumes " +
           with_values(guard.expr, kRelations[static_cast<int>(guard.relation)]);
  }

  bool solve(const Equation& equation) {
    const Measure& measure = equation.measure;
    const Tensor* tensor = measure.kind == kInteger ? nullptr : binding_.tensors[measure.place];
    const int64_t actual =
        tensor ? (measure.kind == kSize ? tensor->sizes() : tensor->strides())[measure.dim]
               : binding_.integers[measure.place];
    const int64_t rest = evaluation_.of(equation.rest);
    const Atom* symbol = equation.symbol;
    if (!symbol) {
      return actual == rest || (measure.kind == kStride && tensor->sizes()[measure.dim] == 1) ||
             differs(measure, actual, equation.rest);
    }

    int64_t value = 0;
    bool is_whole = !__builtin_sub_overflow(actual, rest, &value) && value != INT64_MIN;
    if (is_whole && equation.factor != 1) {
      is_whole = value % equation.factor == 0;
      value /= equation.factor;
    }
    if (is_whole && value >= symbol->range.low && value <= symbol->range.high) {
      binding_.sizes[symbol->serial - 1] = value;
      return true;
    }
    return differs([&] {
      const IntExpr size =
          equation.rest + signature_.symbols_[symbol->serial - 1] * equation.factor;
      const std::string most =
          symbol->range.high == INT64_MAX ? "" : fmt::format(" <= {}", symbol->range.high);
      return fmt::format("{} is {}, not {}", name_of(measure), actual,
                         with_values(size, fmt::format(" with {} <= {}{}", symbol->range.low,
                                                       symbol->name, most)));
    });
  }

  /// Checks the sizes and strides that are constant. The equations have the others.
  bool match(const Sym& pattern, const Tensor& tensor) {
    const Layout& layout = pattern.layout();
    const auto place = static_cast<int>(binding_.tensors.size());
    const auto rank = static_cast<int>(layout.sizes.size());
    if (pattern.dtype() != tensor.dtype() || rank != std::ssize(tensor.sizes())) {
      return differs([&] {
        return fmt::format("{} is {}, not {}", signature_.leaf_names_[place], tensor.str(),
                           pattern.str());
      });
    }
    if (pattern.is_conjugate() != tensor.provenance.is_conjugate)
      return differs(
          [&] { return signature_.leaf_names_[place] + " differs in being a conjugate"; });
    const auto agrees = [&](Measure::Kind kind, int dim, int64_t actual, const IntExpr& expected) {
      return !expected.is_constant() || expected.constant_term() == actual ||
             differs({kind, place, rank, dim}, actual, expected);
    };
    for (int dim = 0; dim < rank; ++dim) {
      if (!agrees(kSize, dim, tensor.sizes()[dim], layout.sizes[dim])) return false;
    }
    for (int dim = 0; dim < rank; ++dim) {
      if (tensor.sizes()[dim] != 1 &&
          !agrees(kStride, dim, tensor.strides()[dim], layout.strides[dim]))
        return false;
    }
    binding_.arguments.push_back(tensor.data());
    binding_.tensors.push_back(&tensor);
    return true;
  }

  bool match(const Real& pattern, const Datum& argument) {
    if (signature_.pinned_floats_ & pattern.inputs && !argument.identical(pattern.value)) {
      return differs([&] {
        return fmt::format("{} is {}, not {}", signature_.leaf_names_[binding_.tensors.size()],
                           describe(argument), describe(pattern.value));
      });
    }
    // Kernels only read their inputs.
    binding_.arguments.push_back(const_cast<double*>(&argument.as<double>()));
    binding_.tensors.push_back(nullptr);
    return true;
  }

  bool match(const IntExpr& pattern, int64_t argument) {
    const Measure measure{kInteger, static_cast<int>(binding_.integers.size())};
    binding_.integers.push_back(argument);
    return !pattern.is_constant() || pattern.constant_term() == argument ||
           differs(measure, argument, pattern);
  }

  bool match(const std::vector<Arg>& patterns, const std::vector<Datum>& arguments) {
    if (patterns.size() != arguments.size()) {
      return differs([&] {
        return fmt::format("there are {} items, not {}", arguments.size(), patterns.size());
      });
    }
    for (size_t index = 0; index < patterns.size(); ++index) {
      if (!match(patterns[index], arguments[index])) return false;
    }
    return true;
  }

  bool match(const Arg& pattern, const Datum& argument) {
    if (pattern.is<Sym>() && argument.is<Tensor>())
      return match(pattern.tensor(), argument.as<Tensor>());
    if (pattern.is<Real>() && argument.is<double>()) return match(pattern.real(), argument);
    if (pattern.is<IntExpr>() && argument.is<int64_t>())
      return match(pattern.integer(), argument.as<int64_t>());
    if (pattern.is_sequence() && argument.items() && pattern.kind() == Arg::kind_of(argument))
      return match(pattern.items(), *argument.items());
    return (pattern.is_constant() && argument.identical(pattern.constant())) || differs([&] {
             return fmt::format("an argument is {}, not {}", describe(argument), pattern.str());
           });
  }

  const Signature& signature_;
  Binding& binding_;
  Evaluation evaluation_;
};

/// `before` is negative if the start of the storage cannot be reached.
Signature::Margins Signature::Margins::of(const Tensor* tensor) {
  if (!tensor) return {};
  const int64_t before = tensor->provenance.storage_offset;
  if (tensor->provenance.is_excerpt || (before > 0 && !tensor->address())) return {-1};
  return {before, tensor->storage().span() - before - tensor->span()};
}

std::vector<Placement> Signature::overlaps_of(const std::vector<const Tensor*>& tensors) const {
  if (margins_.empty()) return find_overlaps(tensors);
  std::deque<Tensor> storages;
  return find_overlaps(mapped(tensors, [&](const Tensor* tensor) -> const Tensor* {
    return tensor ? &storages.emplace_back(tensor->storage()) : nullptr;
  }));
}

bool Signature::match(const std::vector<Datum>& arguments, Binding& binding) const {
  return Matcher<false>(*this, binding).match(arguments);
}

std::string Signature::mismatch(const std::vector<Datum>& arguments) const {
  Binding binding;
  Matcher<true> matcher(*this, binding);
  matcher.match(arguments);
  return matcher.reason;
}

int64_t Signature::evaluate_symbolic(const IntExpr& size, const Binding& binding) const {
  Evaluation evaluation{symbols_, binding.sizes};
  const int64_t value = evaluation.of(size);
  if (evaluation.overflows) fail<ExecutionError>("{} does not fit in 64 bits", size.str());
  return value;
}

}  // namespace fuseline
