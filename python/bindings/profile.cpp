#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "exchange.h"
#include "fuseline/inspect/report.h"
#include "gil.h"
#include "minify.h"
#include "support/files.h"

namespace fuseline::python {
namespace {

/// Calls `use` on the imported arguments, without the GIL.
template <class Use>
auto with_arguments(const nb::tuple& objects, Use use) {
  Exchange exchange;
  exchange.reads_storage = exchange.takes_foreign = true;
  const std::vector<Datum> arguments = exchange.import_all(objects);
  const WithoutGil released;
  return use(arguments);
}

}  // namespace

void bind_profile(nb::module_& module) {
  nb::class_<SourceOperator>(module, "SourceOperator", "An operator, and where it came from.")
      .def_ro("kind", &SourceOperator::kind)
      .def_ro("result", &SourceOperator::result)
      .def_prop_ro("scope", [](const SourceOperator& self) { return decoded(self.scope); })
      .def_prop_ro("source", [](const SourceOperator& self) { return decoded(self.source); })
      .def("__repr__", [](const SourceOperator& self) { return "<" + self.kind + ">"; });

  nb::class_<KernelProfile>(module, "KernelProfile", "One launch of a kernel.")
      .def_ro("schedule", &KernelProfile::schedule)
      .def_ro("operators", &KernelProfile::operators)
      .def_ro("seconds", &KernelProfile::seconds)
      .def_ro("operations", &KernelProfile::operations)
      .def_ro("bytes", &KernelProfile::bytes)
      .def_prop_ro("gflops", &KernelProfile::gflops)
      .def_prop_ro("gigabytes_per_second", &KernelProfile::gigabytes_per_second)
      .def("__repr__", [](const KernelProfile& self) {
        return "<" + self.schedule + ": " + self.operators_text() + ">";
      });

  nb::class_<Profile>(module, "Profile", "The kernels of a call. It prints as a table.")
      .def_ro("kernels", &Profile::kernels)
      .def_prop_ro("seconds", &Profile::seconds)
      .def("__repr__", [](const Profile& self) { return decoded(self.str()); });

  module.def("profile", [](const Program& program, const nb::tuple& objects) {
    return with_arguments(
        objects, [&](const std::vector<Datum>& arguments) { return program.profile(arguments); });
  });
  module.def("explain", [](const Program& program, const nb::tuple& objects) {
    return decoded(with_arguments(
        objects, [&](const std::vector<Datum>& arguments) { return explain(program, arguments); }));
  });
  module.def("write_file", [](const std::filesystem::path& path, const std::string& text) {
    PendingFile(path, {text}).commit();
  });
}

}  // namespace fuseline::python
