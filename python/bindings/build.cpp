#include "fuseline/aot/build.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include "bindings.h"
#include "exchange.h"
#include "formats/result_names.h"
#include "fuseline/executor/program.h"
#include "gil.h"
#include "options.h"

namespace fuseline::python {

void bind_build(nb::module_& module) {
  using Bounds = std::map<std::string, int64_t>;
  module.def("source_of", [](const Program& program) {
    const WithoutGil released;
    return GraphHandle::of(program.source());
  });
  module.def("build", [](const GraphHandle& handle, const std::filesystem::path& folder,
                         const std::string& name, const Bounds& min, const Bounds& max,
                         const nb::dict& examples, const std::string& calling,
                         const std::string& target, const std::string& cpu, nb::handle given) {
    const Options common = import_options(given);
    Exchange exchange;
    BuildOptions options{name,
                         min,
                         max,
                         {},
                         target,
                         cpu,
                         common.threads,
                         common.exact,
                         common.precision,
                         common.keep_float32,
                         result_names(calling)};
    for (const auto& [input, value] : examples)
      options.examples[nb::cast<std::string>(input)] = exchange.import(value);
    BuildReport report;
    {
      const WithoutGil released;
      report = build(*handle.graph, folder, options);
    }
    nb::list notes;
    for (const std::string& note : report.notes) notes.append(nb::bytes(note.data(), note.size()));
    return nb::make_tuple(report.plans, report.weight_bytes, report.context_bytes,
                          report.stack_bytes, notes);
  });
}

}  // namespace fuseline::python
