#pragma once

// A view of the passes and stages that the compiler runs. Unlike a pass manager, these functions
// let an error keep its type, since it is about the program.

#include <chrono>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "fuseline/ir/graph.h"
#include "support/interrupt.h"

namespace fuseline {
class Arg;
}

namespace fuseline::passes {

/// What a pass or a stage has left. It is valid only while the watcher runs.
struct Stage {
  std::string name;
  bool changed;
  double seconds;
  std::function<std::string()> text;
  const Graph* graph = nullptr;  ///< The stages of the back end leave something else.
};

/// It is told of each pass and stage when that has run. It may be empty.
using Watcher = std::function<void(const Stage&)>;

/// Runs `pass`, and returns what that does.
bool run_watched(std::string name, const std::function<bool(Graph&)>& pass, Graph& graph,
                 const Watcher& watcher);

/// Runs `stage`, and returns its result, which must have a `str()`.
template <class Function>
auto run_watched(std::string name, const Function& stage, const Watcher& watcher) {
  throw_if_interrupted();
  const auto start = std::chrono::steady_clock::now();
  auto result = stage();
  const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
  if (watcher) watcher({std::move(name), true, time.count(), [&] { return result.str(); }});
  return result;
}

/// Stops `compile` after the stage `name`, and returns the text of that. There is none if `compile`
/// ends without such a stage.
std::optional<std::string> run_until(std::string_view name,
                                     const std::function<void(const Watcher&)>& compile);

/// `optimize`, with each of its passes shown to `watcher`; for arguments like `patterns`, if given.
bool optimize_watched(Graph& graph, const Watcher& watcher,
                      const std::vector<Arg>* patterns = nullptr);

}  // namespace fuseline::passes
