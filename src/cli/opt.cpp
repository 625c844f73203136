#include "cli/commands.h"
#include "codegen/codegen.h"
#include "executor/lowering.h"
#include "formats/graph_file.h"
#include "ir/arguments.h"
#include "passes/passes.h"
#include "support/files.h"

namespace fuseline::cli {
namespace {

void deliver(const std::string& text, const OptRequest& request) {
  if (request.output.empty()) return fmt::print("{}", text);
  PendingFile(request.output, {text}).commit();
}

void deliver(const Graph& graph, const OptRequest& request) {
  request.output.empty() ? deliver(graph.str(), request) : save(graph, request.output);
}

}  // namespace

int opt(const OptRequest& request) {
  Graph graph = load(request.file);
  if (request.stage == "graph") {
    for (const std::string& name : request.passes) {
      passes::named(name).run(graph);
      graph.lint();
    }
    deliver(graph, request);
    return 0;
  }

  require_compilable(graph);
  const codegen::Machine machine = codegen::Machine::host();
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
