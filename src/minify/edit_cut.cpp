// Edits that remove operators, and feed the rest what those computed.

#include "fuseline/support/ranges.h"
#include "minify/edits.h"
#include "minify/rewrite.h"

namespace fuseline::minify {
namespace {

using Nodes = std::vector<const Node*>;

/// What becomes of the values that only removed operators used.
enum class LooseEnds : uint8_t {
  kSwept,     ///< They go, with all that only they needed.
  kReturned,  ///< They become outputs, the latest first.
};

bool is_within(const Node* node, const std::unordered_set<const Node*>& removed) {
  while (node && !removed.contains(node)) node = node->owner()->owner();
  return node != nullptr;
}

bool reaches(const Value* value, const std::unordered_set<const Node*>& removed) {
  return any_of(value->uses(), [&](const Use& use) {
    return is_within(use.user, removed) ||
           (is_glue(*use.user) && reaches(use.user->output(), removed));
  });
}

Rewrite without(const Subject& base, const Nodes& removed, LooseEnds ends) {
  Rewrite rewrite(base);
  rewrite.removed.insert(removed.begin(), removed.end());
  const auto is_gone = [&](const Value* value) { return rewrite.removed.contains(value->node()); };
  if (auto items = unpacked(base.graph.outputs()); std::erase_if(items, is_gone) > 0)
    rewrite.outputs = items;
  if (ends == LooseEnds::kSwept) return rewrite;

  rewrite.sweeps = false;
  const std::unordered_set<const Value*> returned(rewrite.outputs.begin(), rewrite.outputs.end());
  const Nodes nodes = operators(base.graph.nodes());
  for (auto node = nodes.rbegin(); node != nodes.rend(); ++node) {
    for (const Value* value : (*node)->outputs()) {
      if (!is_gone(value) && !returned.contains(value) && reaches(value, rewrite.removed))
        rewrite.outputs.push_back(value);
    }
  }
  return rewrite;
}

Nodes outside(const Nodes& nodes, size_t begin, size_t end) {
  Nodes rest = nodes;
  rest.erase(rest.begin() + begin, rest.begin() + end);
  return rest;
}

}  // namespace

// The search is for the last operator that the failure needs. Each trial takes along only a few
// operators from before the part in question, so the trials shrink by half even when they pass.
void find_window(Search& search) {
  constexpr size_t kContext = 12;
  constexpr int kMostMisses = 3;
  const Candidate base = search.best();
  const Nodes nodes = operators(base->graph.nodes());
  if (nodes.size() <= 2 * kContext) return;

  const auto window = [&](size_t begin, size_t end) {
    return without(*base, outside(nodes, begin, end), LooseEnds::kReturned).apply();
  };
  size_t low = 0;
  size_t high = nodes.size();
  const auto ending_at = [&](size_t end) { return window(low - std::min(low, kContext), end); };
  for (int misses = 0; high - low > 1;) {
    misses = search.narrow(low, high, ending_at) ? 0 : misses + 1;
    if (misses < kMostMisses || high - low <= kContext) continue;
    // Every trial passes if the failure needs operators that are far apart.
    if (!search.attempt(ending_at(high))) return;
    misses = 0;
  }
  // Most failures need that operator alone, or with the few before it.
  search.try_each(
      3, [&](size_t trial) { return window(high - std::min(high, size_t{1} << trial), high); });
}

// It returns only the last value, since a test may be written for one result.
void cut_suffix(Search& search) {
  const Candidate base = search.best();
  const Nodes nodes = operators(base->graph.nodes());
  const auto prefix = [&](size_t end) {
    Rewrite rewrite(*base);
    rewrite.removed.insert(nodes.begin() + end, nodes.end());
    rewrite.sweeps = false;
    rewrite.outputs.assign(nodes[end - 1]->outputs().begin(), nodes[end - 1]->outputs().end());
    return rewrite.apply();
  };
  for (size_t low = 0, high = nodes.size(); high - low > 1;) search.narrow(low, high, prefix);
}

void return_one_value(Search& search) {
  search.exhaust([](const Subject& base) {
    Search::Moves moves;
    for (const Node* node : operators(base.graph.nodes())) {
      for (const Value* value : node->outputs()) {
        moves.emplace_back([&base, value] {
          Rewrite rewrite(base);
          rewrite.outputs = {value};
          return rewrite.apply();
        });
      }
    }
    return moves;
  });
}

// It walks from the front to the first operator that can go, and then looks for the longest run
// from there that can. So a failure that needs k of n operators takes about k log n tests.
void cut_operators(Search& search) {
  for (size_t start = 0;;) {
    const Candidate base = search.best();
    const Nodes nodes = operators(base->graph.body().all_nodes());
    if (start >= nodes.size()) return;
    const auto ends_of = [](size_t trial) {
      return trial % 2 == 0 ? LooseEnds::kSwept : LooseEnds::kReturned;
    };
    const auto winner = search.try_each(2 * (nodes.size() - start), [&](size_t trial) {
      return without(*base, {nodes[start + trial / 2]}, ends_of(trial)).apply();
    });
    if (!winner) return;

    start += *winner / 2;
    const auto keeping_last = [&](size_t count) {
      return without(*base, {nodes.begin() + start, nodes.end() - count}, ends_of(*winner)).apply();
    };
    size_t low = 1;
    size_t high = nodes.size() - start - 1;
    if (high <= low || search.attempt(keeping_last(low))) continue;
    while (high - low > 1) search.narrow(low, high, keeping_last);
  }
}

void cut_weights(Search& search) {
  search.exhaust([](const Subject& base) {
    Nodes weights;
    for (const Node* node : base.graph.body().all_nodes()) {
      if (is_weight(*node)) weights.push_back(node);
    }
    const auto cutting = [&base](const Nodes& nodes) {
      return [&base, nodes] {
        Rewrite rewrite(base);
        rewrite.removed.insert(nodes.begin(), nodes.end());
        return rewrite.apply();
      };
    };
    Search::Moves moves{cutting(weights)};
    for (const Node* weight : weights) moves.emplace_back(cutting({weight}));
    return moves;
  });
}

}  // namespace fuseline::minify
