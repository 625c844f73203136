#include "passes/watcher.h"

namespace fuseline::passes {

bool run_watched(std::string name, const std::function<bool(Graph&)>& pass, Graph& graph,
                 const Watcher& watcher) {
  throw_if_interrupted();
  const auto start = std::chrono::steady_clock::now();
  const bool changed = pass(graph);
  const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
  if (watcher)
    watcher({std::move(name), changed, time.count(), [&] { return graph.str(); }, &graph});
  return changed;
}

std::optional<std::string> run_until(std::string_view name,
                                     const std::function<void(const Watcher&)>& compile) {
  struct Reached {
    std::string text;
  };
  try {
    compile([&](const Stage& stage) {
      if (stage.name == name) throw Reached{stage.text()};
    });
  } catch (Reached& reached) {
    return std::move(reached.text);
  }
  return std::nullopt;
}

}  // namespace fuseline::passes
