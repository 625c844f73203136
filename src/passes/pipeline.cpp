#include "passes/passes.h"
#include "support/error.h"

namespace fuseline::passes {

bool optimize(Graph& graph) {
  bool changed = infer_types(graph);
  changed |= fold_constants(graph);
  changed |= cse(graph);
  changed |= dce(graph);
  if (move_across_cat(graph)) {
    // The moved operators need types, and may now meet constants and each other.
    infer_types(graph);
    fold_constants(graph);
    cse(graph);
    dce(graph);
    changed = true;
  }
  return changed;
}

std::span<const NamedPass> all() {
  static constexpr NamedPass kPasses[] = {
      {"infer_types", infer_types},
      {"fold_constants", fold_constants},
      {"cse", cse},
      {"dce", dce},
      {"move_across_cat", move_across_cat},
      {"optimize", optimize},
  };
  return kPasses;
}

const NamedPass& named(std::string_view name) {
  for (const NamedPass& pass : all()) {
    if (pass.name == name) return pass;
  }
  fail("there is no pass '{}'", name);
}

}  // namespace fuseline::passes
