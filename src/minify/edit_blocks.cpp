// Edits that lift the nodes of a block out of their branch or loop.

#include "minify/edits.h"
#include "minify/rewrite.h"

namespace fuseline::minify {
namespace {

void forward_results(Rewrite& rewrite, const Node& node, const std::vector<Value*>& sources) {
  const size_t skipped = sources.size() - node.outputs().size();
  for (size_t index = 0; index < node.outputs().size(); ++index)
    rewrite.forwarded[node.outputs()[index]] = sources[skipped + index];
}

Rewrite inlining(const Subject& base, const Node& node, const Block& block) {
  Rewrite rewrite(base);
  rewrite.inlined[&node] = &block;
  rewrite.sweeps = false;  // The block may compute what matters for a result that is unused.
  forward_results(rewrite, node, block.outputs());
  return rewrite;
}

Candidate no_turn(const Subject& base, const Node& loop) {
  Rewrite rewrite(base);
  rewrite.removed = {&loop};
  forward_results(rewrite, loop, loop.inputs());
  return rewrite.apply();
}

Candidate first_turn(const Subject& base, const Node& loop) {
  const Block& body = *loop.blocks()[0];
  Rewrite rewrite = inlining(base, loop, body);
  rewrite.fixed[body.inputs()[0]] = 0;
  for (size_t index = 1; index < body.inputs().size(); ++index)
    rewrite.forwarded[body.inputs()[index]] = loop.inputs()[index + 1];
  return rewrite.apply();
}

/// If the loop raises an error, this is the turn that does.
Candidate last_turn(const Subject& base, const Node& loop) {
  const Block& body = *loop.blocks()[0];
  Rewrite rewrite = inlining(base, loop, body);
  for (const Value* input : body.inputs()) {
    const auto seen = base.trace().last_turn.find(input);
    if (seen == base.trace().last_turn.end()) return nullptr;
    rewrite.fixed[input] = seen->second;
  }
  return rewrite.apply();
}

}  // namespace

void open_blocks(Search& search) {
  search.exhaust([](const Subject& base) {
    Search::Moves moves;
    for (const Node* node : base.graph.body().all_nodes()) {
      if (node->kind == kLoop) {
        for (const auto edit : {no_turn, first_turn, last_turn})
          moves.emplace_back([&base, node, edit] { return edit(base, *node); });
      }
      if (node->kind != kIf) continue;
      for (const Block* block : node->blocks())
        moves.emplace_back([&base, node, block] { return inlining(base, *node, *block).apply(); });
    }
    return moves;
  });
}

}  // namespace fuseline::minify
