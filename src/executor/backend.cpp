#include "executor/backend.h"

#include <fnmatch.h>

#include "fuseline/support/error.h"
#include "narrow/narrow.h"
#include "passes/primitive_passes.h"
#include "support/fork.h"

namespace fuseline {
namespace {

/// The places of the nodes that were made within one of `modules`.
std::set<int> nodes_within(const Graph& graph, const std::vector<std::string>& modules) {
  std::set<int> places;
  if (modules.empty()) return places;
  const std::vector<Node*> nodes = graph.body().all_nodes();
  for (int place = 0; place < std::ssize(nodes); ++place) {
    const std::string scope = nodes[place]->source.scope + ".";
    for (const std::string& module : modules) {
      if (fnmatch((module + ".*").c_str(), scope.c_str(), 0) == 0) places.insert(place);
    }
  }
  return places;
}

/// Runs the passes on primitives, each of which needs a segment without control flow.
backend::Outline optimize_primitives(Graph& primitives, const Graph& source,
                                     const Backend& settings, const passes::Watcher& watcher) {
  const Options& options = settings.options;
  const backend::Target& target = settings.machine.target;
  const std::set<int> kept = nodes_within(source, options.keep_float32);
  const auto narrow = [&](Graph& graph) {
    return options.precision != Precision::kFull &&
           backend::narrow(graph, {options.precision, kept, target, *options.weights});
  };
  const auto use_dot_products = [&](Graph& graph) {
    return backend::use_dot_products(graph, target, *options.weights, options.exact);
  };

  backend::Outline outline = backend::outline_segments(primitives);
  for (const backend::Segment& segment : outline.segments) {
    for (const passes::PrimitivePass& pass : passes::kPrimitivePasses) {
      // These two depend on the target. They take norms as folded, and weights as not yet joined.
      if (pass.run == passes::merge_matmuls) {
        passes::run_watched("narrow", narrow, *segment.graph, watcher);
        passes::run_watched("use_dot_products", use_dot_products, *segment.graph, watcher);
      }
      if (pass.is_exact || !options.exact)
        passes::run_watched(pass.name, pass.run, *segment.graph, watcher);
    }
  }
  return outline;
}

}  // namespace

Backend::Backend(const Options& given, codegen::Machine machine)
    : machine(std::move(machine)), options(given) {
  options.fallback = nullptr;
  if (!options.weights) options.weights = std::make_shared<backend::WeightStore>();
  int& cores = this->machine.target.cores;
  cores = options.threads.value_or(cores);
  require(cores >= 1, "the number of threads must be at least 1, not {}", cores);
}

Compiled Backend::compile(Graph& primitives, const Graph& source, const codegen::Output& output,
                          const passes::Watcher& watcher) const {
  using namespace backend;
  const Target& target = machine.target;
  const auto stage = [&](const char* name, const auto& run) {
    return passes::run_watched(name, run, watcher);
  };

  std::optional<ForkGuard> guard(std::in_place);
  const Outline outline = optimize_primitives(primitives, source, *this, watcher);
  auto fused = stage("fuse", [&] { return fuse(outline); });
  auto grouped = stage("group", [&] { return group(std::move(fused), target, options.exact); });
  auto scheduled =
      stage("schedule", [&] { return schedule(std::move(grouped), target, options.exact); });
  auto packed =
      stage("pack", [&] { return pack(std::move(scheduled), *options.weights, target.cores); });
  auto plan = stage("plan_memory", [&] { return plan_memory(std::move(packed)); });
  guard.reset();  // The last stage waits for other threads, which take guards of their own.
  auto code = stage("generate", [&] { return codegen::generate(plan, machine, output); });
  return {std::move(plan), std::move(code)};
}

}  // namespace fuseline
