#include <nlohmann/json.hpp>

#include "cli/commands.h"
#include "executor/lowering.h"
#include "fuseline/formats/graph_file.h"
#include "fuseline/passes/complexity.h"
#include "fuseline/passes/passes.h"
#include "fuseline/support/ranges.h"
#include "ir/arguments.h"

namespace fuseline::cli {
namespace {

/// For the given arguments, as the compiler would; without any, for what the inputs' types say.
Graph optimized(const Model& model, const Request& request) {
  const Graph& graph = model.graph;
  if (request.inputs.empty() && request.inputs_file.empty() && request.sizes.empty()) {
    Graph result = graph.clone();
    passes::optimize(result);
    return result;
  }
  Lowering lowering(graph, conform_arguments(graph, gather_arguments(model, request)),
                    Variation::fixed());
  lowering.optimize();
  return std::move(lowering.optimized);
}

}  // namespace

int stats(const StatsRequest& request) {
  const Model model = load_mapped(request);
  const Graph& graph = model.graph;
  const Complexity before = complexity(graph);
  const Complexity after = complexity(optimized(model, request));
  if (request.json) {
    const auto fields = [](const Complexity& counts) {
      return nlohmann::ordered_json{{"ifs_loops", counts.ifs_loops},
                                    {"non_tensor_ops", counts.non_tensor_ops}};
    };
    fmt::print(
        "{}\n",
        nlohmann::ordered_json{{"before", fields(before)}, {"after", fields(after)}}.dump(2));
    return 0;
  }
  constexpr auto kRow = "{:22}{:>8}{:>8}\n";
  fmt::print(kRow, "", "before", "after");
  fmt::print(kRow, "ifs and loops", before.ifs_loops, after.ifs_loops);
  fmt::print(kRow, "non-tensor operators", before.non_tensor_ops, after.non_tensor_ops);
  return 0;
}

}  // namespace fuseline::cli
