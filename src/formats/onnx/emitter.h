#pragma once

// Adds ATen's operators to a graph, and learns what it can of their results on the way. It runs the
// operators' own bodies for that, so nothing here declares one a second time.

#include <functional>
#include <string_view>

#include "formats/graph_builder.h"
#include "formats/onnx/term.h"

namespace fuseline::onnx {

/// Tensors of up to this many elements are computed while the model is read, if they can be.
inline constexpr int64_t kMostFoldedElements = 4096;

class NodeEmitter {
 public:
  /// While it lives, it is the one that the functions of `notation.h` use on this thread.
  NodeEmitter();
  ~NodeEmitter();
  NodeEmitter(const NodeEmitter&) = delete;
  NodeEmitter& operator=(const NodeEmitter&) = delete;

  static NodeEmitter& current();

  /// The result of an operator without effects, which needs no node if it is known now. A `name`
  /// without a namespace is ATen's. Several results come as a list.
  Term call(std::string_view name, const Terms& operands);

  /// Like `call`, but it always adds a node.
  Term insert(std::string_view name, const Terms& operands);

  Value* value_of(const Term& term);

  using Side = std::function<Terms()>;
  Terms branch(const Term& condition, const Side& when_true, const Side& when_false);

  /// Runs `step` up to `count` times, while the condition holds. It gets the iteration's number and
  /// the carried values, and returns the next condition and values. All that are carried keep the
  /// facts of `first`.
  using Step = std::function<Terms(const Term&, const Terms&)>;
  Terms loop(const Term& count, const Term& condition, const Terms& first, const Step& step);

  GraphBuilder builder;

 private:
  std::optional<Term> evaluate(std::string_view name, const Terms& operands);
  std::vector<Value*> values_of(const Terms& terms);

  int64_t work_ = 0;  ///< It counts calls, and the elements that they have computed.
};

}  // namespace fuseline::onnx
