#include <filesystem>
#include "cli/commands.h"
#include "codegen/codegen.h"
#include "executor/lowering.h"
#include "formats/graph_file.h"
#include "inspect/dot.h"
#include "ir/arguments.h"
#include "ops/operator.h"
#include "passes/pipeline.h"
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
  Graph graph = load(request.file);

  passes::Hooks hooks = request.hooks;
  if (request.compare) hooks.compare = gather_arguments(graph, request);
  manager.hooks = passes::make_hooks(hooks);
  manager.run(graph);
  if (request.stage == "graph") {
    deliver(graph, request);
    return 0;
  }

  require_known_operators(graph);
  codegen::Machine machine = codegen::Machine::host();
  machine.target.threads = request.options.threads.value_or(runtime::default_thread_count());
  machine.target.exact = request.options.exact;
  const Lowering lowering(graph, conform_arguments(graph, gather_arguments(graph, request)),
                          machine.target);
  if (request.stage == "primitives") {
    deliver(lowering.decomposer.primitives, request);
  } else if (request.stage == "plan") {
    deliver(lowering.plan.str(), request);
  } else {
    const auto format =
        request.stage == "llvm" ? codegen::Format::kLlvm : codegen::Format::kAssembly;
    deliver(codegen::generate(lowering.plan, lowering.signature.symbols(), machine, format),
            request);
  }
  return 0;
}

}  // namespace fuseline::cli
