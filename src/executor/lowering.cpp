#include "executor/lowering.h"

#include "passes/passes.h"
#include "passes/primitive_passes.h"
#include "support/ranges.h"

namespace fuseline {
namespace {

/// Gives the inputs the types of `patterns`, and makes constants of those that steer the program.
void specialize(Graph& graph, const std::vector<Arg>& patterns) {
  const std::vector<Node*> nodes = graph.nodes();
  Node* front = nodes.empty() ? graph.body().tail() : nodes.front();
  for (size_t index = 0; index < patterns.size(); ++index) {
    Value* input = graph.inputs()[index];
    const Arg& pattern = patterns[index];
    input->type = pattern.type();
    if (pattern.is_constant()) {
      input->replace_all_uses_with(
          graph.create_constant(pattern.constant())->insert_before(front)->output());
    }
  }
}

}  // namespace

Lowering::Lowering(const Graph& source, const std::vector<Datum>& arguments,
                   const loops::Target& target, const Variation& variation,
                   const passes::Watcher& watcher, const std::function<void(Lowering&)>& start)
    : signature(source, arguments, variation, decomposer), optimized(source.clone()) {
  if (start) start(*this);
  specialize(optimized, signature.patterns());
  if (watcher) watcher(optimized, {"specialize", true, 0});
  passes::optimize_watched(optimized, watcher);
  require_compilable(optimized);

  inputs = mapped(signature.patterns(), [](const Arg& pattern) { return pattern.detached(); });
  const auto run = [&](const char* name, const std::function<bool(Graph&)>& pass) {
    return passes::run_watched(name, pass, decomposer.primitives, watcher);
  };
  run("decompose", [&](Graph&) {
    results = decomposer.run(optimized, inputs);
    return true;
  });
  for (const passes::PrimitivePass& pass : passes::kPrimitivePasses) {
    if (pass.is_exact || !target.exact) run(pass.name, pass.run);
  }

  plan = loops::make_plan(decomposer.primitives, target);
  signature.pin_floats(decomposer.pinned_floats());
}

}  // namespace fuseline
