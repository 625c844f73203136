#include "fuseline/passes/pipeline.h"

#include <charconv>

#include "fuseline/passes/passes.h"
#include "fuseline/support/ranges.h"
#include "passes/specialize.h"
#include "passes/watcher.h"

namespace fuseline::passes {
namespace {

bool simplify(Graph& graph, const Watcher& watcher) {
  bool changed = false;
  for (const char* name : {"infer_types", "fold_constants", "cse", "dce"})
    changed |= run_watched(name, named(name).run, graph, watcher);
  return changed;
}

/// A size that is computed by way of a tensor is known only once that has been folded, and it may
/// decide the next such size. So this goes on for as long as it gets rid of some.
bool simplify_fully(Graph& graph, const Watcher& watcher) {
  constexpr int kMostRounds = 200;
  const auto count_reads = [&] {
    return std::ranges::count_if(graph.nodes(), [](const Node* node) {
      return node->kind == "aten::Int" &&
             any_of(node->inputs(), [](const Value* x) { return x->type.holds_tensor(); });
    });
  };
  bool changed = false;
  for (int round = 0; round < kMostRounds; ++round) {
    const int64_t before = count_reads();
    changed |= simplify(graph, watcher);
    if (before == 0 || count_reads() == before) break;
  }
  return changed;
}

bool has_blocks(const Graph& graph) {
  return any_of(graph.nodes(), [](const Node* node) { return !node->blocks().empty(); });
}

/// Straight tensor code, such as all that is exported, passes through without a trace.
bool reduce_control(Graph& graph, const Watcher& watcher, const std::vector<Arg>* patterns) {
  constexpr int kMostRounds = 8;
  const auto run = [&](const char* name) {
    return run_watched(name, named(name).run, graph, watcher);
  };
  const auto run_specializer = [&] {
    return run_watched(
        "specialize",
        [&](Graph&) { return patterns ? specialize_for(graph, *patterns) : specialize(graph); },
        graph, watcher);
  };
  if (!is_scripted(graph)) return false;
  bool changed = run("rewrite_idioms");
  changed |= run_specializer();

  // A condition may be a constant tensor's element, and a stacked list now has a type.
  for (int round = 1; round < kMostRounds && is_scripted(graph); ++round) {
    const bool is_stacked = run("stack_in_place");
    if (!run("fold_constants") && !is_stacked) break;
    changed = true;
    run_specializer();
  }
  return (has_blocks(graph) && run("hoist_invariants")) || changed;
}

constexpr std::string_view kRemoveOutput = "remove_output=";

Pass<Graph> output_remover(std::string_view name) {
  const std::string_view number = name.substr(kRemoveOutput.size());
  int64_t index = 0;
  const auto [end, error] = std::from_chars(number.data(), number.data() + number.size(), index);
  require(error == std::errc() && end == number.data() + number.size(),
          "remove_output needs the number of an output, not '{}'", number);
  return {std::string(name), [index](Graph& graph) { return remove_output(graph, index); }};
}

struct Entry {
  PassSummary summary;
  bool (*run)(Graph&);
};

constexpr Entry kPasses[] = {
    {{"rewrite_idioms", "Spells TorchScript's idioms in a way that holds for any sizes"},
     rewrite_idioms},
    {{"specialize", "Decides branches, unrolls short loops, dissolves containers"}, specialize},
    {{"stack_in_place", "Writes rows in a loop, in place of a list to be stacked"}, stack_in_place},
    {{"hoist_invariants", "Moves out of loops what their iterations do not change"},
     hoist_invariants},
    {{"infer_types", "Types each value from the inputs' types"}, infer_types},
    {{"fold_constants", "Evaluates pure operators on constants"}, fold_constants},
    {{"cse", "Merges equal operators"}, cse},
    {{"dce", "Removes what nothing uses or reads"}, dce},
    {{"move_across_cat", "Moves element-wise operators onto a cat's inputs"}, move_across_cat},
    {{"sort_before_unique", "Sorts once for both plans of a unique"}, sort_before_unique},
    {{"optimize", "All of the above, as the compiler runs them"}, optimize},
    {{"list_outputs_to_tuples", "Returns tuples in place of lists"}, list_outputs_to_tuples},
    {{"lower_tuples", "Replaces tuples by their items"}, lower_tuples},
};

}  // namespace

bool optimize(Graph& graph) { return optimize_watched(graph, {}); }

bool optimize_watched(Graph& graph, const Watcher& watcher, const std::vector<Arg>* patterns) {
  bool changed = reduce_control(graph, watcher, patterns);
  // Few graphs have this operator, and the others pass without a trace.
  const auto is_unique = [](const Node* node) { return node->kind == "aten::_unique2"; };
  if (any_of(graph.body().all_nodes(), is_unique))
    changed |= run_watched("sort_before_unique", sort_before_unique, graph, watcher);
  changed |= simplify_fully(graph, watcher);
  if (!run_watched("move_across_cat", move_across_cat, graph, watcher)) return changed;

  // The moved operators need types, and may now meet constants and each other.
  simplify(graph, watcher);
  return true;
}

std::vector<PassSummary> summaries() {
  std::vector<PassSummary> all;
  for (const Entry& entry : kPasses) all.push_back(entry.summary);
  all.push_back({"remove_output=N", "Removes output number N, counted from 0"});
  return all;
}

Pass<Graph> named(std::string_view name) {
  for (const Entry& entry : kPasses) {
    if (entry.summary.name == name) return {std::string(name), entry.run};
  }
  if (name.starts_with(kRemoveOutput)) return output_remover(name);
  fail("there is no pass '{}'; the passes are: {}", name,
       join(summaries(), [](const PassSummary& summary) { return summary.name; }));
}

}  // namespace fuseline::passes
