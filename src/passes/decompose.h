#pragma once

#include <deque>
#include <map>
#include <vector>

#include "ir/graph.h"
#include "ops/argument.h"

namespace fuseline {

/// Throws `Unsupported`, naming all that it finds, unless `graph` is straight-line code of known
/// operators.
void require_compilable(const Graph& graph);

/// Turns a graph of ATen operators into one of primitives. That has an input for each tensor and
/// float among the arguments, and then one for the seed if it draws random numbers. It has an
/// output for each new block of memory that the results view.
///
/// Most writes vanish on the way. What is written is held back as a value, which later reads and
/// writes of the same elements use in place of the memory. An `fl::write` is left only where other
/// elements of that memory are needed, or where the memory outlives the call.
class Decomposer : public Tracer {
 public:
  /// Arguments are made with these, in order, before `run`.
  Sym tensor_input(DType dtype, const Layout& layout);
  Real float_input(double value);

  /// Returns the outputs of `graph`. Each tensor views an input or an output of `primitives`.
  std::vector<Arg> run(const Graph& graph, const std::vector<Arg>& arguments);

  /// For the memory that a result views, its place among the inputs and then the outputs.
  int place_of(const Sym& result) const { return places_.at(result.storage().value); }

  bool is_written(const Sym& input) const { return written_.contains(input.storage().value); }
  bool needs_seed() const { return seed_.has_value(); }

  /// The float inputs for whose present values alone the graph of primitives is right.
  uint64_t pinned_floats() const { return pinned_; }

  Sym constant(const Tensor& tensor) override;
  Sym seed() override;
  void pin_floats(uint64_t inputs) override { pinned_ |= inputs; }

  Graph primitives;

  /// Makes each tensor and number among the results a row-major output of its own.
  bool copies_results = false;

 protected:
  void perform(const Primitive& primitive, const std::vector<Sym>& operands,
               Storage& result) override;

 private:
  /// Memory that has been written.
  struct Written {
    Value* version;   ///< Its contents, but for what is held back.
    bool is_outside;  ///< An input or a constant.

    Value* held = nullptr;
    Layout held_at;
    bool holds_all = false;
  };

  Node* append(const Primitive& primitive, const std::vector<Value*>& inputs, const Type& type);
  Value* view(Value* base, const Layout& layout);
  Value* value_of(const Sym& tensor);
  void write(const Primitive& primitive, const std::vector<Sym>& operands);
  void flush(Written& memory);
  Arg publish(const Arg& result);

  std::map<const Value*, Written*> written_;  ///< By the first version.
  std::deque<Written> in_order_;
  std::multimap<const void*, Sym> constants_;
  std::map<const Value*, int> places_;
  std::optional<Sym> seed_;
  const Node* current_ = nullptr;
  int current_place_ = -1;
  std::vector<Arg> current_inputs_;
  int floats_ = 0;
  uint64_t pinned_ = 0;
};

}  // namespace fuseline
