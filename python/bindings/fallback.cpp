// What the Python side needs in order to run parts of a program in PyTorch.

#include "bindings.h"
#include "exchange.h"
#include "passes/decompose.h"
#include "support/error.h"
#include "support/ranges.h"

namespace fuseline::python {
namespace {

/// Whether a graph whose inputs are fully typed tensors asks for nothing that Fuseline lacks.
bool is_supported(const GraphHandle& handle) {
  const Graph& graph = *handle.graph;
  try {
    Decomposer decomposer;
    decomposer.run(graph, mapped(graph.inputs(), [&](const Value* input) {
                     return Arg(decomposer.tensor_input(dtype_of(*input), layout_of(*input)));
                   }));
  } catch (const Unsupported&) {
    return false;
  } catch (const Error&) {
    return true;  // It is wrong rather than unsupported, which compiling will report.
  }
  return true;
}

}  // namespace

void bind_fallback(nb::module_& module) {
  module.def("is_supported", is_supported);
  module.def("share",
             [](const Weight& weight) { return Exchange().export_outputs({weight.tensor}); });
}

}  // namespace fuseline::python
