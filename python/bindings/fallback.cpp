// What the Python side needs in order to run parts of a program in PyTorch.

#include <nanobind/stl/string.h>

#include "bindings.h"
#include "exchange.h"
#include "executor/foreign.h"
#include "executor/program.h"
#include "gil.h"
#include "passes/decompose.h"
#include "passes/effects.h"
#include "support/ranges.h"
#include "tensor/guards.h"

namespace fuseline::python {
namespace {

/// Whether a graph whose inputs are fully typed tensors asks for nothing that Fuseline lacks.
bool is_supported(const GraphHandle& handle) {
  const Graph& graph = *handle.graph;
  try {
    Decomposer decomposer;
    decomposer.run(graph, mapped(graph.inputs(), [&](const Value* input) {
                     return Arg(decomposer.tensor_input(dtype_of(*input), layout_of(*input)));
                   }));
  } catch (const Undecided&) {
    return true;  // It runs as regions.
  } catch (const Unsupported&) {
    return false;
  } catch (const Error&) {
    return true;  // It is wrong rather than unsupported, which compiling will report.
  }
  return true;
}

std::string schema_text(const Node& node) {
  if (node.find_attribute("schema")) return node.attribute("schema").as<std::string>();
  const Operator* op = find_operator(node);
  return op ? op->schema.text : "";
}

/// Calls a `fuseline._script_call.Fallback`.
class PythonFallback : public Fallback {
 public:
  explicit PythonFallback(nb::object object) : object_(std::move(object)) {}
  PythonFallback(const PythonFallback&) = delete;
  PythonFallback& operator=(const PythonFallback&) = delete;
  ~PythonFallback() override {
    const WithGil gil;
    object_.reset();
  }

  void expect(const Node& node) override {
    const WithGil gil;
    object_.attr("expect")(node.kind, schema_text(node), whereabouts(node.source));
  }

  std::vector<Datum> run(const Node& node, const std::vector<Datum>& arguments) override {
    const WithGil gil;
    std::vector<Tensor> given;
    collect_tensors(Tuple{arguments}, given);
    // The caller's own tensors may be NumPy arrays.
    const Datum lent = map_leaves(Tuple{arguments}, [](const Datum& leaf) -> Datum {
      if (!leaf.is<Tensor>() || is_foreign(leaf.as<Tensor>())) return leaf;
      const auto& tensor = leaf.as<Tensor>();
      return Tensor(tensor.dtype(), tensor.sizes(), tensor.strides(), tensor.data(),
                    std::shared_ptr<void>(tensor.data(), [held = tensor.owner()](void*) {}));
    });
    const nb::object results = object_.attr("run")(
        node.kind, schema_text(node), whereabouts(node.source), Exchange().export_outputs({lent}));
    try {
      Exchange exchange;
      exchange.takes_foreign = true;
      return *map_leaves(exchange.import(results), [&](const Datum& leaf) {
                return leaf.is<Tensor>() ? Datum(kept(leaf.as<Tensor>(), given)) : leaf;
              }).items();
    } catch (Error& error) {
      error.add_context("the result of " + node.kind + ": ", whereabouts(node.source));
      throw;
    }
  }

 private:
  /// A view of an argument stays one, and all else keeps PyTorch's memory alive.
  static Tensor kept(const Tensor& result, const std::vector<Tensor>& arguments) {
    if (is_foreign(result)) return result;
    for (const Tensor& argument : arguments) {
      if (is_foreign(argument)) continue;
      const auto distance =
          reinterpret_cast<uintptr_t>(result.data()) - reinterpret_cast<uintptr_t>(argument.data());
      if (distance < static_cast<uintptr_t>(argument.span() * size_of(argument.dtype())))
        return {result.dtype(), result.sizes(), result.strides(), result.data(), argument.owner()};
    }
    // It may be a view of a foreign tensor, which a write must reach.
    const nb::handle object = static_cast<PyObject*>(result.owner().get());
    const std::shared_ptr<void> owner(result.data(), [held = foreign_owner(object)](void*) {});
    return {result.dtype(), result.sizes(), result.strides(), result.data(), owner};
  }

  nb::object object_;
};

}  // namespace

std::shared_ptr<Fallback> as_fallback(nb::object object) {
  return object.is_none() ? nullptr : std::make_shared<PythonFallback>(std::move(object));
}

void bind_fallback(nb::module_& module) { module.def("is_supported", is_supported); }

}  // namespace fuseline::python
