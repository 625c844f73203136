#pragma once

#include <compare>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace fuseline {

struct Atom;
struct Guard;
using AtomPtr = std::shared_ptr<const Atom>;

/// An integer expression: a size, a stride or an index. Nearly always a constant, which costs no
/// allocation. Otherwise it is a polynomial in canonical form over atoms (variables, quotients,
/// remainders and minima), so `==` compares structure, and equal polynomials are `==`. Arithmetic
/// wraps around.
class IntExpr {
 public:
  /// A coefficient times a product of atoms, which are sorted.
  struct Term {
    int64_t coefficient;
    std::vector<AtomPtr> factors;
  };

  /// Bounds, both included; the limits of `int64_t` stand for "unbounded".
  struct Range {
    int64_t low;
    int64_t high;
  };

  IntExpr(int64_t value = 0) : constant_(value) {}
  explicit IntExpr(AtomPtr atom);

  /// A size of at least 1 that is known only at run time. Symbols of one name are the same. One
  /// with a `hint`, its value in the call being compiled, can be decided on: see `guards.h`.
  static IntExpr symbol(std::string name, std::optional<int64_t> hint = std::nullopt,
                        std::weak_ptr<std::vector<Guard>> guards = {});

  /// A new loop variable that runs over `[0, extent)`.
  static IntExpr variable(std::string name, IntExpr extent);

  bool is_constant() const { return terms_ == nullptr; }
  int64_t constant_term() const { return constant_; }
  const std::vector<Term>& terms() const;

  /// The atom that this expression consists of, if it is just one.
  const Atom* atom() const;

  /// The extent of the loop variable that this expression is.
  const IntExpr& extent() const;

  Range range() const;

  /// The loop variables that occur, oldest first; and the size symbols.
  std::vector<IntExpr> variables() const;
  std::vector<IntExpr> symbols() const;
  bool depends_on(const IntExpr& variable) const;

  /// How much the value grows when `variable` grows by 1, if that is the same everywhere.
  std::optional<IntExpr> stride_along(const IntExpr& variable) const;

  /// Replaces each variable or symbol for which `replacement` has a value, and simplifies again.
  using Replacement = std::function<std::optional<IntExpr>(const Atom&)>;
  IntExpr substitute(const Replacement& replacement) const;
  IntExpr substitute(const IntExpr& variable, const IntExpr& value) const;

  /// Calls `visit` on every atom, inner ones too.
  void for_each_atom(const std::function<void(const AtomPtr&)>& visit) const;

  std::string str() const;

  friend IntExpr operator+(const IntExpr& a, const IntExpr& b);
  friend IntExpr operator*(const IntExpr& a, const IntExpr& b);
  friend IntExpr operator-(const IntExpr& a, const IntExpr& b) { return a + b * -1; }
  IntExpr operator-() const { return *this * -1; }
  IntExpr& operator+=(const IntExpr& other) { return *this = *this + other; }
  IntExpr& operator*=(const IntExpr& other) { return *this = *this * other; }

  bool operator==(const IntExpr& other) const { return compare(other) == 0; }

  /// An order of structure, for sorting. It says nothing of the values.
  std::strong_ordering compare(const IntExpr& other) const;
  struct Order {
    bool operator()(const IntExpr& a, const IntExpr& b) const { return a.compare(b) < 0; }
  };

  /// The sum of `constant` and `terms`, which may come in any order.
  static IntExpr sum(int64_t constant, std::vector<Term> terms);

 private:
  int64_t constant_ = 0;
  std::shared_ptr<const std::vector<Term>> terms_;
};

struct Atom {
  enum class Kind : uint8_t { kSymbol, kVariable, kQuotient, kRemainder, kMinimum };

  Kind kind;
  IntExpr::Range range;
  IntExpr left;   ///< The first operand.
  IntExpr right;  ///< The second operand, or a variable's extent.

  std::string name;
  uint64_t serial = 0;  ///< Tells variables apart.
  std::optional<int64_t> hint;
  std::weak_ptr<std::vector<Guard>> guards;

  std::strong_ordering compare(const Atom& other) const;
};

using Shape = std::vector<IntExpr>;

/// Division that rounds down, and its remainder, simplified with the ranges of the variables.
/// A divisor that is not constant must be positive.
IntExpr floor_div(const IntExpr& a, const IntExpr& b);
IntExpr floor_mod(const IntExpr& a, const IntExpr& b);
inline IntExpr ceil_div(const IntExpr& a, const IntExpr& b) { return floor_div(a + b - 1, b); }

IntExpr min(const IntExpr& a, const IntExpr& b);
inline IntExpr max(const IntExpr& a, const IntExpr& b) { return a + b - min(a, b); }

/// True only if `a <= b` for all values of the variables and symbols.
bool provably_at_most(const IntExpr& a, const IntExpr& b);

/// `expr` with fewer divisions, where quotients and remainders add up to what was divided.
IntExpr recombined(const IntExpr& expr);

/// `expr` with each variable replaced by the value that it is paired with.
IntExpr substitute(const IntExpr& expr, const std::vector<std::pair<IntExpr, IntExpr>>& values);

IntExpr product(const Shape& factors);

/// As in `[2, batch]`.
std::string to_string(const Shape& shape);

}  // namespace fuseline
