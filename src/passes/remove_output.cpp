#include "fuseline/passes/passes.h"
#include "fuseline/support/error.h"

namespace fuseline::passes {

bool remove_output(Graph& graph, int64_t index) {
  std::vector<Value*> outputs = graph.outputs();
  require(index >= 0 && index < std::ssize(outputs),
          "cannot remove output {} of a graph that has {}", index, outputs.size());
  outputs.erase(outputs.begin() + index);

  graph.body().tail()->clear_inputs();
  for (Value* output : outputs) graph.add_output(output);
  return true;
}

}  // namespace fuseline::passes
