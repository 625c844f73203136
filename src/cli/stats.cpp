#include <nlohmann/json.hpp>

#include "cli/commands.h"
#include "executor/lowering.h"
#include "formats/graph_file.h"
#include "ir/arguments.h"
#include "passes/complexity.h"
#include "passes/passes.h"
#include "support/ranges.h"

namespace fuseline::cli {
namespace {

/// For the given arguments, as the compiler would; without any, for what the inputs' types say.
Graph optimized(const Graph& graph, const Request& request) {
  Graph result = graph.clone();
  if (request.inputs.empty() && request.inputs_file.empty() && request.sizes.empty()) {
    passes::optimize(result);
    return result;
  }
  Decomposer decomposer;
  const Signature signature(graph, conform_arguments(graph, gather_arguments(graph, request)),
                            Variation::fixed(), decomposer);
  optimize_for(result, signature, {});
  return result;
}

}  // namespace

int stats(const StatsRequest& request) {
  const Graph graph = load_mapped(request);
  const Complexity before = complexity(graph);
  const Complexity after = complexity(optimized(graph, request));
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
