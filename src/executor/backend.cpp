#include "executor/backend.h"

#include "fuseline/support/error.h"
#include "passes/primitive_passes.h"
#include "passes/slice_batches.h"
#include "support/fork.h"

namespace fuseline {
namespace {

/// Runs the passes on primitives, each of which needs a segment without control flow.
backend::Outline optimize_primitives(Graph& primitives, const Backend& settings,
                                     const passes::Watcher& watcher) {
  backend::Outline outline = backend::outline_segments(primitives);
  for (const backend::Segment& segment : outline.segments) {
    for (const passes::PrimitivePass& pass : passes::kPrimitivePasses) {
      if (pass.is_exact || !settings.exact)
        passes::run_watched(pass.name, pass.run, *segment.graph, watcher);
    }
  }

  // This pass brings loops of its own.
  const auto slice = [&](Graph& graph) {
    return passes::slice_batches(graph, settings.machine.target.caches);
  };
  if (passes::run_watched("slice_batches", slice, primitives, watcher))
    return backend::outline_segments(primitives);
  return outline;
}

}  // namespace

Backend::Backend(const Options& options, codegen::Machine machine)
    : machine(std::move(machine)),
      exact(options.exact),
      weights(options.weights ? options.weights : std::make_shared<backend::WeightStore>()) {
  int& cores = this->machine.target.cores;
  cores = options.threads.value_or(cores);
  require(cores >= 1, "the number of threads must be at least 1, not {}", cores);
}

Compiled Backend::compile(Graph& primitives, const codegen::Output& output,
                          const passes::Watcher& watcher) const {
  using namespace backend;
  const Target& target = machine.target;
  const auto stage = [&](const char* name, const auto& run) {
    return passes::run_watched(name, run, watcher);
  };

  std::optional<ForkGuard> guard(std::in_place);
  const Outline outline = optimize_primitives(primitives, *this, watcher);
  auto fused = stage("fuse", [&] { return fuse(outline); });
  auto scheduled = stage("schedule", [&] { return schedule(std::move(fused), target, exact); });
  auto packed = stage("pack", [&] { return pack(std::move(scheduled), *weights, target.cores); });
  auto plan = stage("plan_memory", [&] { return plan_memory(std::move(packed)); });
  guard.reset();  // The last stage waits for other threads, which take guards of their own.
  auto code = stage("generate", [&] { return codegen::generate(plan, machine, output); });
  return {std::move(plan), std::move(code)};
}

}  // namespace fuseline
