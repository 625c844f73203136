#pragma once

#include <memory>
#include <vector>

#include "executor/overlap.h"
#include "passes/decompose.h"
#include "tensor/guards.h"

namespace fuseline {

/// What one call gives a plan.
struct Binding {
  std::vector<void*> arguments;        ///< The data of each tensor and float among the arguments.
  std::vector<const Tensor*> tensors;  ///< Likewise; null for a float.
  Dims sizes;                          ///< The value of each symbol.
};

/// The calls that a plan is right for: the dtypes, sizes and strides of tensors, the structure of
/// containers, the values of all other arguments but floats, and what was assumed on the way. If
/// the graph writes, also how the tensors overlap.
class Signature {
 public:
  /// Starts from one call. A size stays symbolic where `graph` names it, or leaves the outermost
  /// one open. Makes the inputs of `decomposer`.
  Signature(const Graph& graph, const std::vector<Datum>& arguments, Decomposer& decomposer);

  /// The arguments as operators see them.
  const std::vector<Arg>& patterns() const { return patterns_; }
  const Shape& symbols() const { return symbols_; }

  /// Ties the signature to the present values of these float inputs.
  void pin_floats(uint64_t inputs) { pinned_floats_ = inputs; }

  /// Whether the call matches. If so, `binding` points into `arguments`.
  bool match(const std::vector<Datum>& arguments, Binding& binding) const;

  int64_t evaluate(const IntExpr& size, const Binding& binding) const;

 private:
  Layout symbolic_layout(const Tensor& tensor, const TensorType& declared);
  IntExpr symbol(const std::string& name, int64_t value);
  bool match(const Arg& pattern, const Datum& argument, Binding& binding) const;
  bool match(const Sym& pattern, const Tensor& tensor, Binding& binding) const;

  std::vector<Arg> patterns_;
  Shape symbols_;
  std::vector<Placement> overlaps_;  ///< Empty unless the graph writes.
  std::shared_ptr<std::vector<Guard>> guards_ = std::make_shared<std::vector<Guard>>();
  uint64_t pinned_floats_ = 0;
};

}  // namespace fuseline
