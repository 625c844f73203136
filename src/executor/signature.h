#pragma once

#include <memory>
#include <string>
#include <vector>

#include "executor/overlap.h"
#include "executor/variation.h"
#include "passes/decompose.h"
#include "tensor/guards.h"

namespace fuseline {

/// What one call gives a plan.
struct Binding {
  std::vector<void*> arguments;        ///< The data of each tensor and float among the arguments.
  std::vector<const Tensor*> tensors;  ///< The tensor at each of those places, or null for a float.
  Dims integers;                       ///< Each int among the arguments.
  Dims sizes;                          ///< The value of each symbol.
};

/// Thrown for a call that writes, and has tensors of different dtypes on the same memory.
class MixedOverlap : public Unsupported {
 public:
  using Unsupported::Unsupported;
};

/// The calls that a plan is right for: the dtypes, sizes and strides of tensors, the structure of
/// containers, the values of all other arguments but floats, and what was assumed on the way. If
/// the graph writes, also how the tensors overlap; if it observes storages, where they lie in
/// those.
class Signature {
 public:
  /// Starts from one call. A size stays symbolic where `graph` names it or leaves the outermost one
  /// dynamic, and so does any size, stride or int that has varied. Makes the inputs of
  /// `decomposer`.
  Signature(const Graph& graph, const std::vector<Datum>& arguments, const Variation& variation,
            Decomposer& decomposer);

  /// The arguments as operators see them.
  const std::vector<Arg>& patterns() const { return patterns_; }
  const Shape& symbols() const { return symbols_; }
  const Variation& variation() const { return variation_; }

  /// Ties the signature to the present values of these float inputs.
  void pin_floats(uint64_t inputs) { pinned_floats_ = inputs; }

  /// Whether the call matches. If so, `binding` points into `arguments`.
  bool match(const std::vector<Datum>& arguments, Binding& binding) const;

  /// The first thing that keeps the call from matching, in words.
  std::string mismatch(const std::vector<Datum>& arguments) const;

  /// The value of `size` in a call that has matched. Throws `ExecutionError` if it overflows.
  int64_t evaluate(const IntExpr& size, const Binding& binding) const {
    return size.is_constant() ? size.constant_term() : evaluate_symbolic(size, binding);
  }

 private:
  class Builder;
  template <bool explains>
  class Matcher;

  /// Says that a measure is `factor * symbol + rest`, which gives the symbol its value; or, without
  /// a symbol, that it is `rest`.
  struct Equation {
    Measure measure;
    IntExpr rest;
    const Atom* symbol = nullptr;
    int64_t factor = 0;
  };

  /// The elements of a tensor's storage that lie before and after it.
  struct Margins {
    int64_t before = 0;
    int64_t after = 0;

    static Margins of(const Tensor* tensor);
    bool operator==(const Margins&) const = default;
  };

  /// How the memory that a plan is given for each of `tensors` overlaps that of the others.
  std::vector<Placement> overlaps_of(const std::vector<const Tensor*>& tensors) const;

  int64_t evaluate_symbolic(const IntExpr& size, const Binding& binding) const;

  Variation variation_;
  std::vector<Arg> patterns_;

  /// The `serial` of each is one more than its index, so evaluation looks up no names.
  Shape symbols_;
  std::vector<Equation> equations_;  ///< Each needs only the symbols of those before it.
  std::vector<Placement> overlaps_;  ///< Empty unless the graph writes.

  /// Empty unless the graph can tell one object from two: by `is`, or by reshaping in place.
  std::vector<int> twins_;

  /// Empty unless the graph observes storages. A plan's input is then a whole storage.
  std::vector<Margins> margins_;
  std::shared_ptr<std::vector<Guard>> guards_ = std::make_shared<std::vector<Guard>>();
  uint64_t pinned_floats_ = 0;

  // For messages, by `Measure::place`.
  std::vector<std::string> leaf_names_;
  std::vector<std::string> integer_names_;
};

}  // namespace fuseline
