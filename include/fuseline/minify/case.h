#pragma once

#include <vector>

#include "fuseline/ir/graph.h"

namespace fuseline::minify {

/// A program with its arguments.
struct Case {
  Graph graph;
  std::vector<Datum> inputs;

  /// The tensors are shared.
  Case clone() const { return {graph.clone(), inputs}; }
};

/// Whether `node` only spells an argument, as a constant, a list or a tuple that is used does.
bool is_glue(const Node& node);

/// Whether `node` is a constant tensor.
bool is_weight(const Node& node);

/// Those of `nodes` that are not glue.
std::vector<const Node*> operators(const std::vector<Node*>& nodes);

/// `values`, with the items in place of each list or tuple that is made item by item.
std::vector<const Value*> unpacked(const std::vector<Value*>& values);

/// Whether any two tensors within `data` overlap.
bool shares_memory(const std::vector<Datum>& data);

/// Whether `graph` has branches or loops.
bool has_blocks(const Graph& graph);

/// Data that a case does not compute: a leaf of an argument, or a constant tensor.
struct Given {
  const Value* holder;
  Datum leaf;
};

std::vector<Given> givens(const Case& example);

/// Replaces the leaves of `givens(example)`, and fits the declared types to them.
void set_givens(Case& example, const std::vector<Datum>& leaves);

/// `type`, saying of `contents` what it said of an earlier value. Dynamic sizes stay dynamic.
Type refitted(const Type& type, const Datum& contents);

/// How much there is of a graph. The fields weigh in their order.
struct Size {
  size_t operators = 0;
  size_t weights = 0;
  size_t outputs = 0;  ///< The outputs of branches and loops count too.
  size_t inputs = 0;
  size_t nodes = 0;

  static Size of(const Graph& graph);
  auto operator<=>(const Size&) const = default;
};

/// A hash of the graph's text and of all the data.
size_t fingerprint(const Case& example);

}  // namespace fuseline::minify
