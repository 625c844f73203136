#include <filesystem>
#include <map>

#include "cli/commands.h"
#include "codegen/generate.h"
#include "executor/lowering.h"
#include "fuseline/formats/graph_file.h"
#include "fuseline/inspect/dot.h"
#include "fuseline/passes/pipeline.h"
#include "ir/arguments.h"
#include "ops/operator.h"
#include "support/files.h"

namespace fuseline::cli {
namespace {

void deliver(const std::string& text, const OptRequest& request) {
  if (request.output.empty()) return fmt::print("{}", text);
  PendingFile(request.output, {text}).commit();
}

void deliver(const Graph& graph, const OptRequest& request) {
  if (request.dot) return deliver(to_dot(graph), request);
  request.output.empty() ? deliver(graph.str(), request) : save(graph, request.output);
}

passes::Constraint parse_constraint(const std::string& text, const OptRequest& request) {
  const size_t colon = text.find(':');
  const std::string first = text.substr(0, colon);
  const std::string second = colon == std::string::npos ? "" : text.substr(colon + 1);
  require(contains(request.passes, first) && contains(request.passes, second) && first != second,
          "--order needs two of the passes in --passes, as FIRST:SECOND, not '{}'", text);
  return passes::this_before_that(first, second);
}

passes::PassManager<Graph> manager_for(const OptRequest& request) {
  try {
    passes::PassManager<Graph> manager{.passes = mapped(request.passes, passes::named),
                                       .steps = request.steps};
    if (request.passes.empty() && request.stage == "graph")
      manager.passes.push_back(passes::named("optimize"));
    for (const std::string& text : request.constraints)
      manager.constraints.push_back(parse_constraint(text, request));
    manager.ordered_passes();  // Finds a cycle while it still counts as wrong usage.
    return manager;
  } catch (const InvalidProgram& error) {
    throw UsageError(error.what());
  }
}

}  // namespace

std::string pass_list() {
  const auto line = [](const passes::PassSummary& pass) {
    return fmt::format("{:24}{}", pass.name, pass.purpose);
  };
  return join(passes::summaries(), line, "\n");
}

int opt(const OptRequest& request) {
  require<UsageError>(!request.dot || request.stage == "graph" || request.stage == "primitives",
                      "--dot draws the stages graph and primitives, not {}", request.stage);
  // A graph may be optimised in place. Nothing else stands for the input.
  const bool is_in_place = request.stage == "graph" && !request.dot &&
                           std::filesystem::weakly_canonical(request.output) ==
                               std::filesystem::weakly_canonical(request.file);
  if (!is_in_place) require_no_input_at(request.output, request);
  require_no_input_at(request.hooks.reproducer, request);
  passes::PassManager<Graph> manager = manager_for(request);
  Model model = load_model(request.file);
  Graph& graph = model.graph;

  passes::Hooks hooks = request.hooks;
  if (request.compare) hooks.compare = gather_arguments(model, request);
  manager.hooks = passes::make_hooks(hooks);
  manager.run(graph);
  if (request.stage == "graph") {
    deliver(graph, request);
    return 0;
  }

  require_known_operators(graph);
  Lowering lowering(graph, conform_arguments(graph, gather_arguments(model, request)));
  const Backend backend(request.options);
  if (request.stage == "llvm" || request.stage == "assembly") {
    const auto format =
        request.stage == "llvm" ? codegen::Format::kLlvm : codegen::Format::kAssembly;
    deliver(lowering.compile(backend, format).code.files.front(), request);
    return 0;
  }

  // The primitives are final once they have been fused.
  const std::map<std::string, std::string_view> makers{{"primitives", "fuse"},
                                                       {"nests", "group"},
                                                       {"kernels", "schedule"},
                                                       {"weights", "pack"},
                                                       {"plan", "plan_memory"}};
  const auto text = passes::run_until(makers.at(request.stage), [&](const auto& watcher) {
    lowering.compile(backend, codegen::Format::kObjectPerKernel, watcher);
  });
  request.stage == "primitives" ? deliver(lowering.decomposer.primitives, request)
                                : deliver(text.value(), request);
  return 0;
}

}  // namespace fuseline::cli
