// The edit that removes an operator from a chain whose two ends a failure needs joined.

#include "minify/edits.h"
#include "minify/rewrite.h"

namespace fuseline::minify {
namespace {

/// By what the value held where that is known, since a graph's text need not give types.
Type kind_of(const Subject& base, const Value* value) {
  if (value->constant()) return Type::of(*value->constant()).erased();
  const std::optional<Datum>& contents = base.trace().contents[value->id()];
  return (contents ? Type::of(*contents) : value->type).erased();
}

Candidate bypass(const Subject& base, const Value* result, const Value* operand) {
  if (!kind_of(base, result).admits(kind_of(base, operand))) return nullptr;
  Rewrite rewrite(base);
  rewrite.removed = {result->node()};
  rewrite.forwarded[result] = operand;
  return rewrite.apply();
}

}  // namespace

void bypass_operators(Search& search) {
  search.exhaust([](const Subject& base) {
    Search::Moves moves;
    for (const Node* node : operators(base.graph.body().all_nodes())) {
      for (const Value* result : node->outputs()) {
        if (result->uses().empty()) continue;
        for (const Value* operand : unpacked(node->inputs()))
          moves.emplace_back([&base, result, operand] { return bypass(base, result, operand); });
      }
    }
    return moves;
  });
}

}  // namespace fuseline::minify
