#pragma once

#include <map>
#include <tuple>
#include <unordered_map>

#include "formats/onnx/operation.h"
#include "formats/onnx/tensors.h"

namespace fuseline::onnx {

/// Walks the graphs of a model, and has each node translated. A call of one of the model's own
/// functions is replaced by its body.
class Importer {
 public:
  Importer(const Message& model, TensorReader& tensors);

  /// Returns the outputs.
  Terms import_main(const Message& graph, const Terms& inputs);

 private:
  /// What the nodes of the main graph, or of one call of a function, have in common.
  struct Frame {
    int64_t version;        ///< The version of ONNX's own operator set.
    Attributes attributes;  ///< The attributes with which the function was called.
  };

  /// The names of one graph. It also sees those of the graphs around it.
  struct Scope {
    const Frame& frame;
    Scope* outer = nullptr;
    std::unordered_map<std::string_view, Term> values;
    std::unordered_map<std::string_view, Message> unread_weights;
    std::unordered_map<std::string_view, Message> declarations;
  };

  /// The domain, the name and the overload.
  using FunctionKey = std::tuple<std::string_view, std::string_view, std::string_view>;

  Terms import_graph(const Message& graph, const Terms& inputs, const Frame& frame, Scope* outer);
  Terms import_function(const Message& function, const Terms& inputs, Attributes attributes,
                        const Frame& caller);
  void import_nodes(const std::vector<Message>& nodes, Scope& scope);
  void import_node(const Message& node, Scope& scope);
  void require_translations(const std::vector<Message>& nodes) const;
  const Message* function_for(const Message& node) const;
  Term look_up(std::string_view name, Scope& scope);
  void spend(size_t bytes);

  Message model_;
  TensorReader& tensors_;
  std::map<FunctionKey, Message> functions_;
  int depth_ = 0;
  uint64_t spent_bytes_ = 0;
};

}  // namespace fuseline::onnx
