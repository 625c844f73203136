// The core's programs, as `fuseline._core.Compiled`, and the cache of those that are recorded.

#include "program.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>

#include "bindings.h"
#include "capture/assumptions.h"
#include "capture/program_cache.h"
#include "ops/seed.h"
#include "options.h"
#include "support/log.h"

namespace fuseline::python {
namespace {

using namespace nb::literals;

/// A draw from PyTorch's generator, so that `torch.manual_seed` governs Fuseline's numbers too.
bool seed_from_torch(int64_t& seed) {
  const WithGil gil;
  const nb::handle torch = imported_module("torch");
  if (torch)
    seed = nb::cast<int64_t>(
        torch.attr("randint")(INT64_MAX, nb::tuple(), "device"_a = "cpu").attr("item")());
  return torch.is_valid();
}

nb::tuple as_tuple(const Stats& stats) {
  return nb::make_tuple(stats.kernels, stats.compilations, stats.compile_seconds,
                        stats.arena_bytes);
}

/// A call that `is_trial` leaves the sequence of random numbers as it is.
nb::tuple run_with(const Program& program, const nb::tuple& objects, bool is_trial) {
  Exchange exchange;
  exchange.reads_storage = program.observes_storage();
  std::optional<FixedSeed> seed;
  if (is_trial) seed.emplace(0);
  return exchange.export_all(run(program, exchange.import_held(objects), exchange));
}

void prepare(const Program& program, const nb::tuple& objects, bool takes_foreign) {
  Exchange exchange;
  exchange.takes_foreign = exchange.takes_any_device = takes_foreign;
  exchange.reads_storage = program.observes_storage();
  const std::vector<Datum> arguments = exchange.import_all(objects);
  const WithoutGil released;
  program.prepare(arguments);
}

}  // namespace

void bind_program(nb::module_& module) {
  set_seed_source(seed_from_torch);
  module.def("is_logging", is_logging);
  module.def("log", [](const char* text) { log_line(text); });
  module.def("objection", [](const GraphHandle& handle, const nb::tuple& objects) {
    Exchange exchange;
    return objection(*handle.graph, exchange.import_held(objects));
  });
  nb::class_<Boxed>(module, "Boxed").def(nb::init<nb::object>());

  nb::class_<Program>(module, "Compiled")
      .def(
          "__init__",
          [](Program* self, const GraphHandle& handle, nb::handle given, bool shares_state,
             nb::object fallback) {
            Options options = import_options(given);
            options.shares_state = shares_state;
            options.fallback = as_fallback(std::move(fallback));
            new (self) Program(*handle.graph, options);
          },
          "graph"_a, "options"_a, "shares_state"_a = false, "fallback"_a = nb::none())
      .def("run", run_with, "arguments"_a, "is_trial"_a = false)
      .def("prepare", prepare)
      .def_prop_ro("graph",
                   [](const Program& self) {
                     const WithoutGil released;
                     return GraphHandle::of(self.graph());
                   })
      .def_prop_ro("stats", [](const Program& self) { return as_tuple(self.stats()); });

  nb::class_<ProgramCache>(module, "ProgramCache")
      .def(
          "__init__",
          [](ProgramCache* self, nb::handle given, nb::object fallback) {
            Options options = import_options(given);
            options.shares_state = true;
            options.fallback = as_fallback(std::move(fallback));
            new (self) ProgramCache(options);
          },
          "options"_a, "fallback"_a.none())
      .def("find",
           [](ProgramCache& self, const GraphHandle& handle, bool keeps_types) {
             const ProgramCache::Found found = self.find(handle.graph->clone(), keeps_types);
             return nb::make_tuple(found.program, Exchange().export_all(found.constants));
           })
      .def("clear", &ProgramCache::clear)
      .def_prop_ro("stats", [](const ProgramCache& self) { return as_tuple(self.stats()); });
}

}  // namespace fuseline::python
