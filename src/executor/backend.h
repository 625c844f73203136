#pragma once

#include <memory>
#include <string_view>

#include "codegen/generate.h"
#include "fuseline/executor/program.h"
#include "passes/watcher.h"

namespace fuseline {

struct Compiled {
  backend::Plan plan;
  codegen::Code code;
};

/// The way from a graph of primitives to machine code, with what all plans of a program have in
/// common.
struct Backend {
  /// Work is cut for `options.threads`, or else for the machine's cores.
  explicit Backend(const Options& given = {}, codegen::Machine machine = codegen::Machine::host());

  /// Without control flow, `primitives` is left as the passes on it have made it.
  /// `source` is the graph of ATen operators that it was made from.
  Compiled compile(Graph& primitives, const Graph& source, const codegen::Output& output,
                   const passes::Watcher& watcher = {}) const;

  codegen::Machine machine;
  Options options;  ///< They have a store of weights, and no fallback.
};

/// The names by which watchers know the stages after the passes on primitives, in order.
inline constexpr std::string_view kBackendStages[] = {"fuse", "group",       "schedule",
                                                      "pack", "plan_memory", "generate"};

}  // namespace fuseline
