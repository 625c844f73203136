#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "exchange.h"
#include "fuseline/inspect/file_check.h"
#include "fuseline/inspect/hooks.h"
#include "fuseline/passes/pipeline.h"

namespace fuseline::python {
namespace {

using namespace nb::literals;
using namespace passes;

/// A Python exception on its way through the manager. Unlike `nb::python_error`, its message is
/// without the traceback.
struct Raised : Error {
  explicit Raised(const nb::python_error& error)
      : Error(nb::repr(error.value()).c_str()), exception(nb::borrow(error.value())) {}

  nb::object exception;
};

nb::object call(nb::handle function, nb::handle argument) {
  try {
    return function(argument);
  } catch (const nb::python_error& error) {
    throw Raised(error);
  }
}

void translate_raised(const std::exception_ptr& thrown, void*) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Raised& error) {
    PyErr_SetObject(error.exception.type().ptr(), error.exception.ptr());
  }
}

/// The Python exception that `thrown` becomes when it leaves a bound function.
nb::object as_python(const std::exception_ptr& thrown) {
  try {
    return nb::cpp_function([&] { std::rethrow_exception(thrown); })();
  } catch (const nb::python_error& error) {
    return nb::borrow(error.value());
  }
}

/// Raises the `PassError` that is being handled, with its fields and its cause.
[[noreturn]] void raise_with_cause(const PassError& error) {
  const nb::object cause = as_python(error.cause);
  nb::object raised = cause;  // An interrupt or an exit is not a failure of the pass.
  if (nb::isinstance(cause, PyExc_Exception)) {
    raised = as_python(std::current_exception());
    raised.attr("pass_name") = error.pass;
    raised.attr("earlier") = error.earlier;
    raised.attr("__cause__") = cause;
  }
  PyErr_SetObject(raised.type().ptr(), raised.ptr());
  throw nb::python_error();
}

/// A share in the graph, which a report could otherwise free while a hook reads it.
std::shared_ptr<Graph> graph_of(nb::handle unit) {
  require(nb::isinstance<GraphHandle>(unit), "hooks need a fuseline.Graph, not {}",
          nb::inst_name(unit).c_str());
  return nb::cast<const GraphHandle&>(unit).graph;
}

Hook<nb::object> on_objects(const Hook<Graph>& hook) {
  const auto start = [=](const nb::object& unit) {
    if (hook.start) hook.start(*graph_of(unit));
  };
  const auto after = [=](const nb::object& unit, const PassOutcome& pass) {
    if (hook.after) hook.after(*graph_of(unit), pass);
  };
  return {start, after, hook.failed};
}

/// Reads a `fuseline.Hooks`.
Hooks import_hooks(nb::handle object, Exchange& exchange) {
  const auto flag = [&](const char* name) {
    return static_cast<bool>(nb::bool_(object.attr(name)));
  };
  Hooks hooks{flag("verify"), flag("time"), flag("print"), flag("diff")};
  if (const nb::object arguments = object.attr("compare"); !arguments.is_none())
    hooks.compare = exchange.import_all(nb::tuple(arguments));
  if (const nb::object path = object.attr("reproducer"); !path.is_none())
    hooks.reproducer = nb::cast<std::string>(nb::module_::import_("os").attr("fsdecode")(path));
  hooks.report = [report = nb::object(object.attr("report"))](const std::string& text) {
    call(report, nb::steal(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "replace")));
  };
  return hooks;
}

/// Each function takes the unit, and returns the unit and whether it changed.
std::pair<nb::object, bool> run_passes(
    nb::object unit, const std::vector<std::pair<std::string, nb::object>>& functions, int steps,
    nb::handle check, bool run_checks_after_each_pass, nb::handle hooks) {
  Exchange exchange;
  PassManager<nb::object> manager{
      .steps = steps,
      .checks = {[=](const nb::object& current) { call(check, current); }},
      .run_checks_after_each_pass = run_checks_after_each_pass};
  for (const auto& function : functions) {
    const auto run = [&function](nb::object& current) {
      const nb::object result = call(function.second, current);
      current = result[0];
      return nb::cast<bool>(result[1]);
    };
    manager.passes.push_back({function.first, run});
  }
  if (!hooks.is_none())
    manager.hooks = mapped(make_hooks(import_hooks(hooks, exchange)), on_objects);

  try {
    const bool changed = manager.run(unit);
    return {unit, changed};
  } catch (const PassError& error) {
    raise_with_cause(error);
  }
}

void bind_file_check(nb::module_& module) {
  constexpr auto kSelf = nb::rv_policy::reference;
  nb::class_<FileCheck>(module, "FileCheck", "Checks that pieces of literal text appear in order.")
      .def(nb::init<>())
      .def("check", &FileCheck::check, "text"_a, kSelf, "The text appears.")
      .def("check_not", &FileCheck::check_not, "text"_a, kSelf,
           "The text does not appear before the next match, or the end.")
      .def("check_next", &FileCheck::check_next, "text"_a, kSelf,
           "The text appears on the line after the previous match.")
      .def("check_count", &FileCheck::check_count, "text"_a, "count"_a, "exactly"_a = false, kSelf,
           "The text appears `count` times; with `exactly`, not again before the next match.")
      .def(
          "run",
          [](const FileCheck& self, nb::handle input) {
            self.run(nb::cast<std::string>(nb::str(input)));
          },
          "input"_a, "Raises `Error` unless `str(input)` meets the checks.");
}

}  // namespace

void bind_passes(nb::module_& module) {
  nb::register_exception_translator(translate_raised);
  bind_file_check(module);

  module.def("run_pass", [](std::string_view name, const GraphHandle& handle) {
    handle.graph->lint();
    return named(name).run(*handle.graph);
  });
  module.def("run_passes", run_passes, "unit"_a.none(), "passes"_a, "steps"_a, "check"_a,
             "run_checks_after_each_pass"_a, "hooks"_a.none());
  module.def("find_misordered", find_misordered);
  module.def("order_passes", [](size_t count, const MayPrecede& may_precede) {
    const PassOrder order = order_passes(count, may_precede);
    return std::pair(order.sorted, order.stuck);
  });
}

}  // namespace fuseline::python
