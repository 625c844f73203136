// The minifier on Fuseline's own graphs, and the search that it shares with FX graphs.

#include "minify.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "exchange.h"
#include "fuseline/minify/checks.h"
#include "inspect/observe.h"
#include "minify/process.h"
#include "minify/script.h"
#include "support/files.h"

namespace fuseline::python {
namespace {

using namespace nb::literals;
using namespace minify;
using Path = std::filesystem::path;

void check_signals() {
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

Case import_case(const GraphHandle& graph, const nb::tuple& inputs) {
  Exchange exchange;
  return {graph.graph->clone(), copy_arguments(exchange.import_all(inputs))};
}

/// Copies of `data`, whose tensors are of the same library as `like`.
nb::list export_copies(const std::vector<Datum>& data, nb::handle like) {
  Exchange exchange;
  if (!like.is_none()) exchange.import_tensor(like);
  return nb::list(exchange.export_all(copy_arguments(data)));
}

/// `fallback` takes an operator's kind, overload and arguments, and returns its results or None.
InterpreterHost host_with(nb::object fallback) {
  InterpreterHost host;
  if (fallback.is_none()) return host;
  host.fallback = [fallback](const Node& node, const std::vector<Datum>& arguments) {
    std::optional<std::string> overload;
    if (node.find_attribute("overload")) overload = node.attribute("overload").as<std::string>();
    // The operator may write to its arguments, so they are not copied.
    const nb::object results = fallback(node.kind, overload, Exchange().export_all(arguments));
    if (results.is_none()) return std::optional<std::vector<Datum>>();
    try {
      Exchange exchange;
      return std::optional(copy_arguments(exchange.import_all(nb::tuple(results))));
    } catch (const Error&) {
      return std::optional<std::vector<Datum>>();
    }
  };
  return host;
}

/// Reads a `fuseline._minifier.failures.BuiltIn`, whose passes return a graph or an error's text.
Check import_check(nb::handle object, InterpreterHost* host = nullptr) {
  Check check{.symptom = find_symptom(nb::cast<std::string>(object.attr("name"))),
              .stop_after = nb::cast<std::optional<size_t>>(object.attr("stop_after")),
              .host = host};
  for (const nb::handle pass : object.attr("named_passes")()) {
    const auto run = [function = nb::object(pass[1])](Graph& graph) {
      const nb::object result = function(GraphHandle::of(graph.clone()));
      if (nb::isinstance<nb::str>(result)) fail<Error>("{}", nb::cast<std::string>(result));
      graph = nb::cast<const GraphHandle&>(result).graph->clone();
      return true;
    };
    check.passes.push_back({nb::cast<std::string>(pass[0]), run});
  }
  return check;
}

/// `test` takes a list of cases, and returns a string or None for each.
Test import_test(nb::handle test) {
  if (nb::isinstance<Test>(test)) return nb::cast<Test>(test);
  return [test = nb::borrow(test)](const std::vector<const Case*>& cases) {
    nb::list copies;
    for (const Case* example : cases) copies.append(example->clone());
    return nb::cast<std::vector<Verdict>>(test(copies));
  };
}

nb::object export_verdict(const Verdict& verdict) {
  return verdict ? decoded(*verdict) : nb::none();
}

void bind_case(nb::module_& module) {
  nb::class_<Case>(module, "Case", "A graph and its arguments, which the core owns.")
      .def("__init__", [](Case* self, const GraphHandle& graph,
                          const nb::tuple& inputs) { new (self) Case(import_case(graph, inputs)); })
      .def_static("load",
                  [](const GraphHandle& graph, const Path& inputs) {
                    return Case{graph.graph->clone(), load_inputs(inputs, *graph.graph)};
                  })
      .def_prop_ro("graph", [](const Case& self) { return GraphHandle::of(self.graph.clone()); })
      .def(
          "inputs",
          [](const Case& self, nb::handle like) { return export_copies(self.inputs, like); },
          "like"_a.none())
      .def("save",
           [](const Case& self, const Path& folder) {
             const CaseFiles files(folder);
             files.save(self);
             return std::pair(Path(files.graph), Path(files.inputs));
           })
      .def("to_python", to_python)
      .def(
          "raises",
          [](const Case& self, nb::object fallback) {
            return !host_with(std::move(fallback)).trace(self.clone()).error.empty();
          },
          "fallback"_a.none())
      .def(
          "check",
          [](const Case& self, nb::handle check, nb::object fallback) {
            InterpreterHost host = host_with(std::move(fallback));
            return export_verdict(import_check(check, &host)(self));
          },
          "check"_a, "fallback"_a.none())
      .def("first_faulty_pass", [](const Case& self, nb::handle check, nb::handle test_after) {
        return import_check(check).first_faulty_pass(self, [&](const Check& partial) {
          return import_test(test_after(partial.stop_after));
        });
      });
}

void bind_processes(nb::module_& module) {
  nb::class_<Test>(module, "Test").doc() = "A test that runs in the core.";
  module.def("command_test", [](const std::string& command, double seconds) {
    return command_test(command, {seconds, check_signals});
  });
  module.def("narrowed_test", [](nb::handle check, nb::handle test) {
    return import_check(check).narrowed(import_test(test));
  });
  module.def("describe_ending", [](int status, bool timed_out, const std::string& output) {
    return describe({status, timed_out, output});
  });

  module.attr("PRINT_RESULTS") = std::string(kPrintResults);
  module.attr("ASSERT_NO_NAN") = std::string(kAssertNoNan);
  module.def("write_script", [](const Path& folder, const std::string& failure,
                                const std::string& definitions, const std::string& main) {
    PendingFile(CaseFiles(folder).script, {make_script(failure, definitions, main)}).commit();
  });
  module.def("try_script", [](const Path& python, const Path& folder, const std::string& expected,
                              double seconds) {
    return decoded(
        try_script(python, CaseFiles(folder).script, expected, {seconds, check_signals}));
  });
}

}  // namespace

nb::object decoded(std::string_view text) {
  return nb::steal(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "replace"));
}

nb::tuple reduce_for_python(const Case& original, nb::handle test, Settings settings,
                            nb::handle improved) {
  settings.poll = check_signals;
  settings.improved = [&](const Case& best, const std::string& failure) {
    if (!improved.is_none()) improved(best.clone(), decoded(failure));
  };
  const Result result = reduce(original, import_test(test), settings);
  return nb::make_tuple(result.clone(), result.queries, decoded(result.failure), result.is_flaky);
}

void bind_minify(nb::module_& module) {
  bind_case(module);
  bind_processes(module);
  bind_foreign_minify(module);
  module.def(
      "reduce",
      [](const Case& original, nb::handle test, int jobs, nb::object fallback,
         nb::handle improved) {
        InterpreterHost host = host_with(std::move(fallback));
        return reduce_for_python(original, test, {.jobs = jobs, .host = &host}, improved);
      },
      "original"_a, "test"_a, "jobs"_a, "fallback"_a.none(), "improved"_a.none());
}

}  // namespace fuseline::python
