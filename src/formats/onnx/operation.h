#pragma once

#include <map>
#include <set>

#include "formats/onnx/message.h"
#include "formats/onnx/notation.h"

namespace fuseline::onnx {

using Attributes = std::map<std::string_view, Message>;

/// A node of the model, as the translation of its operator sees it. An input or an attribute that
/// the translation has not asked for would change the result in a way that is not known, so a node
/// with one is refused.
class Operation {
 public:
  /// What a node needs of the graph around it.
  struct Surroundings {
    std::function<Terms(const Message& graph, const Terms& inputs)> import_graph;
    std::function<Tensor(const Message&)> read_tensor;
    std::function<Facts(std::string_view name)> declared_facts;
  };

  Operation(Terms inputs, std::vector<std::string_view> outputs, Attributes attributes,
            int64_t version, Surroundings surroundings);

  /// The version of the operator set.
  int64_t version() const { return version_; }

  Term input(size_t index);
  Term optional_input(size_t index);  ///< It is None if it is left out.
  Terms inputs(size_t first = 0);

  size_t count_outputs() const { return outputs_.size(); }
  bool has_output(size_t index) const {
    return index < outputs_.size() && !outputs_[index].empty();
  }

  /// The rank that the model declares for an output, if it does.
  std::optional<int64_t> declared_rank(size_t output) const;

  // Attributes. One without a default must be given.
  bool has(std::string_view name) const { return attributes_.contains(name); }
  int64_t integer(std::string_view name, std::optional<int64_t> otherwise = std::nullopt);
  bool flag(std::string_view name, bool otherwise = false) { return integer(name, otherwise) != 0; }
  double real(std::string_view name, double otherwise);
  std::string text(std::string_view name, std::string_view otherwise = "");
  Dims integers(std::string_view name, Dims otherwise = {});
  std::vector<float> reals(std::string_view name);
  std::vector<std::string_view> texts(std::string_view name);
  Tensor tensor(std::string_view name);
  Message graph(std::string_view name);

  /// The position of the text of an attribute among `choices`, of which the first is its default.
  int64_t choice(std::string_view name, std::initializer_list<std::string_view> choices);

  /// Ints that early operator sets have as the attribute `name`, and later ones as an input.
  std::optional<Terms> integers_or_input(std::string_view name, size_t index);

  /// Accepts an attribute that makes no difference.
  void ignore(std::string_view name) { used_attributes_.insert(name); }

  /// Adds the nodes of a graph that the node holds, and returns its outputs.
  Terms import_graph(const Message& graph, const Terms& inputs) const;

  /// Turns the inputs of 16-bit floats into float32. Returns the dtype of the first such.
  std::optional<DType> widen();

  void require_all_used() const;

 private:
  std::optional<Message> find(std::string_view name, int64_t type);
  Message required(std::string_view name, int64_t type);

  Terms inputs_;
  std::vector<std::string_view> outputs_;
  Attributes attributes_;
  int64_t version_;
  Surroundings surroundings_;

  size_t used_inputs_ = 0;
  std::set<std::string_view> used_attributes_;
};

}  // namespace fuseline::onnx
