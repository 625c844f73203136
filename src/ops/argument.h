#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "fuseline/ir/datum.h"
#include "fuseline/ir/type.h"
#include "ops/sym.h"

namespace fuseline {

/// A float. One that derives from the graph's float inputs or from symbolic sizes is also a tensor
/// without dimensions, so that a plan need not depend on its value.
struct Real {
  /// An exact quotient, whose denominator is positive.
  struct Ratio {
    IntExpr numerator;
    IntExpr denominator;
  };

  double value = 0;
  std::optional<Sym> traced;
  uint64_t inputs = 0;  ///< A bit for each float input that it derives from, modulo 64.
  Shape sizes;          ///< The symbolic ints that it derives from.

  /// What it is the rounding of, if that is known. It keeps `int(n / 2)` symbolic.
  std::optional<Ratio> ratio;

  /// It derives from a tensor's elements, so `value` means nothing.
  bool from_data = false;
};

/// A bool that depends on the data, as a tensor without dimensions. Among the results of a plan,
/// also such an int or float.
struct Element {
  Sym tensor;
};

/// A value of which the specialiser knows nothing but where it is in the graph.
struct Unknown {
  Value* value;
};

/// What an operator takes and returns: a `Datum` whose tensors, sizes and floats may be symbolic.
class Arg {
 public:
  Arg() = default;
  Arg(bool value) : value_(value) {}
  Arg(int64_t value) : value_(IntExpr(value)) {}
  Arg(IntExpr value) : value_(std::move(value)) {}
  Arg(double value) : value_(Real{value}) {}
  Arg(Real value) : value_(std::move(value)) {}
  Arg(Complex value) : value_(value) {}
  Arg(std::string value) : value_(std::move(value)) {}
  Arg(Device value) : value_(std::move(value)) {}
  Arg(Sym value);
  Arg(Element value) : value_(std::move(value)) {}
  Arg(Opaque value) : value_(std::move(value)) {}
  Arg(Unknown value) : value_(value) {}
  Arg(const std::vector<Sym>& tensors);
  Arg(const Scalar& number);

  /// `tensor` as the object that it already is.
  static Arg existing(Sym tensor);

  /// Copies of a container share its items, as in Python. Those of a dict are pairs.
  static Arg container(Type::Kind kind, std::vector<Arg> items);
  static Arg list(std::vector<Arg> items);
  static Arg tuple(std::vector<Arg> items);
  static Type::Kind kind_of(const Datum& container);

  /// `datum`, with `leaf` called on each tensor and float in turn.
  static Arg from(const Datum& datum, const std::function<Arg(const Datum&)>& leaf);
  static Arg from(const Datum& datum, Tracer& tracer);

  /// The reverse, with `tensor` called on each tensor and `size` on each integer in turn.
  Datum to_datum(const std::function<Tensor(const Sym&)>& tensor,
                 const std::function<int64_t(const IntExpr&)>& size) const;

  /// Whether it is the same in every call, and if so, its value.
  bool is_constant() const;
  Datum constant() const;

  template <class T>
  bool is() const {
    return std::holds_alternative<
        std::conditional_t<std::is_same_v<T, Sym>, std::shared_ptr<Sym>, T>>(value_);
  }
  bool is_sequence() const { return is<Sequence>(); }
  bool is_tuple() const { return is_sequence() && kind() == Type::Kind::kTuple; }
  Type::Kind kind() const;

  // Each of these throws `InvalidProgram` if the value is of another kind, and `Undecided` if that
  // or its value is not known.
  const Sym& tensor() const;
  const Real& real() const;
  const std::string& text() const;  ///< A string, or a device's name.
  std::vector<Arg>& items() const;
  IntExpr integer() const;  ///< The value of an int or a bool.
  const Sym& element() const { return std::get<Element>(value_).tensor; }
  Value* unknown() const { return std::get<Unknown>(value_).value; }

  /// Copies of a tensor are one object, as in Python. This changes it for all of them.
  void reshape_in_place(const Sym& view) const;

  /// Whether `test` holds for anything within it that is not a container.
  bool any_leaf(const std::function<bool(const Arg&)>& test) const;

  /// A copy with each tensor replaced. One that occurs twice is still one afterwards, and
  /// reshaping it leaves the original alone.
  Arg map_tensors(const std::function<Sym(const Sym&)>& replacement) const;

  /// The value of a number, to which the plan is then tied.
  Scalar number() const;

  /// A tensor as it is, and a number as a tensor of its widest dtype without dimensions.
  Sym as_tensor(Tracer& tracer) const;

  /// The full type, and the kinds alone.
  Type type() const;
  Type erased_type() const;

  /// A short description, for messages.
  std::string str() const;

 private:
  struct Sequence {
    std::shared_ptr<std::vector<Arg>> items;
    Type::Kind kind;
  };

  template <class T>
  const T& get(std::string_view wanted) const;

  std::variant<None, bool, IntExpr, Real, std::string, Device, std::shared_ptr<Sym>, Sequence,
               Element, Unknown, Opaque, Complex>
      value_;
};

}  // namespace fuseline
