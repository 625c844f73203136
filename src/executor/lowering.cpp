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
                   const loops::Target& target)
    : signature(source, arguments, decomposer), optimized(source.clone()) {
  specialize(optimized, signature.patterns());
  passes::optimize(optimized);
  require_compilable(optimized);

  inputs = mapped(signature.patterns(), [](const Arg& pattern) { return pattern.detached(); });
  results = decomposer.run(optimized, inputs);
  Graph& primitives = decomposer.primitives;
  passes::cse(primitives);
  passes::dce(primitives);
  passes::fold_weights(primitives);
  if (!target.exact && passes::fold_norms(primitives)) passes::dce(primitives);
  if (passes::merge_products(primitives)) passes::dce(primitives);
  if (passes::choose_layouts(primitives)) passes::cse(primitives);
  passes::dce(primitives);

  plan = loops::make_plan(primitives, target);
  signature.pin_floats(decomposer.pinned_floats());
}

}  // namespace fuseline
