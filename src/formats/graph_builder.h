#pragma once

#include <functional>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "fuseline/ir/graph.h"
#include "fuseline/support/error.h"

namespace fuseline {

/// Whether `error` says that a call is not among those that its graph was captured for.
bool is_failed_assumption(const Error& error);

/// Appends nodes to a graph, up to a limit on their number.
class GraphBuilder {
 public:
  using Values = std::vector<Value*>;

  /// Adds nodes that compute some values from others.
  using Body = std::function<Values(const Values&)>;

  Graph graph;
  std::string_view origin = "captured";  ///< For messages: how the graph came to be.
  Source source;                ///< It is given to the nodes that are inserted from now on.
  std::vector<Node*> inserted;  ///< In order, without the constants.

  Node* insert(std::string_view kind, const std::vector<Value*>& inputs,
               const std::vector<Type>& types);

  /// Equal values share one constant, which lies outside all blocks.
  Value* constant(const Datum& value);
  Value* weight(const Tensor& tensor, const std::string& name);
  Value* list(const std::vector<Value*>& items);

  /// A value that is made from constants, once for each call and outside all blocks.
  Value* insert_outside(std::string_view kind, const Values& inputs, const Type& type);

  /// Gives `node` a block with inputs of these types, and with the nodes and results of `body`.
  void add_block(Node* node, const std::vector<Type>& types, const Body& body);

  /// A function of numbers, by its name in Python (`floordiv`, `sym_max`) or in SymPy (`FloorDiv`).
  /// Null if it is not known.
  Value* number(std::string_view function, const std::vector<Value*>& operands);

  /// Makes a call fail unless `condition` holds. The message says what it was captured for.
  void assume(Value* condition, std::string_view text);

  /// Makes a call fail unless an int, or a float that stands for one, is exact as a double.
  void assume_exact(Value* value);

  /// `torch.cond`. The condition is a bool, or a tensor of one element.
  Values branch(Value* condition, const Body& when_true, const Body& when_false);

  /// `torch.while_loop`. The nodes of `goes_on` are added twice: before the loop and within it.
  Values loop(const Values& first, const Body& goes_on, const Body& step);

 private:
  struct Sameness {
    size_t operator()(const Datum& value) const { return value.hash(); }
    bool operator()(const Datum& a, const Datum& b) const { return a.identical(b); }
  };

  /// What is known of a number: a bound, and the sizes whose product it is, if it is that.
  struct Magnitude {
    double most = 0x1p63;
    std::vector<const Value*> sizes;
  };

  void count(size_t parts);
  Value* place_outside(Node* node);
  Value* as_bool(const Values& condition);

  Magnitude magnitude_of(const Value* value) const;

  /// A bound on the magnitude of a result that is a float, or is computed from floats.
  double bound_of_real(std::string_view kind, const Values& operands) const;

  /// One node of arithmetic. Python's ints are unbounded, so a call fails where this overflows.
  Value* checked(std::string_view kind, const std::vector<Value*>& operands, Type::Kind result);
  void assume_within(Value* value, Value* most);

  std::vector<Block*> open_;
  std::unordered_map<Datum, Value*, Sameness, Sameness> constants_;
  std::unordered_map<const Value*, Magnitude> magnitudes_;
  size_t spent_ = 0;
};

}  // namespace fuseline
