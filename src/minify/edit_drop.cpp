// Edits that remove what nothing else needs.

#include "fuseline/support/ranges.h"
#include "minify/edits.h"
#include "minify/rewrite.h"

namespace fuseline::minify {
namespace {

Candidate without_unused(const Subject& base, bool with_operators) {
  Rewrite rewrite(base);
  rewrite.dropped.insert(base.graph.inputs().begin(), base.graph.inputs().end());
  for (const Node* node : base.graph.body().all_nodes()) {
    if (with_operators && is_unused(*node)) rewrite.removed.insert(node);
  }
  return rewrite.apply();
}

Candidate without_outputs(const Subject& base, size_t begin, size_t end) {
  Rewrite rewrite(base);
  rewrite.outputs = unpacked(base.graph.outputs());
  rewrite.outputs.erase(rewrite.outputs.begin() + begin, rewrite.outputs.begin() + end);
  return rewrite.apply();
}

/// A value that a loop no longer carries stays as it was before the loop.
Candidate without_result(const Subject& base, const Node& node, size_t index) {
  Rewrite rewrite(base);
  const Value* result = node.outputs()[index];
  rewrite.dropped.insert(result);
  rewrite.sweeps = false;
  if (node.kind == kLoop) {
    const Value* initial = node.inputs()[index + 2];
    rewrite.forwarded = {{result, initial}, {node.blocks()[0]->inputs()[index + 1], initial}};
  }
  return rewrite.apply();
}

Search::Moves single_drops(const Subject& base) {
  Search::Moves moves;
  const size_t outputs = unpacked(base.graph.outputs()).size();
  for (size_t index = 0; index < outputs; ++index)
    moves.emplace_back([&base, index] { return without_outputs(base, index, index + 1); });
  // This leaves the outputs, but not the lists and tuples that hold them.
  moves.emplace_back([&base] { return without_outputs(base, 0, 0); });

  for (const Value* input : base.graph.inputs()) {
    if (!input->uses().empty()) continue;
    moves.emplace_back([&base, input] {
      Rewrite rewrite(base);
      rewrite.dropped = {input};
      return rewrite.apply();
    });
  }
  for (const Node* node : base.graph.body().all_nodes()) {
    for (size_t index = 0; index < node->outputs().size(); ++index) {
      if (node->kind == kLoop || (node->kind == kIf && node->outputs()[index]->uses().empty()))
        moves.emplace_back([&base, node, index] { return without_result(base, *node, index); });
    }
  }
  return moves;
}

}  // namespace

void drop_parts(Search& search) {
  const Candidate first = search.best();
  search.try_each(2, [&](size_t trial) { return without_unused(*first, trial == 0); });

  for (bool is_halved = true; is_halved;) {
    const Candidate base = search.best();
    const size_t count = unpacked(base->graph.outputs()).size();
    is_halved = count > 2 && search.try_each(2, [&](size_t half) {
      return half == 0 ? without_outputs(*base, count / 2, count)
                       : without_outputs(*base, 0, count / 2);
    });
  }
  search.exhaust(single_drops);
}

}  // namespace fuseline::minify
