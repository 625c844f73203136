#include "executor/lowering.h"

#include "ops/operator.h"
#include "passes/passes.h"
#include "passes/primitive_passes.h"
#include "support/fork.h"
#include "support/log.h"
#include "support/ranges.h"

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

void optimize_for(Graph& graph, const Signature& signature, const passes::Watcher& watcher) {
  bind_inputs(graph, signature.patterns());
  if (watcher) watcher(graph, {"bind_inputs", true, 0});
  passes::optimize_watched(graph, watcher, &signature.patterns());
}

Lowering::Lowering(const Graph& source, const std::vector<Datum>& arguments,
                   const loops::Target& target, const Variation& variation,
                   const passes::Watcher& watcher, const std::function<void(Lowering&)>& start)
    : signature(source, arguments, variation, decomposer), optimized(source.clone()) {
  const ForkGuard guard;
  if (start) start(*this);
  optimize_for(optimized, signature, watcher);
  if (!has_fallback) require_known_operators(optimized);

  inputs = Arg::tuple(signature.patterns()).map_tensors(std::identity()).items();
  try {
    passes::run_watched(
        "decompose",
        [&](Graph&) {
          results = decomposer.run(optimized, inputs);
          return true;
        },
        decomposer.primitives, watcher);
  } catch (Unsupported& error) {
    const bool is_undecided = dynamic_cast<const Undecided*>(&error) != nullptr;
    if (is_undecided && !may_split) error.add_context("the program is not one plan: ");
    if (!may_split || (!is_undecided && !has_fallback)) throw;
    log_line(fmt::format("the program is split into regions: {}", error.what()));
    obstacle = decomposer.obstacle();
  }

  const auto prepare = [&](Graph& primitives) {
    for (const passes::PrimitivePass& pass : passes::kPrimitivePasses) {
      if (pass.is_exact || !target.exact)
        passes::run_watched(pass.name, pass.run, primitives,
                            decomposer.has_control ? nullptr : watcher);
    }
  };
  if (!obstacle) plan = loops::make_plan(decomposer.primitives, target, prepare);
  signature.pin_floats(decomposer.pinned_floats());
}

}  // namespace fuseline
