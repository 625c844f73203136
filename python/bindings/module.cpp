#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "exchange.h"
#include "fuseline/fuseline.h"
#include "fuseline/passes/complexity.h"
#include "gil.h"
#include "ops/operator.h"
#include "ops/state.h"
#include "passes/lower_script.h"
#include "tensor/buffer_pool.h"

namespace fuseline::python {
namespace {

template <class E>
nb::object bind_error(nb::module_& module, const char* name, nb::handle base, const char* doc) {
  nb::object type = nb::steal(PyErr_NewExceptionWithDoc(fmt::format("fuseline.{}", name).c_str(),
                                                        doc, base.ptr(), nullptr));
  module.attr(name) = type;
  nb::register_exception_translator(
      [](const std::exception_ptr& thrown, void* python_type) {
        try {
          std::rethrow_exception(thrown);
        } catch (const E& error) {
          // A message may quote bytes that are not UTF-8.
          const std::string_view text = error.what();
          PyErr_SetObject(
              static_cast<PyObject*>(python_type),
              nb::steal(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "replace")).ptr());
        }
      },
      type.ptr());
  return type;
}

void bind_errors(nb::module_& module) {
  const nb::object base =
      bind_error<Error>(module, "Error", PyExc_RuntimeError, "The base of Fuseline's errors.");
  bind_error<InvalidProgram>(module, "InvalidProgram", base,
                             "The program, a file or the arguments are wrong.");
  bind_error<Unsupported>(module, "Unsupported", base,
                          "Fuseline lacks something that the program needs.");
  bind_error<ExecutionError>(module, "ExecutionError", base, "A call failed on its data.");
  bind_error<InternalError>(module, "InternalError", base, "A bug in Fuseline.");
  bind_error<passes::PassError>(module, "PassError", base,
                                "A pass failed, or a check or a hook refused its result.");
}

nb::object interpret_graph(const GraphHandle& handle, const nb::args& args) {
  Exchange exchange;
  exchange.reads_storage = true;
  const std::vector<Datum> arguments = exchange.import_all(args);
  const Graph graph = handle.graph->clone();  // Another thread may edit the original.
  std::vector<Tensor> tensors;
  if (writes(graph)) collect_tensors(Tuple{arguments}, tensors);
  for (const Tensor& tensor : tensors) exchange.require_writable(tensor);

  std::vector<Datum> outputs;
  std::vector<ReshapedArgument> reshaped;
  {
    const WithoutGil released;
    outputs = interpret(graph, arguments, &reshaped);
  }
  for (const auto& [before, after] : reshaped) exchange.apply_change(before, after);
  return exchange.guard_derivatives(exchange.export_outputs(outputs), args);
}

/// Each operator's schema, with the traits that the program generator asks about.
nb::dict describe_operators() {
  nb::dict table;
  for (const Operator* op : all_operators()) {
    nb::set traits;
    if (op->has(kElementwise)) traits.add("elementwise");
    if (op->has(kReadsData)) traits.add("reads_data");
    if (op->has(kRandom)) traits.add("random");
    if (op->has(kResizes)) traits.add("resizes");
    table[op->schema.text.c_str()] = traits;
  }
  return table;
}

}  // namespace
}  // namespace fuseline::python

NB_MODULE(_core, module) {
  using namespace fuseline;
  using namespace fuseline::python;
  module.attr("__version__") = FUSELINE_VERSION;
  // Hosts such as Dynamo keep programs until the process ends.
  nb::set_leak_warnings(false);
  bind_errors(module);
  bind_weights(module);
  bind_graph(module);
  bind_builder(module);
  bind_interrupts();
  bind_minify(module);
  bind_passes(module);
  bind_pickling();
  bind_program(module);
  bind_dispatcher(module);
  bind_recorder(module);
  bind_snapshot(module);
  bind_watch(module);
  bind_profile(module);
  bind_build(module);

  module.def(
      "parse", [](std::string_view text) { return GraphHandle::of(parse(text)); }, nb::arg("text"),
      "Reads a graph from TorchScript's IR text.");
  module.def(
      "load", [](const std::filesystem::path& path) { return GraphHandle::of(load(path)); },
      nb::arg("path"),
      "Reads a .pt2, .onnx or .pt file, or NAME.ir with its weights from NAME.safetensors.");
  module.def("load_model", [](const std::filesystem::path& path, nb::handle foreign_schemas) {
    const auto ask = [&](const std::string& name) {
      const WithGil gil;
      return nb::cast<std::vector<std::pair<std::string, bool>>>(foreign_schemas(name));
    };
    Model model = [&] {
      const WithoutGil released;
      return load_model(path, Loading::kCopy, ask);
    }();
    nb::dict defaults;
    for (const auto& [name, value] : model.defaults)
      defaults[name.c_str()] = Exchange().export_all({value})[0];
    return nb::make_tuple(GraphHandle::of(std::move(model.graph)), model.calling, defaults);
  });
  module.def("lower_script",
             [](const GraphHandle& handle) { passes::lower_script(*handle.graph); });
  module.def("interpret", interpret_graph, "Runs a graph in the reference interpreter.");
  module.def("count_complexity", [](const GraphHandle& handle) {
    const Complexity counts = complexity(*handle.graph);
    return nb::make_tuple(counts.ifs_loops, counts.non_tensor_ops);
  });
  nb::list dtypes;
  for (const DTypeInfo& entry : kDTypes)
    dtypes.append(nb::make_tuple(name_of(entry.dtype), entry.ir_name, entry.aten_code));
  module.attr("DTYPES") = dtypes;
  module.def("has_overload", [](std::string_view name, std::string_view overload) {
    return find_schema(name, overload) != nullptr;
  });
  module.def("schemas", describe_operators);
  module.def("families", [] {
    nb::dict families;
    for (const Operator* op : all_operators()) families[op->schema.text.c_str()] = op->family;
    return families;
  });
  module.def("fence_buffers", BufferPool::fence_new_blocks);
}
