#include "capture/assumptions.h"

#include "fuseline/support/ranges.h"
#include "ir/arguments.h"
#include "ops/operator.h"
#include "ops/real.h"

namespace fuseline {

bool needs_data(const Arg& value) {
  return value.any_leaf([](const Arg& leaf) {
    if (!leaf.is<Sym>()) return depends_on_data(leaf);
    return depends_on_run(leaf.tensor().sizes()) || depends_on_run(leaf.tensor().layout().strides);
  });
}

std::optional<std::string> objection(const Graph& graph, const std::vector<Datum>& arguments) {
  ShapeTracer tracer;
  std::vector<std::optional<Arg>> known(graph.value_count());
  const auto infer = [&](const Node& node) {
    const auto is_known = [&](const Value* input) { return known[input->id()].has_value(); };
    if (!node.blocks().empty() || !all_of(node.inputs(), is_known)) return;
    const std::vector<Arg> results =
        invoke(tracer, node,
               mapped(node.inputs(), [&](const Value* input) { return *known[input->id()]; }));
    for (size_t index = 0; index < results.size(); ++index) {
      if (!needs_data(results[index])) known[node.outputs()[index]->id()] = results[index];
    }
  };

  try {
    const std::vector<Datum> conformed = conform_arguments(graph, arguments);
    for (size_t index = 0; index < conformed.size(); ++index) {
      if (!conformed[index].is<Opaque>())
        known[graph.inputs()[index]->id()] = Arg::from(conformed[index], tracer);
    }
    for (const Node* node : graph.nodes()) {
      try {
        infer(*node);
      } catch (const Unsupported&) {  // NOLINT(bugprone-empty-catch)
        // What follows from this node is checked when the program runs.
      }
    }
  } catch (const InternalError&) {
    throw;
  } catch (const Error& error) {
    return error.what();
  }
  return std::nullopt;
}

}  // namespace fuseline
