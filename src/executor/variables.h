#pragma once

#include <string>
#include <vector>

#include "fuseline/ir/graph.h"
#include "support/fork.h"

namespace fuseline {

/// State that a call replaces as a whole, so that its kind and sizes may change: the values of a
/// graph's `prim::GetState` and `prim::SetState`. Plans see them as last inputs and outputs.
class Variables {
 public:
  /// Gives `graph` those inputs and outputs, in place of the nodes.
  explicit Variables(Graph& graph);

  bool empty() const { return values_.empty(); }

  /// `arguments`, and then the present values. Needs the lock.
  std::vector<Datum> after(const std::vector<Datum>& arguments) const;

  /// Takes the new values off the end of `outputs`. It copies what lies in the caller's
  /// `arguments`. Needs the lock.
  void take_from(std::vector<Datum>& outputs, const std::vector<Datum>& arguments);

  /// The graph as it was given, but starting from the present values. Needs the lock.
  Graph present_graph() const;

  /// Calls that share variables take turns.
  mutable LongMutex mutex;

 private:
  Graph original_;
  std::vector<Datum> values_;
};

/// Whether `tensor` lies in one of the tensors within `arguments`.
bool belongs_to(const Tensor& tensor, const std::vector<Datum>& arguments);

}  // namespace fuseline
