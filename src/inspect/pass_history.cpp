#include "inspect/pass_history.h"

#include <unordered_map>

#include "inspect/diff.h"
#include "passes/watcher.h"

namespace fuseline {
namespace {

/// Prints one graph again and again. The printer numbers the values without a name of their own
/// afresh, which would make most lines differ after any change; here each keeps its first number.
class SteadyPrinter {
 public:
  std::string print(const Graph& graph) {
    const Graph copy = graph.clone();
    name_like(graph.inputs(), copy.inputs());
    const std::vector<Node*> originals = graph.nodes();
    const std::vector<Node*> copies = copy.nodes();
    for (size_t index = 0; index < copies.size(); ++index) {
      name_like(originals[index]->outputs(), copies[index]->outputs());
      copies[index]->source = {};
    }
    return copy.str();
  }

 private:
  void name_like(const std::vector<Value*>& originals, const std::vector<Value*>& copies) {
    for (size_t index = 0; index < copies.size(); ++index) {
      const Value* value = originals[index];
      // A value that takes the place of another takes its name too, once that is free.
      const Value*& holder = holders_[value->name];
      if (!holder || holder->name != value->name) holder = value;
      if (!value->name.empty() && holder == value) continue;
      copies[index]->name =
          (value->name.empty() ? "_" : value->name + ".") + std::to_string(value->id());
    }
  }

  std::unordered_map<std::string, const Value*> holders_;
};

std::string indented(std::string_view text) {
  std::string lines;
  for (const char c : text) {
    if (lines.empty() || lines.back() == '\n') lines += ' ';
    lines += c;
  }
  return lines;
}

}  // namespace

PassHistory::PassHistory(const PassReplay& replay) {
  const Graph* present = nullptr;
  SteadyPrinter printer;
  std::string text;
  std::map<std::string, int> counts;

  replay([&](const passes::Stage& stage) {
    PassRecord& record = passes.emplace_back(PassRecord{stage.name, stage.seconds});
    if (!stage.graph) {
      record.lines = indented(stage.text());
      return;
    }
    const Graph& graph = *stage.graph;
    record.nodes = graph.nodes().size();
    const bool is_new = std::exchange(present, &graph) != &graph;
    if (!is_new && !stage.changed) return;
    if (is_new) {
      printer = {};
      counts.clear();
    }

    const std::string before = std::exchange(text, printer.print(graph));
    record.lines = is_new ? indented(text) : diff_lines(before, text);
    for (const auto& [kind, count] : std::exchange(counts, {})) record.kinds[kind] -= count;
    for (const Node* node : graph.nodes()) {
      ++counts[node->kind];
      ++record.kinds[node->kind];
    }
    std::erase_if(record.kinds, [](const auto& entry) { return entry.second == 0; });
  });
}

}  // namespace fuseline
