#pragma once

#include <nanobind/nanobind.h>

#include <memory>

#include "fuseline/ir/graph.h"

namespace fuseline::python {

namespace nb = nanobind;

/// What Python holds of a graph. Handles to its parts keep it alive too.
struct GraphHandle {
  std::shared_ptr<Graph> graph;

  static GraphHandle of(Graph graph) { return {std::make_shared<Graph>(std::move(graph))}; }
};

void bind_build(nb::module_& module);
void bind_builder(nb::module_& module);
void bind_dispatcher(nb::module_& module);
void bind_graph(nb::module_& module);
void bind_interrupts();
void bind_minify(nb::module_& module);
void bind_passes(nb::module_& module);
void bind_pickling();
void bind_program(nb::module_& module);
void bind_profile(nb::module_& module);
void bind_recorder(nb::module_& module);
void bind_snapshot(nb::module_& module);
void bind_watch(nb::module_& module);
void bind_weights(nb::module_& module);

}  // namespace fuseline::python
