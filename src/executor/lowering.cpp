#include "executor/lowering.h"

#include "fuseline/passes/passes.h"
#include "fuseline/support/ranges.h"
#include "ops/operator.h"
#include "support/fork.h"

namespace fuseline {
namespace {

/// Gives the inputs the types of `patterns`, and makes constants of those that steer the program.
void bind_inputs(Graph& graph, const std::vector<Arg>& patterns) {
  const std::vector<Node*> nodes = graph.nodes();
  Node* front = nodes.empty() ? graph.body().tail() : nodes.front();
  for (size_t index = 0; index < patterns.size(); ++index) {
    Value* input = graph.inputs()[index];
    const Arg& pattern = patterns[index];
    if (!pattern.is_sequence() || pattern.is_tuple() || input->type.kind() != pattern.kind())
      input->type = pattern.type();
    if (pattern.is_constant()) {
      input->replace_all_uses_with(
          graph.create_constant(pattern.constant())->insert_before(front)->output());
    }
  }
}

}  // namespace

Lowering::Lowering(const Graph& source, const std::vector<Datum>& arguments,
                   const Variation& variation)
    : signature(source, arguments, variation, decomposer), optimized(source.clone()) {
  decomposer.bounds_sizes = true;
}

void Lowering::optimize(const passes::Watcher& watcher) {
  const ForkGuard guard;
  const auto bind = [&](Graph& graph) {
    bind_inputs(graph, signature.patterns());
    return true;
  };
  passes::run_watched("bind_inputs", bind, optimized, watcher);
  passes::optimize_watched(optimized, watcher, &signature.patterns());
}

void Lowering::decompose(const passes::Watcher& watcher) {
  const ForkGuard guard;
  inputs = Arg::tuple(signature.patterns()).map_tensors(std::identity()).items();
  const auto run = [&](Graph&) {
    results = decomposer.run(optimized, inputs);
    return true;
  };
  passes::run_watched("decompose", run, decomposer.primitives, watcher);
}

Compiled Lowering::compile(const Backend& backend, codegen::Format format,
                           const passes::Watcher& watcher, std::string entry_name) {
  optimize(watcher);
  require_known_operators(optimized);
  try {
    decompose(watcher);
  } catch (Undecided& error) {
    error.add_context("the program is not one plan: ");
    throw;
  }
  return backend.compile(decomposer.primitives, optimized,
                         {format, signature.symbols(), std::move(entry_name)}, watcher);
}

}  // namespace fuseline
