#pragma once

#include <vector>

#include "ir/graph.h"
#include "ops/argument.h"

namespace fuseline {

/// Throws `Unsupported`, naming all that it finds, unless `graph` is straight-line code of known
/// operators that write nothing.
void require_compilable(const Graph& graph);

/// Turns a graph of ATen operators into one of primitives, which has an input for each tensor and
/// float among the arguments, and an output for each new block of memory that the results view.
class Decomposer : public Tracer {
 public:
  /// Arguments are made with these, in order, before `run`.
  Sym tensor_input(DType dtype, const Layout& layout);
  Real float_input(double value);

  /// Returns the outputs of `graph`. Each tensor views an input or an output of `primitives`.
  std::vector<Arg> run(const Graph& graph, const std::vector<Arg>& arguments);

  /// The float inputs for whose present values alone the graph of primitives is right.
  uint64_t pinned_floats() const { return pinned_; }

  /// The outputs of `primitives` as `run` made them, which passes may since have replaced.
  const std::vector<Value*>& published() const { return published_; }

  Sym constant(const Tensor& tensor) override;
  void pin_floats(uint64_t inputs) override { pinned_ |= inputs; }

  Graph primitives;

 protected:
  void perform(const Primitive& primitive, const std::vector<Sym>& operands,
               Storage& result) override;

 private:
  Value* value_of(const Sym& tensor);
  Arg publish(const Arg& result);

  std::vector<Value*> published_;
  const Node* current_ = nullptr;
  std::vector<Arg> current_inputs_;
  int floats_ = 0;
  uint64_t pinned_ = 0;
};

}  // namespace fuseline
